//! What every check has, and the choice of its type.

mod dns;
mod grpc;
mod http;
mod local;
mod ping;
mod socket;
mod tls;

use std::{net::IpAddr, sync::Arc, time::Duration};

pub use self::{
    dns::Dns,
    grpc::{Grpc, GrpcCall},
    http::{Http, Proxy},
    local::{Exec, Listen, Transport},
    ping::Ping,
    socket::{Rcon, Udp},
    tls::{Tls, Trust},
};
use super::{
    AddressGuard, Endpoint, Host, Name, Prefixes,
    declare::{keywords, table},
    document::Span,
    host_address, limits,
    reader::{Key, Reader},
    value::{Ignored, Number, Port, Scalar, same_word},
};

/// A check's whole definition. Two that are equal measure the same thing in the same way.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub name: Name,
    pub interval: Duration,
    pub timeout: Duration,
    pub rise: u32,
    pub fall: u32,
    pub detailed_metrics: bool,
    pub guard: Option<Arc<AddressGuard>>,
    pub spec: CheckSpec,
}

/// Its one fraction is never NaN. With `Eq`, two `Arc`s of one check compare without reading it.
impl Eq for Check {}

#[derive(Clone, Debug, PartialEq)]
pub enum CheckSpec {
    Http(Arc<Http>),
    Tcp(Endpoint),
    Udp(Udp),
    Dns(Dns),
    Ping(Ping),
    Grpc(Arc<Grpc>),
    Listen(Listen),
    Exec(Exec),
    Rcon(Arc<Rcon>),
    Always,
}

keywords!(CheckType {
    Http = "http",
    Tcp = "tcp",
    Udp = "udp",
    Dns = "dns",
    Ping = "ping",
    Grpc = "grpc",
    Listen = "listen",
    Exec = "exec",
    Rcon = "rcon",
    Always = "always",
});

impl CheckSpec {
    pub fn kind(&self) -> CheckType {
        match self {
            Self::Http(_) => CheckType::Http,
            Self::Tcp(_) => CheckType::Tcp,
            Self::Udp(_) => CheckType::Udp,
            Self::Dns(_) => CheckType::Dns,
            Self::Ping(_) => CheckType::Ping,
            Self::Grpc(_) => CheckType::Grpc,
            Self::Listen(_) => CheckType::Listen,
            Self::Exec(_) => CheckType::Exec,
            Self::Rcon(_) => CheckType::Rcon,
            Self::Always => CheckType::Always,
        }
    }
}

/// A type, with a word of its own for those that pathosd has and felis has not.
pub(in crate::config) struct Supported(CheckType);

impl Scalar for Supported {
    fn parse(text: &str) -> Result<Self, String> {
        match ["sql", "kafka"].iter().find(|name| same_word(name, text)) {
            Some(name) => Err(format!(
                "felis has no `{name}` check; use `tcp`, or `exec` with the service's own client"
            )),
            None => CheckType::parse(text).map(Self),
        }
    }

    fn schema() -> serde_json::Value {
        <CheckType as Scalar>::schema()
    }
}

table!(AlwaysTable {});

table!(CheckTable {
    /// What to probe with. Its keys go in the table of the same name.
    r#type: Supported = required,
    /// Default: the type.
    name: Name,
    /// From 10ms. Default 1s.
    interval: Duration,
    /// For the whole probe; less than the interval. Default 100ms.
    timeout: Duration,
    /// Passes in a row that make it healthy. Default 1.
    rise: Number<u32, 1, 10_000>,
    /// Failures in a row that make it unhealthy. Default 3.
    fall: Number<u32, 1, 10_000>,
    /// Export this check's own latency, and what its type knows.
    detailed_metrics: bool,
    /// An HTTP or HTTPS request.
    http: Box<http::HttpTable>,
    /// A TCP handshake.
    tcp: Box<socket::TcpTable>,
    /// A UDP datagram that is not refused.
    udp: Box<socket::UdpTable>,
    /// DNS queries.
    dns: Box<dns::DnsTable>,
    /// ICMP echo requests.
    ping: Box<ping::PingTable>,
    /// A gRPC call.
    grpc: Box<grpc::GrpcTable>,
    /// A look at the kernel's socket table.
    listen: Box<local::ListenTable>,
    /// A command.
    exec: Box<local::ExecTable>,
    /// A Source RCON login.
    rcon: Box<socket::RconTable>,
    /// A check that always passes.
    always: AlwaysTable,
    /// pathosd's; felis has no such check.
    sql: Ignored,
    /// pathosd's; felis has no such check.
    kafka: Ignored,
});

/// The VIP that a check belongs to.
pub(super) struct Subject<'a> {
    pub name: &'a Name,
    pub prefixes: &'a Prefixes,
    pub guard: Option<Arc<AddressGuard>>,
}

impl Subject<'_> {
    /// What `key` gives, or else the VIP's own address.
    fn target<T>(
        &self,
        key: Key<T>,
        name: &str,
        wrap: fn(IpAddr) -> T,
        reader: &mut Reader,
    ) -> Option<T> {
        if key.given {
            return key.value;
        }
        let first = self.prefixes.first()?;
        let missing = || format!("`{name}` is required, because {first} is not one address");
        host_address(first)
            .map(wrap)
            .or_else(|| reader.refuse(key.span, missing()))
    }

    fn endpoint(
        &self,
        host: Key<Host>,
        port: Option<Port>,
        reader: &mut Reader,
    ) -> Option<Endpoint> {
        Some(Endpoint {
            host: self.target(host, "host", Host::Address, reader)?,
            port: port?.0,
        })
    }
}

impl CheckTable {
    pub fn resolve(self, subject: &Subject, reader: &mut Reader) -> Option<Check> {
        let (interval, timeout) = self.timing(reader);
        let kind = self.r#type.value.as_ref()?.0;
        for (name, _, span) in self
            .tables()
            .iter()
            .filter(|(name, given, _)| *given && *name != kind.as_str())
        {
            reader.error(
                *span,
                format!(
                    "a `{name}` table does not belong in a check of type `{}`",
                    kind.as_str()
                ),
            );
        }
        // The places of the keys for which a probe may turn out not to be buildable.
        let mut places: Vec<(&str, Span)> = Vec::new();
        let spec = match kind {
            CheckType::Http => CheckSpec::Http(
                self.http
                    .or_empty(reader)?
                    .resolve(subject, &mut places, reader)?
                    .into(),
            ),
            CheckType::Tcp => CheckSpec::Tcp(self.tcp.or_empty(reader)?.resolve(subject, reader)?),
            CheckType::Udp => CheckSpec::Udp(self.udp.or_empty(reader)?.resolve(subject, reader)?),
            CheckType::Dns => CheckSpec::Dns(self.dns.or_empty(reader)?.resolve(subject, reader)?),
            CheckType::Ping => CheckSpec::Ping(
                self.ping
                    .or_empty(reader)?
                    .resolve(subject, timeout, reader)?,
            ),
            CheckType::Grpc => CheckSpec::Grpc(
                self.grpc
                    .or_empty(reader)?
                    .resolve(subject, &mut places, reader)?
                    .into(),
            ),
            CheckType::Listen => {
                CheckSpec::Listen(self.listen.or_empty(reader)?.resolve(subject, reader)?)
            }
            CheckType::Exec => CheckSpec::Exec(self.exec.or_empty(reader)?.resolve(
                subject,
                &mut places,
                reader,
            )?),
            CheckType::Rcon => {
                CheckSpec::Rcon(self.rcon.or_empty(reader)?.resolve(subject, reader)?.into())
            }
            CheckType::Always => CheckSpec::Always,
        };
        let check = Check {
            name: self.name.value.unwrap_or_else(|| kind.as_str().into()),
            interval,
            timeout,
            rise: self.rise.or(Number(1)).0,
            fall: self.fall.or(Number(3)).0,
            detailed_metrics: self.detailed_metrics.is_on(),
            guard: subject.guard.clone(),
            spec,
        };
        if let Err(error) = (reader.context.verify)(&check) {
            let place = places
                .iter()
                .find(|(key, _)| *key == error.key)
                .map_or(self.span, |place| place.1);
            reader.error(place, error.to_string());
        }
        Some(check)
    }

    fn timing(&self, reader: &mut Reader) -> (Duration, Duration) {
        let interval = self.interval.value.unwrap_or(Duration::from_secs(1));
        let timeout = self.timeout.value.unwrap_or(Duration::from_millis(100));
        if interval < limits::SHORTEST_INTERVAL {
            reader.error(
                self.interval.span,
                "below the limit of 10ms for an interval",
            );
        } else if timeout < Duration::from_millis(1) {
            reader.error(self.timeout.span, "a timeout is at least 1ms");
        } else if timeout >= interval && !self.interval.is_wrong() && !self.timeout.is_wrong() {
            let span = if self.timeout.given {
                self.timeout.span
            } else {
                self.interval.span
            };
            reader.error(
                span,
                format!("`timeout` ({timeout:?}) must be less than `interval` ({interval:?})"),
            );
        }
        (interval, timeout)
    }

    fn tables(&self) -> [(&'static str, bool, Span); 12] {
        macro_rules! tables {
            ($($name:ident),*) => { [$((stringify!($name), self.$name.given, self.$name.span)),*] };
        }
        tables!(
            http, tcp, udp, dns, ping, grpc, listen, exec, rcon, always, sql, kafka
        )
    }
}
