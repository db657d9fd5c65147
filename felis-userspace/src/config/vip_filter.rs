//! A VIP's `filter`.

use std::{collections::HashSet, sync::Arc};

use felis_ebpf::{rate::MAX_BURST_SECONDS, sources::MAX_PREFIXES, vip_filter::MAX_VIP_FILTERS};

use super::{
    address::Prefixes,
    declare::{keywords, table},
    protocol_ports::{ProtocolPorts, join_ranges},
    reader::{Key, Reader},
    source_lists::{SourceLists, SourcePrefix},
    value::{At, Name, Number},
};
use crate::text::quantity;

const MAX_PORT_RANGES: usize = 64;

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
    /// The allowed ports, sorted. `None` allows everything.
    pub allow: Option<Vec<ProtocolPorts>>,
    pub limit: Option<RateLimit>,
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
        if allow.len() > MAX_PORT_RANGES {
            join_ranges(&mut allow, u16::MAX);
            allow.truncate(MAX_PORT_RANGES);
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

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RateLimit {
    pub per_second: u32,
    pub burst: u32,
    /// The VIP, if a source can reach it at several prefixes.
    pub shared_by: Option<Name>,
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
        if takes_tcp && let Some(warning) = limit.as_ref().and_then(RateLimit::harm_to_tcp) {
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

    fn limit(&self, vip: &Name, prefixes: &Prefixes, reader: &mut Reader) -> Option<RateLimit> {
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
        Some(RateLimit {
            per_second,
            burst,
            shared_by: has_several.then(|| vip.clone()),
        })
    }
}

impl RateLimit {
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
    if let Some(excess) = given.get(MAX_PORT_RANGES) {
        reader.error(
            excess.span,
            format!("past the limit of 64 entries in `{key}`"),
        );
    }
    let mut ranges: Vec<_> = given.iter().map(|range| range.value).collect();
    ranges.sort();
    ranges.dedup();
    ranges
}
