//! Keeps a drain from taking the site's last healthy route to a prefix, or its last route of all.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use ipnet::IpNet;
use tokio::sync::watch;

use crate::{
    config::{Family, Name, Priority},
    dataplane::site::{Coverage, CoverageClient, RequiredRoute, ServedPrefixes, SiteStatus},
    engine::{Drain, LastRoute, PrefixGroup, PublishedVips, VipStatus},
    lifecycle::Lifecycle,
    routing::{EstablishedSession, Neighbors},
    sync::lock,
    text::some_of,
};

pub struct DrainGuard {
    coverage_client: CoverageClient,
    site: watch::Receiver<SiteStatus>,
    vips: Arc<PublishedVips>,
    neighbors: Neighbors,
    lifecycle: Arc<Lifecycle>,
    /// What is about to be drained. The other nodes are told that it is not served from before they
    /// are asked, so two that drain at once cannot each count on the other.
    planned: Mutex<Option<PlannedDrain>>,
    /// A cache of each prefix's VIP, since a node with thousands of prefixes asks many questions.
    owners: Mutex<Option<Owners>>,
}

#[derive(Clone)]
struct PlannedDrain {
    /// `None` is the whole node.
    vip: Option<Name>,
    withdraws: bool,
}

struct Owners {
    made: Instant,
    of_prefix: HashMap<IpNet, Name>,
}

/// Permission to drain. Hold it until the engine has the drain.
pub struct DrainPermit<'a>(&'a DrainGuard);

impl Drop for DrainPermit<'_> {
    fn drop(&mut self) {
        lock(&self.0.planned).take();
    }
}

impl PlannedDrain {
    fn covers(&self, vip: &VipStatus) -> bool {
        self.vip
            .as_ref()
            .map_or(vip.definition.policy.node_drain, |name| *name == vip.name)
    }

    /// Whether it makes the VIP's routes worse than they are.
    fn lowers(&self, vip: &VipStatus) -> bool {
        self.covers(vip)
            && vip
                .drain
                .as_ref()
                .is_none_or(|old| self.withdraws && !old.withdraw)
    }
}

impl DrainGuard {
    pub fn new(
        coverage_client: CoverageClient,
        site: watch::Receiver<SiteStatus>,
        vips: Arc<PublishedVips>,
        neighbors: Neighbors,
        lifecycle: Arc<Lifecycle>,
    ) -> Self {
        Self {
            coverage_client,
            site,
            vips,
            neighbors,
            lifecycle,
            planned: Mutex::default(),
            owners: Mutex::default(),
        }
    }

    /// Asks the other nodes, and fails with a `LastRoute` if the drain may not go ahead.
    pub(super) fn clear(
        &self,
        vip: Option<&Name>,
        drain: &Drain,
        force: bool,
    ) -> Result<DrainPermit<'_>> {
        let planned = PlannedDrain {
            vip: vip.cloned(),
            withdraws: drain.withdraw,
        };
        *lock(&self.planned) = Some(planned.clone());
        let permit = DrainPermit(self);
        if force {
            return Ok(permit);
        }

        let sessions = self.neighbors.reach().sessions;
        let (mut healthy, mut failed) = (BTreeMap::new(), BTreeMap::new());
        for vip in self.vips.all().iter().filter(|vip| planned.lowers(vip)) {
            for group in &vip.groups {
                let routes = match sent_priority(vip, group, &sessions) {
                    Some(priority) if priority.is_healthy() => &mut healthy,
                    Some(_) if drain.withdraw => &mut failed,
                    _ => continue,
                };
                routes.extend(
                    group
                        .prefixes
                        .iter()
                        .map(|prefix| (*prefix, vip.name.clone())),
                );
            }
        }
        self.ensure_others_have(RequiredRoute::HealthyRoute, &healthy)?;
        self.ensure_others_have(RequiredRoute::AnyRoute, &failed)?;
        Ok(permit)
    }

    fn ensure_others_have(
        &self,
        need: RequiredRoute,
        owners: &BTreeMap<IpNet, Name>,
    ) -> Result<()> {
        let Coverage {
            mut unserved,
            silent_nodes,
        } = self
            .coverage_client
            .ask(need, owners.keys().copied().collect())?;
        if unserved.is_empty() {
            return Ok(());
        }

        unserved.sort();
        let routes = some_of(
            unserved
                .iter()
                .map(|prefix| format!("{} ({prefix})", owners[prefix])),
        );
        let silent = some_of(silent_nodes.iter().map(ToString::to_string));
        let cause = match self.site.borrow().problem.clone() {
            Some(problem) => problem,
            None if silent.is_empty() => {
                "every other node lacks one, or is drained or draining".into()
            }
            None => format!("no node that answers has one, and there is no answer from {silent}"),
        };
        let route = match need {
            RequiredRoute::HealthyRoute => "healthy route",
            RequiredRoute::AnyRoute => "route",
        };
        bail!(LastRoute(format!(
            "this is the site's last {route} to {routes}: {cause}. Nothing has changed; \
             --force drains all the same"
        )))
    }

    /// What another node may count on this one for.
    pub fn served(&self, prefixes: &[IpNet]) -> ServedPrefixes {
        let mut served = ServedPrefixes::default();
        let mut owners = lock(&self.owners);
        // A greeting comes here too, so a stale cache is soon freed.
        owners.take_if(|owners| owners.made.elapsed() > Duration::from_millis(100));
        if prefixes.is_empty() || self.lifecycle.is_stopping() {
            return served;
        }

        let owners = owners.get_or_insert_with(|| Owners::of(&self.vips.all()));
        let planned = lock(&self.planned).clone();
        let sessions = self.neighbors.reach().sessions;
        for (bit, prefix) in prefixes.iter().enumerate() {
            let Some(vip) = owners
                .of_prefix
                .get(prefix)
                .and_then(|name| self.vips.get(name))
            else {
                continue;
            };
            // The routed prefixes of a family are all in one group.
            let groups = vip
                .groups
                .iter()
                .filter(|group| group.family() == Family::of(prefix));
            let Some(priority) = groups
                .filter_map(|group| sent_priority(&vip, group, &sessions))
                .max()
            else {
                continue;
            };
            let planned = planned.as_ref().filter(|planned| planned.covers(&vip));
            served.healthy |= u64::from(priority < Priority::Drained && planned.is_none()) << bit;
            served.routed |= u64::from(planned.is_none_or(|planned| !planned.withdraws)) << bit;
        }
        served
    }
}

impl Owners {
    /// The VIP of each prefix that has a route.
    fn of(vips: &[Arc<VipStatus>]) -> Self {
        let mut of_prefix = HashMap::new();
        for vip in vips {
            for group in vip.groups.iter().filter(|group| group.route.is_some()) {
                of_prefix.extend(
                    group
                        .prefixes
                        .iter()
                        .map(|prefix| (*prefix, vip.name.clone())),
                );
            }
        }
        Self {
            made: Instant::now(),
            of_prefix,
        }
    }
}

/// The priority of a group's route. `None` unless some neighbor is sent it.
fn sent_priority(
    vip: &VipStatus,
    group: &PrefixGroup,
    sessions: &[EstablishedSession],
) -> Option<Priority> {
    let route = group.route.as_ref()?;
    let is_sent = sessions
        .iter()
        .any(|session| route.is_for(&session.neighbor) && session.carries(group.family()));
    if is_sent {
        vip.priority_of(group)
    } else {
        None
    }
}
