//! One item of a `vips` list.

use std::{collections::BTreeSet, net::Ipv4Addr, sync::Arc};

use felis_ebpf::maps::{MAX_QUIC_PORTS, QuicPorts};
use ipnet::IpNet;

use super::{
    address::{Interface, Prefixes, host_address},
    check::{AddressGuard, Check, CheckedVip, GivenCheck, Verify},
    declare::table,
    document::Span,
    expression::Expression,
    family::Family,
    neighbor::NeighborSummary,
    policy::{Policy, PolicyContext, PolicyTable},
    priority::SharedRoutes,
    reader::{Key, Reader},
    top_level_checks::TopLevelChecks,
    value::{At, Name, Port},
    vip_checks::{CheckItem, VipChecks},
    vip_filter::{SharedVipFilters, VipFilter, VipFilterTable},
};

table!(VipTable {
    /// What status, logs and metrics call it.
    name: Name = required,
    /// The prefix to announce. An address without a length is a host prefix.
    prefix: At<IpNet>,
    /// Several prefixes, of either family, under one verdict.
    prefixes: Vec<At<IpNet>>,
    /// The one check, or the name of a top-level check.
    check: CheckItem,
    /// Several of those.
    checks: Vec<CheckItem>,
    /// `all`, `any`, or an expression over check names such as `web && !maintenance`. Default all.
    checks_policy: String,
    /// Fail the checks while this host lacks the VIP's address.
    require_local_address: bool,
    /// The interface that must have the address, or that felis puts it on.
    local_interface: Interface,
    /// Put the address on `local_interface` (default lo) and keep it there.
    manage_address: bool,
    /// Have TCP and QUIC connections survive when the routers move them to another node. Needs `site`.
    keep_connections: bool,
    /// With `keep_connections`: the UDP ports that carry QUIC, up to 8. Default: [443].
    quic_ports: Vec<Port>,
    /// What is dropped even while the VIP is announced.
    filter: VipFilterTable,
    /// The names of the neighbors to announce to. Default: all. With `[]`, none is sent the route.
    neighbors: Vec<At<Name>>,
    /// What the routes carry, and what failure does to them.
    policy: PolicyTable,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Vip {
    pub name: Name,
    pub prefixes: Prefixes,
    /// The checks, in order of name.
    pub checks: Vec<Arc<Check>>,
    pub checks_policy: Expression,
    /// Where felis keeps the VIP's addresses, if it does.
    pub managed_on: Option<Interface>,
    pub keeps_connections: bool,
    pub quic_ports: QuicPorts,
    /// Whether this is a Kubernetes Service's VIP, which has a route only while the Service has
    /// endpoints.
    pub is_service: bool,
    /// The other Services that have its address of a family too. Their endpoints also earn that
    /// address its route.
    pub shared_with: Vec<(Family, Name)>,
    pub filter: Option<Arc<VipFilter>>,
    pub policy: Policy,
}

/// With `Eq`, two `Arc`s of one VIP compare equal without reading it.
impl Eq for Vip {}

impl Vip {
    /// The other Services that have any of its addresses.
    pub fn sharers(&self) -> BTreeSet<&Name> {
        self.shared_with.iter().map(|(_, name)| name).collect()
    }

    /// Whether the VIP is healthy, which takes `checks_policy` and `withdraw_unless` both. `check`
    /// is as for `Expression::evaluate`.
    pub fn verdict(&self, check: &impl Fn(usize, bool) -> Option<bool>) -> Option<bool> {
        match (
            self.checks_policy.evaluate(check),
            self.may_have_route(check),
        ) {
            (Some(false), _) | (_, Some(false)) => Some(false),
            (policy, unless) => policy.and(unless),
        }
    }

    /// The value of `withdraw_unless`, or true without one.
    pub fn may_have_route(&self, check: &impl Fn(usize, bool) -> Option<bool>) -> Option<bool> {
        match &self.policy.withdraw_unless {
            Some(expression) => expression.evaluate(check),
            None => Some(true),
        }
    }
}

/// What every VIP is resolved with.
pub(super) struct VipContext<'a> {
    pub neighbors: Vec<NeighborSummary>,
    /// What the node lacks for `keep_connections`, if anything.
    pub relay_lacks: Option<&'static str>,
    pub verify: Verify<'a>,
    routes: SharedRoutes,
    pub vip_filters: SharedVipFilters,
    pub top_level: TopLevelChecks,
}

impl<'a> VipContext<'a> {
    pub fn new(
        neighbors: Vec<NeighborSummary>,
        relay_lacks: Option<&'static str>,
        verify: Verify<'a>,
    ) -> Self {
        Self {
            neighbors,
            relay_lacks,
            verify,
            routes: SharedRoutes::default(),
            vip_filters: SharedVipFilters::default(),
            top_level: TopLevelChecks::default(),
        }
    }

    /// The value of a `keep_connections`, which is an error on a node that cannot relay.
    pub fn keeps_connections(&self, key: &Key<bool>, reader: &mut Reader) -> Option<bool> {
        if key.is_on()
            && let Some(missing) = self.relay_lacks
        {
            reader.error(key.span, format!("`keep_connections` needs {missing}"));
        }
        key.value
    }

    pub fn add_checks(&mut self, list: Key<Vec<GivenCheck>>, reader: &mut Reader) {
        self.top_level.add_all(list, self.verify, reader);
    }

    pub fn policy(
        &mut self,
        table: PolicyTable,
        defaults: &Policy,
        audience: Option<&BTreeSet<Name>>,
        checks: Option<&VipChecks>,
        reader: &mut Reader,
    ) -> Option<Policy> {
        let context = PolicyContext {
            defaults,
            audience,
            neighbors: &self.neighbors,
            checks,
            routes: &mut self.routes,
            verify: self.verify,
        };
        table.resolve(context, reader)
    }
}

impl VipTable {
    /// The VIP's name, or a stand-in. A VIP whose name is wrong is still read, for its other
    /// errors.
    pub fn name_or_placeholder(&self) -> Name {
        self.name.value.clone().unwrap_or_else(|| "?".into())
    }

    pub fn given_prefixes(&self) -> &[At<IpNet>] {
        self.prefixes
            .value
            .as_deref()
            .unwrap_or(self.prefix.value.as_slice())
    }

    /// Whether it uses a top-level check that may be in a file that is yet to be read.
    pub fn needs_more_than(&self, known: &TopLevelChecks) -> bool {
        let mut items = self
            .check
            .value
            .iter()
            .chain(self.checks.value.iter().flatten());
        items.any(|item| matches!(item, CheckItem::TopLevel(name) if !known.contains(&name.value)))
    }

    pub fn resolve(self, context: &mut VipContext, reader: &mut Reader) -> Option<Vip> {
        let name = self.name_or_placeholder();
        let prefixes = one_or_more(
            self.prefix,
            self.prefixes,
            ["prefix", "prefixes"],
            self.span,
            reader,
        );
        for prefix in prefixes.iter().filter(|prefix| !is_unicast(prefix.value)) {
            reader.error(prefix.span, "a VIP is a unicast prefix");
        }
        let prefixes = Prefixes(prefixes.iter().map(|prefix| prefix.value).collect());

        let audience = audience(self.neighbors, &context.neighbors, reader);

        let keeps_connections = context.keeps_connections(&self.keep_connections, reader);
        let keeps_connections = keeps_connections.unwrap_or(false);
        let quic_ports = quic_ports(self.quic_ports, keeps_connections, reader);

        let filter = self
            .filter
            .value
            .and_then(|filter| filter.resolve(&name, &prefixes, &mut context.vip_filters, reader));

        let is_managed = self.manage_address.is_on();
        let is_guarded = is_managed || self.require_local_address.is_on();
        let interface = self.local_interface.value;
        if is_managed && prefixes.iter().any(|prefix| host_address(prefix).is_none()) {
            reader.error(
                self.manage_address.span,
                "`manage_address` needs host prefixes: /32 or /128",
            );
        }
        if interface.is_some() && !is_guarded {
            let message = "`local_interface` has no effect without `require_local_address` or \
                           `manage_address`";
            reader.warn(self.local_interface.span, message);
        }
        let guard = is_guarded.then(|| {
            Arc::new(AddressGuard {
                prefixes: prefixes.clone(),
                interface: interface.clone(),
            })
        });

        let items = one_or_more(
            self.check,
            self.checks,
            ["check", "checks"],
            self.span,
            reader,
        );
        let vip = CheckedVip {
            name: &name,
            prefixes: &prefixes,
            guard,
            confined_to: None,
        };
        let checks =
            VipChecks::resolve(items, &vip, &mut context.top_level, context.verify, reader);
        let policy = self.policy.or_empty(reader).and_then(|table| {
            context.policy(
                table,
                Policy::defaults(),
                audience.as_ref(),
                checks.as_ref(),
                reader,
            )
        });

        let checks = checks?;
        let expression = self.checks_policy.value.as_deref().unwrap_or("all");
        let checks_policy = checks.compile(expression, self.checks_policy.span, reader)?;

        let vip = Vip {
            name,
            prefixes,
            checks: checks.checks,
            checks_policy,
            managed_on: is_managed.then(|| interface.unwrap_or_else(|| Interface("lo".into()))),
            keeps_connections,
            quic_ports,
            is_service: false,
            shared_with: Vec::new(),
            filter,
            policy: policy?,
        };
        for warning in vip.filtered_checks() {
            reader.warn(self.filter.span, warning);
        }
        Some(vip)
    }
}

/// A key that has a singular and a plural form, of which exactly one is given.
fn one_or_more<T>(
    one: Key<T>,
    more: Key<Vec<T>>,
    [singular, plural]: [&str; 2],
    table: Span,
    reader: &mut Reader,
) -> Vec<T> {
    if one.given && more.given {
        reader.error(
            more.span,
            format!("give `{singular}` or `{plural}`, not both"),
        );
    } else if !one.given && !more.given {
        reader.error(table, format!("`{singular}` or `{plural}` is required"));
    } else if more.value.as_ref().is_some_and(Vec::is_empty) {
        reader.error(more.span, format!("`{plural}` is empty"));
    }
    more.value.unwrap_or_else(|| Vec::from_iter(one.value))
}

fn is_unicast(prefix: IpNet) -> bool {
    !prefix.addr().is_multicast() && prefix.addr() != Ipv4Addr::BROADCAST
}

pub(super) fn quic_ports(
    key: Key<Vec<Port>>,
    keeps_connections: bool,
    reader: &mut Reader,
) -> QuicPorts {
    let Some(given) = key.value else {
        return default_quic_ports(keeps_connections);
    };
    let mut ports: BTreeSet<_> = given.iter().map(|port| port.0).collect();
    if ports.len() > MAX_QUIC_PORTS {
        reader.error(
            key.span,
            format!("`quic_ports` is past the limit of {MAX_QUIC_PORTS} ports"),
        );
    } else if !keeps_connections {
        reader.warn(
            key.span,
            "`quic_ports` has no effect without `keep_connections`",
        );
        ports.clear();
    }
    std::array::from_fn(|_| ports.pop_first().unwrap_or(0))
}

pub(super) fn default_quic_ports(keeps_connections: bool) -> QuicPorts {
    let mut ports = QuicPorts::default();
    if keeps_connections {
        ports[0] = 443;
    }
    ports
}

/// The neighbors that a VIP is announced to. `None` is all of them.
pub(super) fn audience(
    key: Key<Vec<At<Name>>>,
    neighbors: &[NeighborSummary],
    reader: &mut Reader,
) -> Option<BTreeSet<Name>> {
    let names = key.value?;
    if reader.validation.is_fragment {
        return None;
    }
    for name in &names {
        NeighborSummary::require(&name.value, name.span, neighbors, reader);
    }
    let names: BTreeSet<_> = names.into_iter().map(|name| name.value).collect();
    (names.len() != neighbors.len()).then_some(names)
}
