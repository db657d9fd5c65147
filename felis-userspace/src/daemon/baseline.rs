//! What worked before a take-over, and whether it still does.
//!
//! A successor must be no worse than its predecessor. It need not be better: an upgrade may have to
//! go ahead while a router is down.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ipnet::IpNet;

use super::shared::Daemon;
use crate::{
    config::{ClusterAccess, Config, Family, Name, Neighbor},
    engine::{Endpoints, Health, VipStatus},
    routing::{LiveSession, NeighborChange},
    text::some_of,
};

/// What worked for the predecessor.
pub struct UpgradeBaseline {
    /// The neighbors that had a session, and the required ones whose settings are untried.
    needed_neighbors: BTreeSet<Name>,
    all_neighbors: Vec<Neighbor>,
    /// The prefixes that healthy VIPs were announcing.
    routes: BTreeMap<IpNet, AnnouncingVip>,
    /// The Services that both daemons watch.
    watched: Option<ClusterAccess>,
}

struct AnnouncingVip {
    vip: Name,
    is_service: bool,
}

impl UpgradeBaseline {
    pub fn new<'a>(
        [old, new]: [&Config; 2],
        changes: &[NeighborChange],
        sessions: &BTreeMap<Name, LiveSession>,
        vips: impl Iterator<Item = &'a VipStatus>,
    ) -> Self {
        let is_needed = |change: &&NeighborChange| match change {
            NeighborChange::Added(neighbor) => neighbor.required,
            NeighborChange::Removed(_) => false,
            NeighborChange::Continued {
                before,
                after,
                reset_by,
            } => {
                let is_untried = reset_by.is_some() && before != after;
                sessions.contains_key(&before.name) || after.required && is_untried
            }
        };
        let needed = changes.iter().filter(is_needed);

        let mut routes = BTreeMap::new();
        for vip in vips {
            for prefix in healthy_routes(vip, &old.bgp.neighbors) {
                let announced_by = AnnouncingVip {
                    vip: vip.name.clone(),
                    is_service: vip.definition.is_service,
                };
                routes.insert(prefix, announced_by);
            }
        }
        let [before, after] = [old, new].map(|config| Some(&config.kubernetes.as_ref()?.access));
        let has_same_class = |after: &&ClusterAccess| {
            before.is_some_and(|before| before.load_balancer_class == after.load_balancer_class)
        };
        Self {
            needed_neighbors: needed.map(|change| change.name().clone()).collect(),
            all_neighbors: new.bgp.neighbors.clone(),
            routes,
            watched: after.filter(has_same_class).cloned(),
        }
    }

    /// How this daemon is worse than the baseline.
    pub fn regressions(&self, daemon: &Daemon) -> Vec<String> {
        let mut reasons = daemon
            .status
            .not_ready_with(|neighbor| self.needed_neighbors.contains(&neighbor.name));
        let pending = some_of(daemon.node.engine.vips.pending());
        if !pending.is_empty() {
            reasons.push(format!("the new checks of {pending} have no verdict yet"));
        }
        let lost = self.lost_routes(daemon);
        if reasons.is_empty() && !lost.is_empty() {
            reasons.push(format!(
                "the old pod announced {lost}, and this one does not. If that is meant, \
                 set the chart's node.force"
            ));
        }
        reasons
    }

    fn lost_routes(&self, daemon: &Daemon) -> String {
        let mut lost: BTreeMap<_, _> = self.routes.iter().collect();
        let vips = daemon.node.engine.vips.all();
        for vip in &vips {
            for prefix in healthy_routes(vip, &self.all_neighbors) {
                lost.remove(&prefix);
            }
            for prefix in vip.latest().prefixes.iter() {
                let has_no_pod = vip.endpoints(Family::of(prefix)) == Endpoints::None;
                if has_no_pod && vip.exclusion.is_none() || vip.drain.is_some() {
                    lost.remove(prefix);
                }
            }
        }

        // A Service that is watched, and is neither a VIP nor refused, has been deleted or changed.
        let refused = daemon.node.refused_services.borrow();
        let prefixes = vips.iter().flat_map(|vip| vip.latest().prefixes.iter());
        let present: HashSet<_> = prefixes.collect();
        let is_deleted = |prefix: &IpNet, by: &AnnouncingVip| {
            by.is_service
                && (self.watched.as_ref()).is_some_and(|access| access.namespaces.has(&by.vip))
                && !refused.iter().any(|refusal| refusal.service == by.vip)
                && !present.contains(prefix)
        };
        lost.retain(|prefix, by| !is_deleted(prefix, by));
        some_of(
            lost.iter()
                .map(|(prefix, by)| format!("{} ({prefix})", by.vip)),
        )
    }
}

/// The prefixes of a healthy VIP whose routes are for any of these neighbors.
fn healthy_routes(vip: &VipStatus, neighbors: &[Neighbor]) -> Vec<IpNet> {
    let mut prefixes = Vec::new();
    for group in &vip.groups {
        if let Some(route) = &group.route
            && vip.health == Health::Healthy
            && neighbors
                .iter()
                .any(|neighbor| route.is_for(&neighbor.name) && neighbor.families[group.family()])
        {
            prefixes.extend(group.prefixes.iter());
        }
    }
    prefixes
}
