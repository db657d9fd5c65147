//! A VIP's checks.
//!
//! A [`Check`] has what all types share, and a [`CheckSpec`] with the rest. Each type has a file
//! here for its table and one in `probe` for its probe, and is registered by one line in `types`.

mod always;
mod common;
mod confinement;
mod dns;
mod exec;
mod grpc;
mod headers;
mod http;
mod kafka;
mod listen;
mod payload;
mod ping;
mod proxy_protocol;
mod rcon;
mod redactions;
mod scope;
mod sql;
mod table;
mod tcp;
mod tls;
mod types;
mod udp;
mod url;
mod vips;

pub(crate) use self::types::with_check_types;
pub use self::{
    always::Always,
    common::{Check, Target, Unbuildable, Verify},
    dns::{Dns, DnsExpectation, DnsTransport},
    exec::{CommandLine, Exec},
    grpc::{Grpc, GrpcCall},
    headers::Headers,
    http::{Http, HttpVersion},
    kafka::{Kafka, Sasl, SaslMechanism},
    listen::{Listen, Transport},
    ping::Ping,
    proxy_protocol::ProxyProtocol,
    rcon::Rcon,
    redactions::Redactions,
    scope::AddressGuard,
    sql::{Sql, SqlDriver, SqlQuery},
    tcp::Tcp,
    tls::{Identity, Tls, Trust},
    types::{CheckSpec, CheckType},
    udp::Udp,
    url::Proxy,
    vips::Quorum,
};
pub(super) use self::{headers::resolve as resolve_headers, scope::CheckedVip, table::GivenCheck};
