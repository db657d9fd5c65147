//! A VIP's checks.
//!
//! A [`Check`] has what all types share, and a [`CheckSpec`] with the rest. Each type has a file
//! here for its table and one in `probe` for its probe, and is registered by one line in `types`.

mod always;
mod common;
mod dns;
mod exec;
mod grpc;
mod http;
mod listen;
mod ping;
mod rcon;
mod scope;
mod tcp;
mod tls;
mod types;
mod udp;

pub(crate) use self::types::with_check_types;
pub use self::{
    always::Always,
    common::{Check, Unbuildable, Verify},
    dns::Dns,
    exec::Exec,
    grpc::{Grpc, GrpcCall},
    http::{Http, Proxy},
    listen::{Listen, Transport},
    ping::Ping,
    rcon::Rcon,
    scope::AddressGuard,
    tcp::Tcp,
    tls::{Tls, Trust},
    types::{CheckSpec, CheckType},
    udp::Udp,
};
pub(super) use self::{common::CheckTable, scope::CheckedVip};
