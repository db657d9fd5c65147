//! What is wrong with the node as a whole, in sentences.

use std::time::Duration;

use super::{cluster::ClusterFeed, store::StatusStore};
use crate::{
    config::{Family, Neighbor, PerFamily, XdpMode},
    dataplane::InterfaceStatus,
    engine::describe_missing_defaults,
    host,
    lifecycle::Fault,
    routing::NeighborFeed,
    text,
};

impl StatusStore {
    /// Why the node is not ready.
    pub fn not_ready(&self) -> Vec<String> {
        self.not_ready_with(|neighbor| neighbor.required)
    }

    /// Why the node is not ready, if it needs just the sessions that `is_needed` picks.
    pub fn not_ready_with(&self, is_needed: impl Fn(&Neighbor) -> bool) -> Vec<String> {
        let mut reasons = self.inputs.lifecycle.heartbeats.stuck_loops();
        if self.inputs.lifecycle.is_stopping() {
            reasons.push("felis is stopping".into());
        }

        for interface in self
            .interfaces()
            .into_iter()
            .filter(InterfaceStatus::has_failed)
        {
            let (name, detail) = (interface.name, interface.detail.unwrap_or_default());
            reasons.push(format!("the filter is not attached to {name}: {detail}"));
        }
        for feed in self.neighbors().filter(|feed| is_needed(&feed.neighbor)) {
            if let Some(reason) = feed
                .bgp
                .borrow()
                .negotiated
                .and_then(|session| session.suppression)
            {
                reasons.push(format!(
                    "neighbor {} is sent no routes: {reason}",
                    feed.neighbor.name
                ));
            }
        }
        reasons.extend(self.faults(|fault| *fault == Fault::FilterTable));

        reasons.extend(self.why_no_services());

        let unprobed = self.inputs.vips.read(|vips| {
            let unprobed = vips
                .values()
                .filter(|vip| !vip.definition.is_service)
                .filter(|vip| vip.runs.iter().any(|run| run.last.is_none()));
            text::some_of(unprobed.map(|vip| &vip.name))
        });
        if !unprobed.is_empty() {
            reasons.push(format!("no first check result for {unprobed}"));
        }

        reasons.extend(self.missing_sessions(is_needed));

        let missing = self.inputs.vips.read(|vips| {
            PerFamily::from_fn(|family| vips.values().any(|vip| vip.lacks_default_route[family]))
        });
        if missing.any() {
            reasons.push(describe_missing_defaults(missing));
        }
        reasons
    }

    /// Why the first Services have not been applied yet.
    pub fn why_no_services(&self) -> Option<String> {
        self.inputs.cluster.as_ref()?.why_not_ready()
    }

    /// Why each neighbor that `is_needed` picks has no session.
    pub fn missing_sessions(&self, is_needed: impl Fn(&Neighbor) -> bool) -> Vec<String> {
        let missing = self
            .neighbors()
            .filter(|feed| is_needed(&feed.neighbor) && !feed.is_established());
        let describe = |feed: &NeighborFeed| {
            let name = &feed.neighbor.name;
            match &feed.bgp.borrow().last_failure {
                Some(failure) => format!("neighbor {name} is not established: {failure}"),
                None => format!("neighbor {name} is not established"),
            }
        };
        missing.map(describe).collect()
    }

    /// What an operator should mend, although the node serves.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.fallback_warning());
        warnings.extend(self.host_warnings());
        warnings.extend(self.faults(|fault| *fault != Fault::FilterTable));
        warnings.extend(self.inputs.cluster.iter().flat_map(ClusterFeed::warnings));
        warnings.extend(self.telemetry.warnings());
        if let Some(unreadable) = self
            .inputs
            .filter
            .as_ref()
            .map(|filter| filter.unreadable())
            && unreadable.has_come_within(Duration::from_mins(10))
        {
            warnings.push(format!(
                "the filter could not read {} frames, and so has counted them for no VIP: \
                 they were cut short, malformed, or behind more than eight VLAN tags",
                unreadable.count
            ));
        }
        if self.inputs.filter.is_none() && !self.inputs.blocks.borrow().is_empty() {
            warnings.push("the blocks have no effect, since felis runs without XDP".into());
        }
        if self.inputs.pace.is_behind() {
            let percent = 100.0 * self.inputs.pace.ratio();
            warnings.push(format!(
                "felis cannot keep up, and probes only {percent:.0}% as often as asked; \
                 it is short of CPU"
            ));
        }
        for feed in self.neighbors() {
            if let Some(cause) = feed.bfd.as_ref().and_then(|bfd| bfd.borrow().hint) {
                let name = &feed.neighbor.name;
                warnings.push(format!(
                    "BGP with {name} is up and BFD is not, so a failure would go unnoticed: {cause}"
                ));
            }
        }
        warnings
    }

    fn faults(&self, is_wanted: fn(&Fault) -> bool) -> impl Iterator<Item = String> {
        let faults = self.inputs.lifecycle.faults.all().into_iter();
        let wanted = faults.filter(move |(fault, _)| is_wanted(fault));
        wanted.map(|(fault, error)| format!("{fault}: {error}"))
    }

    /// The warnings that nothing else logs.
    pub fn host_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (key, address) in &self.inputs.own_addresses {
            if !self
                .inputs
                .network
                .read(|network| network.is_local(*address))
            {
                warnings.push(format!(
                    "this host does not have {address}, its {key}; felis waits for it"
                ));
            }
        }

        // Without a session, this is the neighbor's own error.
        for feed in self.neighbors().filter(|feed| feed.is_established()) {
            let name = &feed.neighbor.name;
            if let Some(problem) = self.inputs.network.read(|network| {
                network
                    .problem_locating(&feed.neighbor.address)
                    .map(str::to_owned)
            }) {
                warnings.push(format!(
                    "neighbor {name} stays as it was found, although {problem}"
                ));
            }
            let refused = feed.bgp.borrow().refused_capabilities.join(", ");
            if !refused.is_empty() {
                warnings.push(format!(
                    "neighbor {name} refused a capability, so its session does without {refused}"
                ));
            }
        }
        for route in self.inputs.defaults.borrow().iter() {
            warnings.extend(
                route
                    .problems
                    .iter()
                    .map(|problem| format!("the {} default route: {problem}", route.family)),
            );
        }

        warnings.extend(
            Family::BOTH
                .into_iter()
                .filter_map(|family| self.anycast_source(family)),
        );
        warnings.extend(self.site_warnings());
        warnings.extend(self.interface_warnings());
        warnings
    }

    /// A warning if the host's own connections come from an address that other nodes have too.
    fn anycast_source(&self, family: Family) -> Option<String> {
        let source = host::default_source(family)?;
        let prefix = self.inputs.network.read(|network| {
            let prefix = network.vip_of(source)?;
            network
                .own_addresses()
                .all(|own| own != source)
                .then_some(prefix)
        })?;
        let owner = self.inputs.vips.read(|vips| {
            let mut definitions = vips.values().map(|vip| vip.latest());
            definitions
                .find(|vip| vip.prefixes.contains(&prefix))
                .cloned()
        })?;
        // A VIP that a drain leaves alone is the node's own address.
        owner.policy.node_drain.then(|| format!(
            "this host's own {0} connections come from {source}, which is VIP {1}, so their replies \
             may go to another node; give the host an {0} address of its own",
            family.name(), owner.name))
    }

    fn interface_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let interfaces = self.interfaces();
        if self.inputs.filter.is_some() && interfaces.is_empty() {
            warnings.push(
                "no interface leads to a neighbor: running unfiltered until one does; \
                 see xdp.interfaces"
                    .into(),
            );
        }
        if self
            .inputs
            .filter
            .as_ref()
            .is_some_and(|filter| filter.mode == XdpMode::Native)
        {
            let fallen_back = interfaces
                .iter()
                .filter(|link| link.attached && link.mode != XdpMode::Native.as_str());
            warnings.extend(fallen_back.map(|InterfaceStatus { name, detail, .. }| {
                let reason = detail.as_deref().unwrap_or_default();
                format!("xdp.mode is native, but the filter on {name} is generic: {reason}")
            }));
        }
        for InterfaceStatus { name, problem, .. } in &interfaces {
            warnings.extend(
                problem
                    .iter()
                    .map(|problem| format!("the filter on {name}: {problem}")),
            );
        }
        for InterfaceStatus { name, .. } in interfaces.iter().filter(|link| link.occupied) {
            warnings.push(format!(
                "{name} has another XDP program: traffic through it is unfiltered and uncounted \
                 until that is removed"
            ));
        }
        for InterfaceStatus { name, .. } in interfaces.iter().filter(|link| link.unfilterable) {
            warnings.push(format!(
                "a neighbor is behind {name}, which has no Ethernet header: \
                 traffic through it is unfiltered and uncounted"
            ));
        }
        warnings
    }
}
