//! A VIP's `filter`.

use std::{collections::HashSet, fmt, sync::Arc};

use felis_ebpf::{rate::MAX_BURST_SECONDS, sources::MAX_PREFIXES, vip_filter::MAX_VIP_FILTERS};

use serde::{Deserialize, Serialize};

use super::{
    address::Prefixes,
    declare::{keywords, table},
    reader::{Key, Reader},
    source_lists::{SourceLists, SourcePrefix},
    value::{At, Name, Number, Scalar},
};
use crate::text::quantity;

const MAX_SERVICES: usize = 64;

keywords!(Fragments {
    Pass = "pass",
    Drop = "drop",
});

table!(VipFilterTable {
    /// What may reach the VIP, such as `udp/53`, `tcp/8000-8100` or `icmp`. Up to 64. Default:
    /// everything.
    allow: Vec<At<ProtocolPorts>>,
    /// The packets a second that each IPv4 address or IPv6 /64 may send. Default: no limit.
    per_source_pps: Number<u32, 1, 10_000_000>,
    /// How many of them may come at once. Default: a second's worth.
    burst: Number<u32, 1, 600_000_000>,
    /// Source addresses or prefixes that are dropped.
    deny: Vec<At<SourcePrefix>>,
    /// Sources that no block, rate limit or source-port rule touches. Where `deny` covers a source
    /// too, the longer prefix decides.
    trust: Vec<At<SourcePrefix>>,
    /// Source ports that are dropped, such as `udp/123` or `udp/11211`. Up to 64.
    deny_source_ports: Vec<At<ProtocolPorts>>,
    /// Whether IP fragments pass or are dropped. Default `pass`.
    fragments: Fragments,
});

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VipFilter {
    /// The allowed services, sorted. `None` allows everything.
    pub allow: Option<Vec<ProtocolPorts>>,
    pub limit: Option<Limit>,
    pub sources: SourceLists,
    /// The denied source ports, sorted.
    pub deny_source_ports: Vec<ProtocolPorts>,
    pub fragments: Fragments,
    /// Whether nobody has written it, and it only allows a Service's ports.
    pub is_implicit: bool,
}

impl VipFilter {
    /// `written` or an implicit filter, with these as its `allow`. If they are too many even as
    /// ranges, each protocol has one range, from its first port to its last.
    pub fn allowing(written: Option<&Self>, mut allow: Vec<ProtocolPorts>) -> Self {
        allow.sort();
        join_ranges(&mut allow, 1);
        if allow.len() > MAX_SERVICES {
            join_ranges(&mut allow, u16::MAX);
            allow.truncate(MAX_SERVICES);
        }
        let implicit = || Self {
            allow: None,
            limit: None,
            sources: SourceLists::default(),
            deny_source_ports: Vec::new(),
            fragments: Fragments::Pass,
            is_implicit: true,
        };
        Self {
            allow: Some(allow),
            ..written.cloned().unwrap_or_else(implicit)
        }
    }

    fn does_nothing(&self) -> bool {
        let Self {
            allow,
            limit,
            sources,
            deny_source_ports,
            fragments,
            is_implicit: _,
        } = self;
        allow.is_none()
            && limit.is_none()
            && sources.is_empty()
            && deny_source_ports.is_empty()
            && *fragments == Fragments::Pass
    }
}

/// Joins the sorted ranges of a protocol that are at most `distance` apart.
fn join_ranges(services: &mut Vec<ProtocolPorts>, distance: u16) {
    services.dedup_by(|next, range| {
        let joins = next.protocol == range.protocol
            && next.first_port <= range.last_port.saturating_add(distance);
        if joins {
            range.last_port = range.last_port.max(next.last_port);
        }
        joins
    });
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub per_second: u32,
    pub burst: u32,
    /// The VIP, if a source can reach it at several prefixes.
    pub shared_by: Option<Name>,
}

/// An IP protocol, or some of its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProtocolPorts {
    pub protocol: u8,
    pub first_port: u16,
    pub last_port: u16,
}

impl ProtocolPorts {
    /// The protocol number that stands for ICMP of either family.
    pub const ICMP: u8 = 1;
    const ICMPV6: u8 = 58;
    pub(super) const TCP: u8 = 6;
    pub(super) const UDP: u8 = 17;
    const NAMES: [(&str, u8); 8] = [
        ("icmp", Self::ICMP),
        ("icmpv6", Self::ICMPV6),
        ("tcp", Self::TCP),
        ("udp", Self::UDP),
        ("gre", 47),
        ("esp", 50),
        ("ah", 51),
        ("sctp", 132),
    ];

    pub fn has_ports(protocol: u8) -> bool {
        matches!(protocol, Self::TCP | Self::UDP | 132)
    }

    pub fn whole(protocol: u8) -> Self {
        Self {
            protocol: if protocol == Self::ICMPV6 {
                Self::ICMP
            } else {
                protocol
            },
            first_port: 0,
            last_port: u16::MAX,
        }
    }

    pub const fn port(protocol: u8, port: u16) -> Self {
        Self {
            protocol,
            first_port: port,
            last_port: port,
        }
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self.protocol == other.protocol
            && self.first_port <= other.first_port
            && other.last_port <= self.last_port
    }

    /// The whole of a protocol, by its name.
    pub fn named(word: &str) -> Option<Self> {
        let found = Self::NAMES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(word));
        found.map(|(_, protocol)| Self::whole(*protocol))
    }

    fn with_ports(self, text: &str) -> Result<Self, String> {
        if !Self::has_ports(self.protocol) {
            return Err("only tcp, udp and sctp have ports".into());
        }
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first_port), Ok(last_port)) if first_port <= last_port => Ok(Self {
                first_port,
                last_port,
                ..self
            }),
            _ => Err("expected a port up to 65535, or a rising range such as 8000-8100".into()),
        }
    }
}

impl Scalar for ProtocolPorts {
    fn parse(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected a protocol and its ports, such as `udp/53`, \
            `tcp/8000-8100`, `tcp` or `icmp`; or `ip/` and a protocol's number";

        let Some((left, right)) = text.split_once('/') else {
            return Self::named(text).ok_or(EXPECTED.into());
        };
        let [left, right] = [left, right].map(str::trim);
        if left.eq_ignore_ascii_case("ip") {
            return right.parse().map(Self::whole).map_err(|_| EXPECTED.into());
        }
        match (Self::named(left), Self::named(right)) {
            (Some(service), _) => service.with_ports(right),
            (_, Some(service)) => service.with_ports(left),
            _ => Err(EXPECTED.into()),
        }
    }
}

impl fmt::Display for ProtocolPorts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((name, _)) = Self::NAMES
            .iter()
            .find(|(_, number)| *number == self.protocol)
        else {
            return write!(f, "ip/{}", self.protocol);
        };
        match (self.first_port, self.last_port) {
            (0, u16::MAX) => f.write_str(name),
            (first, last) if first == last => write!(f, "{name}/{first}"),
            (first, last) => write!(f, "{name}/{first}-{last}"),
        }
    }
}

/// The distinct filters. VIPs with the same `filter` share one, here and in the kernel.
#[derive(Default)]
pub struct SharedVipFilters {
    filters: HashSet<Arc<VipFilter>>,
    /// The entries of their `deny` and `trust` lists.
    sources: usize,
}

impl SharedVipFilters {
    /// Returns the shared filter that equals this one, or the limit that it would pass.
    pub fn share(&mut self, filter: Arc<VipFilter>) -> Result<Arc<VipFilter>, &'static str> {
        if let Some(same) = self.filters.get(&filter) {
            return Ok(same.clone());
        }
        if self.filters.len() == MAX_VIP_FILTERS as usize {
            return Err("past the node's limit of 4,000 different `filter` tables");
        }
        if self.sources + filter.sources.len() > MAX_PREFIXES {
            return Err("past the node's limit of 100,000 prefixes in `deny` and `trust`");
        }
        self.sources += filter.sources.len();
        self.filters.insert(filter.clone());
        Ok(filter)
    }
}

impl VipFilterTable {
    /// Resolves the table. `None` if it asks for nothing.
    pub fn resolve(
        self,
        vip: &Name,
        prefixes: &Prefixes,
        shared: &mut SharedVipFilters,
        reader: &mut Reader,
    ) -> Option<Arc<VipFilter>> {
        let limit = self.limit(vip, prefixes, reader);
        let allow = allowed(self.allow, reader);
        let takes_tcp = allow
            .as_ref()
            .is_none_or(|all| all.iter().any(|one| one.protocol == ProtocolPorts::TCP));
        if takes_tcp && let Some(warning) = limit.as_ref().and_then(Limit::harm_to_tcp) {
            reader.warn(self.per_source_pps.span, warning);
        }

        let [deny, trust] = [self.deny, self.trust].map(|list| list.or(Vec::new()));
        let source_ports = self.deny_source_ports.or(Vec::new());
        let filter = VipFilter {
            sources: SourceLists::resolve(&deny, &trust, reader),
            deny_source_ports: denied_source_ports(&source_ports, allow.as_deref(), reader),
            fragments: self.fragments.or(Fragments::Pass),
            allow,
            limit,
            is_implicit: false,
        };
        if filter.does_nothing() {
            return None;
        }
        match shared.share(Arc::new(filter)) {
            Ok(filter) => Some(filter),
            Err(limit) => reader.refuse(self.span, limit),
        }
    }

    fn limit(&self, vip: &Name, prefixes: &Prefixes, reader: &mut Reader) -> Option<Limit> {
        if self.burst.given && !self.per_source_pps.given {
            return reader.refuse(self.burst.span, "`burst` needs `per_source_pps`");
        }
        let Number(per_second) = self.per_source_pps.value?;
        let burst = self.burst.value.map_or(per_second, |burst| burst.0);
        if burst > per_second * MAX_BURST_SECONDS {
            return reader.refuse(self.burst.span, "past the limit of a minute's worth");
        }

        let ipv4 = prefixes
            .iter()
            .filter(|prefix| prefix.addr().is_ipv4())
            .count();
        let has_several = ipv4.max(prefixes.len() - ipv4) > 1;
        Some(Limit {
            per_second,
            burst,
            shared_by: has_several.then(|| vip.clone()),
        })
    }
}

impl Limit {
    fn harm_to_tcp(&self) -> Option<String> {
        const SEGMENT_BITS: f64 = 1448.0 * 8.0;
        const FEW_PER_SECOND: u32 = 1000;
        /// TCP's initial window, in segments (RFC 6928).
        const FIRST_WINDOW: u32 = 10;

        if self.per_second < FEW_PER_SECOND {
            Some(format!(
                "this holds a TCP upload to {}bit/s, and slows downloads, whose ACKs count too; \
                 1000 or more suits TCP",
                quantity(f64::from(self.per_second) * SEGMENT_BITS)
            ))
        } else {
            (self.burst < FIRST_WINDOW).then(|| {
                "a TCP upload begins with 10 packets at once, which is more than `burst`".into()
            })
        }
    }
}

fn allowed(key: Key<Vec<At<ProtocolPorts>>>, reader: &mut Reader) -> Option<Vec<ProtocolPorts>> {
    let given = key.value?;
    if given.is_empty() {
        reader.error(
            key.span,
            "`allow` is empty; leave it out to allow everything",
        );
    }
    Some(sorted(&given, "allow", reader))
}

fn denied_source_ports(
    given: &[At<ProtocolPorts>],
    allow: Option<&[ProtocolPorts]>,
    reader: &mut Reader,
) -> Vec<ProtocolPorts> {
    const NTP: ProtocolPorts = ProtocolPorts::port(ProtocolPorts::UDP, 123);
    for At { value, span } in given {
        if *value == ProtocolPorts::whole(value.protocol) {
            let advice =
                "expected a port, as in `udp/123`; to drop a protocol, leave it out of `allow`";
            reader.error(*span, advice);
        } else if value.contains(NTP) && allow.is_some_and(|allow| allow.contains(&NTP)) {
            reader.warn(
                *span,
                "this VIP serves NTP, and many of its clients send from port 123",
            );
        }
    }
    sorted(given, "deny_source_ports", reader)
}

fn sorted(given: &[At<ProtocolPorts>], key: &str, reader: &mut Reader) -> Vec<ProtocolPorts> {
    if let Some(excess) = given.get(MAX_SERVICES) {
        reader.error(
            excess.span,
            format!("past the limit of 64 entries in `{key}`"),
        );
    }
    let mut services: Vec<_> = given.iter().map(|service| service.value).collect();
    services.sort();
    services.dedup();
    services
}
