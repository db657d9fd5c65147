//! The `bgp.neighbors` list, and `bgp.neighbor_defaults`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{
    address::Interface,
    bfd::{Bfd, BfdTable},
    declare::table,
    document::Span,
    family::{Family, PerFamily},
    limits,
    locator::Locator,
    reader::{Key, Reader, suggestion},
    route::{Additions, Community},
    router::{Asn, Router},
    value::{Name, Number, Port, Positive, Scalar, Secret, same_word},
};

pub(super) const BGP_PORT: u16 = 179;

/// Resolves the neighbors, and returns them in order of name.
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
                let address_span = table.interface.given_at().unwrap_or(table.address.span);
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
                        format!(
                            "neighbor {} has this {} too",
                            other.name,
                            if matches!(other.address, Locator::Link(_)) {
                                "interface"
                            } else {
                                "address"
                            }
                        ),
                    );
                }
                neighbors.push(neighbor);
            }
        }
    }
    neighbors.sort_by(|a, b| a.name.cmp(&b.name));
    neighbors
}

/// The key `peer_asn`.
#[derive(Clone, Copy)]
pub(in crate::config) enum GivenAsn {
    Number(Asn),
    External,
    Internal,
}

impl Scalar for GivenAsn {
    fn parse(text: &str) -> Result<Self, String> {
        if same_word(text, "external") {
            Ok(Self::External)
        } else if same_word(text, "internal") {
            Ok(Self::Internal)
        } else if text.contains(|character: char| character.is_ascii_digit()) {
            Asn::parse(text).map(Self::Number)
        } else {
            Err("expected an ASN, \"external\" or \"internal\"".into())
        }
    }

    fn schema() -> serde_json::Value {
        <Asn as Scalar>::schema()
    }
}

table!(#[derive(Clone)] AdditionsTable {
    /// Added to those of the route.
    communities: Vec<Community>,
    /// Copies of our ASN added to the path. Default 0.
    as_path_prepend: Number<u8, 0, 16>,
});

/// Declares the keys that a neighbor can inherit, in both of the tables that have them.
macro_rules! neighbor_tables {
    ($($(#[doc = $doc:literal])* $field:ident: $type:ty,)*) => {
        table!(NeighborTable {
            /// What status, logs and metrics call it.
            name: Name = required,
            /// IPv4, IPv6, link-local with `%interface`, or the host's `gateway` or `gateway6`.
            address: Locator,
            /// In place of `address`: the router at the other end of this link.
            interface: Interface,
            $($(#[doc = $doc])* $field: $type,)*
        });

        table!(DefaultsTable {
            $($(#[doc = $doc])* $field: $type,)*
        });

        impl NeighborTable {
            pub fn inherit(&mut self, defaults: &DefaultsTable) {
                self.bfd.inherit_each(&defaults.bfd, BfdTable::inherit);
                self.announce.inherit_each(&defaults.announce, AdditionsTable::inherit);
                $(self.$field.inherit(&defaults.$field);)*
            }
        }
    };
}

neighbor_tables! {
    /// The router's ASN; or `external`, any but ours; or `internal`. Ours makes the session iBGP.
    peer_asn: GivenAsn,
    /// Our ASN towards this neighbor. Default: `router.asn`.
    local_asn: Asn,
    /// Default 179.
    port: Port,
    /// The source and next hop for this neighbor.
    local_address: IpAddr,
    /// The next hop of IPv4 routes, whatever the source.
    next_hop: Ipv4Addr,
    /// The next hop of IPv6 routes, whatever the source.
    next_hop_ipv6: Ipv6Addr,
    /// Those that the session carries. Default: ipv4 and ipv6.
    families: Vec<Family>,
    /// What is added to every route for this neighbor.
    announce: AdditionsTable,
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
}

#[derive(Clone, Debug, PartialEq)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "each is a switch of its own in the file"
)]
pub struct Neighbor {
    pub name: Name,
    pub address: Locator,
    pub asn: PeerAsn,
    pub local_asn: Asn,
    pub port: u16,
    /// The source address. `None` leaves it to the kernel.
    pub source: Option<IpAddr>,
    pub next_hop: Option<Ipv4Addr>,
    pub next_hop_ipv6: Option<Ipv6Addr>,
    pub families: PerFamily<bool>,
    pub additions: Additions,
    pub passive: bool,
    pub required: bool,
    pub password: Option<Secret>,
    pub multihop: bool,
    /// The TTL that we send, and the least that we accept.
    pub ttl: u8,
    pub min_ttl: u8,
    pub bfd: Option<Bfd>,
}

impl Neighbor {
    pub fn is_internal(&self) -> bool {
        self.asn == PeerAsn::Exactly(self.local_asn)
    }

    pub fn may_have(&self, asn: Asn) -> bool {
        self.asn
            .exactly()
            .map_or(asn != self.local_asn && asn.0 != 0, |wanted| asn == wanted)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PeerAsn {
    Exactly(Asn),
    /// Any ASN but ours.
    External,
}

impl PeerAsn {
    pub fn exactly(self) -> Option<Asn> {
        match self {
            Self::Exactly(asn) => Some(asn),
            Self::External => None,
        }
    }
}

impl AdditionsTable {
    fn inherit(&mut self, defaults: &Self) {
        self.communities.inherit(&defaults.communities);
        self.as_path_prepend.inherit(&defaults.as_path_prepend);
    }

    pub fn resolve(self) -> Additions {
        Additions {
            communities: self.communities.value.into_iter().flatten().collect(),
            prepend: self.as_path_prepend.or(Number(0)).0,
        }
    }
}

/// What a VIP must know of a neighbor.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct NeighborSummary {
    pub name: Name,
    /// How much the neighbor adds to an UPDATE.
    pub added_bytes: usize,
}

impl NeighborSummary {
    /// Returns whether a neighbor has this name, and reports an error if none has.
    pub fn require(name: &str, span: Span, all: &[Self], reader: &mut Reader) -> bool {
        let names = || all.iter().map(|neighbor| &*neighbor.name);
        let exists = reader.validation.is_fragment || names().any(|known| known == name);
        if !exists {
            reader.error(
                span,
                format!("no neighbor has this name{}", suggestion(name, names())),
            );
        }
        exists
    }
}

impl NeighborTable {
    pub fn audience(&self, defaults: Option<&DefaultsTable>) -> Option<NeighborSummary> {
        let mut announce = self.announce.clone();
        if let Some(defaults) = defaults {
            announce.inherit_each(&defaults.announce, AdditionsTable::inherit);
        }
        Some(NeighborSummary {
            name: self.name.value.clone()?,
            added_bytes: announce.value.map_or(0, |table| table.resolve().bytes()),
        })
    }

    fn resolve(
        mut self,
        router: Option<&Router>,
        listen: Option<SocketAddr>,
        reader: &mut Reader,
    ) -> Option<Neighbor> {
        self.check_lone_keys(reader);
        let multihop = self.enable_multihop.is_on();
        let bfd = self
            .bfd
            .take()
            .value
            .and_then(|bfd| bfd.resolve(multihop, reader));
        let address = self.locator(reader)?;
        let family = address.family();
        let hears = |at: SocketAddr| {
            at.ip() == Ipv6Addr::UNSPECIFIED || Family::of_address(at.ip()) == family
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
        if source.is_some_and(|source| Family::of_address(source) != family) {
            reader.error(
                self.local_address.span,
                "`local_address` and `address` must be of one family",
            );
        }

        let router = router?;
        let local_asn = self.local_asn.or(router.asn);
        let asn = match self.peer_asn.value? {
            GivenAsn::Number(asn) => PeerAsn::Exactly(asn),
            GivenAsn::Internal => PeerAsn::Exactly(local_asn),
            GivenAsn::External => PeerAsn::External,
        };
        let default_source = match family {
            Family::Ipv4 => router.local_ipv4.map(IpAddr::from),
            // A gateway is most often link-local too.
            Family::Ipv6
                if address.interface().is_some() || address == Locator::Gateway(family) =>
            {
                None
            }
            Family::Ipv6 => router.local_ipv6.map(IpAddr::from),
        };
        let hops = if multihop {
            self.multihop_ttl.or(Positive(u8::MAX)).0
        } else {
            1
        };
        let (ttl, min_ttl) = match self.ttl_security.is_on() {
            true => (u8::MAX, u8::MAX - (hops - 1)),
            false if asn == PeerAsn::Exactly(local_asn) && !multihop => (u8::MAX, 0),
            false => (hops, 0),
        };
        let families = self.families.or(Family::BOTH.into());

        Some(Neighbor {
            name: self.name.value?,
            address,
            asn,
            local_asn,
            port: self.port.or(Positive(BGP_PORT)).0,
            source: source.or(default_source),
            next_hop: self.next_hop.value.filter(|hop| !hop.is_unspecified()),
            next_hop_ipv6: self.next_hop_ipv6.value.filter(|hop| !hop.is_unspecified()),
            families: PerFamily::from_fn(|family| families.contains(&family)),
            additions: self
                .announce
                .value
                .map(AdditionsTable::resolve)
                .unwrap_or_default(),
            passive: self.passive.is_on(),
            required: self.required.or(true),
            password: self.auth_password.value,
            multihop,
            ttl,
            min_ttl,
            bfd,
        })
    }

    fn check_lone_keys(&self, reader: &mut Reader) {
        if !self.peer_asn.given {
            reader.error(self.peer_asn.span, "`peer_asn` is required");
        }
        if self.families.value.as_ref().is_some_and(Vec::is_empty) {
            reader.error(
                self.families.span,
                "`families` is empty; leave it out for both",
            );
        }
        // The longest TCP MD5 key that Linux takes.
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
        if self.multihop_ttl.given && !self.enable_multihop.is_on() {
            reader.warn(
                self.multihop_ttl.span,
                "`multihop_ttl` has no effect without `enable_multihop`",
            );
        }
        for (key, hop) in [
            (self.next_hop.span, self.next_hop.value.map(IpAddr::V4)),
            (
                self.next_hop_ipv6.span,
                self.next_hop_ipv6.value.map(IpAddr::V6),
            ),
        ] {
            if hop.is_some_and(|hop| hop.is_multicast() || hop.is_loopback()) {
                reader.error(key, "a next hop is an address that the router can send to");
            }
        }
    }

    fn locator(&mut self, reader: &mut Reader) -> Option<Locator> {
        match (self.address.given, self.interface.given) {
            (true, false) => self.address.value.take(),
            (false, true) => self.interface.value.take().map(Locator::Link),
            (true, true) => reader.refuse(
                self.interface.span,
                "give `address` or `interface`, not both; \
                 a link-local address names its interface as in fe80::1%eth0",
            ),
            (false, false) => {
                reader.refuse(self.span, "`address` is required, or else `interface`")
            }
        }
    }
}
