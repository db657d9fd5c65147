//! The `bgp.neighbors` list.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use serde_json::json;

use super::{
    Asn, Name, Router, ScopedAddress, Secret,
    declare::table,
    limits, parse_duration,
    reader::{Key, Reader},
    value::{Port, Positive, Scalar},
};

pub(super) const BGP_PORT: u16 = 179;

/// In order of name.
pub(super) fn resolve(
    key: Key<Vec<NeighborTable>>,
    router: Option<&Router>,
    listen: Option<SocketAddr>,
    reader: &mut Reader,
) -> Vec<Neighbor> {
    let mut neighbors: Vec<Neighbor> = Vec::new();
    match key.value {
        Some(tables) if tables.is_empty() => {
            reader.error(key.span, "at least one neighbor is required");
        }
        Some(tables) if tables.len() > limits::NEIGHBORS => {
            reader.error(key.span, "past the limit of 256 neighbors");
        }
        tables => {
            for table in tables.into_iter().flatten() {
                let name_span = table.name.span;
                let address_span = table.address.span;
                let Some(neighbor) = table.resolve(router, listen, reader) else {
                    continue;
                };
                if neighbors.iter().any(|other| other.name == neighbor.name) {
                    reader.error(name_span, "another neighbor has this name");
                }
                if let Some(other) = neighbors
                    .iter()
                    .find(|other| other.address == neighbor.address)
                {
                    reader.error(
                        address_span,
                        format!("neighbor {} has this address too", other.name),
                    );
                }
                neighbors.push(neighbor);
            }
        }
    }
    neighbors.sort_by(|a, b| a.name.cmp(&b.name));
    neighbors
}

table!(NeighborTable {
    /// What status, logs and metrics call it.
    name: Name = required,
    /// IPv4, IPv6, or link-local with `%interface`.
    address: ScopedAddress = required,
    /// The router's ASN. The same as ours makes the session iBGP.
    peer_asn: Asn = required,
    /// Default 179.
    port: Port,
    /// The source and next hop for this neighbor.
    local_address: IpAddr,
    /// Only wait for the router to connect.
    passive: bool,
    /// Whether readiness needs this session. Default true.
    required: bool,
    /// The TCP MD5 key.
    auth_password: Secret,
    /// Whether the router may be more than one hop away.
    enable_multihop: bool,
    /// How many hops away. Default 255.
    multihop_ttl: Positive<u8, 255>,
    /// Send with a TTL of 255 and refuse packets that came from too far (GTSM).
    ttl_security: bool,
    /// Fast failure detection.
    bfd: BfdTable,
});

#[derive(Clone, Debug, PartialEq)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "each is a switch of its own in the file"
)]
pub struct Neighbor {
    pub name: Name,
    pub address: ScopedAddress,
    pub asn: Asn,
    pub port: u16,
    /// `None` leaves it to the kernel.
    pub source: Option<IpAddr>,
    pub passive: bool,
    pub required: bool,
    pub password: Option<Secret>,
    pub multihop: bool,
    /// The TTL that we send, and the least that we accept.
    pub ttl: u8,
    pub min_ttl: u8,
    pub bfd: Option<Bfd>,
}

impl NeighborTable {
    fn resolve(
        self,
        router: Option<&Router>,
        listen: Option<SocketAddr>,
        reader: &mut Reader,
    ) -> Option<Neighbor> {
        let multihop = self.enable_multihop.is_on();
        let bfd = self.bfd.value.and_then(|bfd| bfd.resolve(multihop, reader));
        // The most that Linux takes.
        if self
            .auth_password
            .value
            .as_ref()
            .is_some_and(|key| key.expose().len() > 80)
        {
            reader.error(
                self.auth_password.span,
                "past the limit of 80 bytes for a TCP MD5 key",
            );
        }

        if self.multihop_ttl.given && !multihop {
            reader.warn(
                self.multihop_ttl.span,
                "`multihop_ttl` has no effect without `enable_multihop`",
            );
        }

        let address = self.address.value?;
        let hears = |at: SocketAddr| {
            at.ip() == Ipv6Addr::UNSPECIFIED || at.is_ipv4() == address.ip.is_ipv4()
        };
        if self.passive.is_on() && !listen.is_some_and(hears) {
            reader.error(
                self.passive.span,
                "a passive neighbor needs `listen_address` and `listen_port` that it can reach",
            );
        }

        let source = self
            .local_address
            .value
            .filter(|source| !source.is_unspecified());
        if source.is_some_and(|source| source.is_ipv4() != address.ip.is_ipv4()) {
            reader.error(
                self.local_address.span,
                "`local_address` and `address` must be of one family",
            );
        }

        let router = router?;
        let asn = self.peer_asn.value?;
        let usual_source = match address.ip {
            IpAddr::V4(_) => router.local_ipv4.map(IpAddr::from),
            IpAddr::V6(_) => router
                .local_ipv6
                .map(IpAddr::from)
                .filter(|_| address.interface.is_none()),
        };
        let hops = if multihop {
            self.multihop_ttl.or(Positive(u8::MAX)).0
        } else {
            1
        };
        let (ttl, min_ttl) = match self.ttl_security.is_on() {
            true => (u8::MAX, u8::MAX - (hops - 1)),
            false if asn == router.asn && !multihop => (u8::MAX, 0),
            false => (hops, 0),
        };
        Some(Neighbor {
            name: self.name.value?,
            address,
            asn,
            port: self.port.or(Positive(BGP_PORT)).0,
            source: source.or(usual_source),
            passive: self.passive.is_on(),
            required: self.required.or(true),
            password: self.auth_password.value,
            multihop,
            ttl,
            min_ttl,
            bfd,
        })
    }
}

/// pathosd gives these in microseconds.
pub(in crate::config) struct BfdInterval(Duration);

impl Scalar for BfdInterval {
    const ZERO_IS_UNSET: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let interval = text
            .replace('_', "")
            .parse()
            .map(Duration::from_micros)
            .or_else(|_| parse_duration(text))?;
        if (limits::SHORTEST_INTERVAL..=Duration::from_hours(1)).contains(&interval) {
            Ok(Self(interval))
        } else {
            Err("expected 10ms to 1h; a bare number is microseconds".into())
        }
    }

    fn schema() -> serde_json::Value {
        json!({ "type": ["integer", "string"] })
    }
}

table!(BfdTable {
    /// Whether to run BFD with this neighbor.
    enabled: bool,
    /// Whether BFD is multihop (RFC 5883), as BIRD's is for iBGP. Default: `enable_multihop`.
    multihop: bool,
    /// The UDP port at both ends. Default 3784, or 4784 for multihop.
    port: Port,
    /// How often we would like to send: a duration, or microseconds. Default 300ms.
    desired_minimum_tx_interval: BfdInterval,
    /// How often the router may send: a duration, or microseconds. Default 300ms.
    required_minimum_receive: BfdInterval,
    /// How many of our packets the router may miss. Default 3.
    detection_multiplier: Positive<u8, 255>,
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bfd {
    pub multihop: bool,
    pub port: u16,
    pub transmit: Duration,
    pub receive: Duration,
    pub multiplier: u8,
}

impl BfdTable {
    fn resolve(self, is_bgp_multihop: bool, reader: &mut Reader) -> Option<Bfd> {
        let multihop = self.multihop.or(is_bgp_multihop);
        if !self.enabled.given {
            reader.warn(self.span, "BFD is off without `enabled = true`");
        }
        let interval = |key: Key<BfdInterval>| key.or(BfdInterval(Duration::from_millis(300))).0;
        self.enabled.is_on().then(|| Bfd {
            multihop,
            port: self.port.or(Positive(if multihop { 4784 } else { 3784 })).0,
            transmit: interval(self.desired_minimum_tx_interval),
            receive: interval(self.required_minimum_receive),
            multiplier: self.detection_multiplier.or(Positive(3)).0,
        })
    }
}
