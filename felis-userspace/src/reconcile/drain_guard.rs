//! Keeps a drain from leaving a prefix with too few healthy routes in the site, or with no route.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use ipnet::IpNet;
use tokio::sync::watch;

use crate::{
    config::{Family, Name, Priority, SiteSettings},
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
    pub settings: watch::Sender<SiteSettings>,
    vips: Arc<PublishedVips>,
    neighbors: Neighbors,
    lifecycle: Arc<Lifecycle>,
    /// What is about to be drained. The other nodes are told that it is not served from before they
    /// are asked, so two that drain at once cannot each count on the other.
    planned: Mutex<Option<PlannedDrain>>,
    /// A cache of each prefix's VIP, since a node with thousands of prefixes asks many questions.
    owners: Mutex<Option<PrefixOwners>>,
}

#[derive(Clone)]
struct PlannedDrain {
    /// `None` is the whole node.
    vip: Option<Name>,
    withdraws: bool,
}

/// The VIP that has each prefix.
struct PrefixOwners {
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
        settings: SiteSettings,
        vips: Arc<PublishedVips>,
        neighbors: Neighbors,
        lifecycle: Arc<Lifecycle>,
    ) -> Self {
        Self {
            coverage_client,
            site,
            settings: watch::Sender::new(settings),
            vips,
            neighbors,
            lifecycle,
            planned: Mutex::default(),
            owners: Mutex::default(),
        }
    }

    /// Asks the other nodes, and fails with a `LastRoute` if the drain may not go ahead.
    pub(super) fn permit(
        &self,
        vip: Option<&Name>,
        drain: &Drain,
        force: bool,
    ) -> Result<DrainPermit<'_>> {
        let planned = PlannedDrain {
            vip: vip.cloned(),
            withdraws: drain.withdraw,
        };
        // A node that cannot go must not be counted out, or those that wait for a turn would keep
        // each other from getting one.
        if !force {
            self.ensure_site_can_spare(&planned)?;
        }
        *lock(&self.planned) = Some(planned.clone());
        let permit = DrainPermit(self);
        if !force {
            self.ensure_site_can_spare(&planned)?;
        }
        Ok(permit)
    }

    fn ensure_site_can_spare(&self, planned: &PlannedDrain) -> Result<()> {
        let sessions = self.neighbors.recipients().sessions;
        let (mut healthy, mut failed) = (BTreeMap::new(), BTreeMap::new());
        for vip in self.vips.all().iter().filter(|vip| planned.lowers(vip)) {
            for group in &vip.groups {
                let routes = match sent_priority(vip, group, &sessions) {
                    Some(priority) if priority.is_healthy() => &mut healthy,
                    Some(_) if planned.withdraws => &mut failed,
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
        let min_serving = self.settings.borrow().min_serving;
        self.ensure_others_have(RequiredRoute::HealthyRoute(min_serving), &healthy)?;
        self.ensure_others_have(RequiredRoute::AnyRoute, &failed)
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
        let last = |route| {
            let cause = if silent.is_empty() {
                "every other node lacks one, or is drained or draining".into()
            } else {
                format!("no node that answers has one, and there is no answer from {silent}")
            };
            (
                format!("this is the site's last {route} to {routes}"),
                cause,
            )
        };
        let (outcome, cause) = match need {
            RequiredRoute::AnyRoute => last("route"),
            RequiredRoute::HealthyRoute(1) => last("healthy route"),
            RequiredRoute::HealthyRoute(nodes) => (
                format!(
                    "fewer than site.min_serving ({nodes}) healthy routes would be left to {routes}"
                ),
                if silent.is_empty() {
                    "other nodes lack one, or are drained or draining".into()
                } else {
                    format!("there is no answer from {silent}")
                },
            ),
        };
        let cause = self.site.borrow().problem.clone().unwrap_or(cause);
        bail!(LastRoute(format!(
            "{outcome}: {cause}. Nothing has changed; --force drains all the same"
        )))
    }

    /// What another node may count on this one for.
    pub fn served(&self, prefixes: &[IpNet]) -> ServedPrefixes {
        let (mut healthy, mut routed) = (0, 0);
        let mut owners = lock(&self.owners);
        // A greeting comes here too, so a stale cache is soon freed.
        owners.take_if(|owners| owners.made.elapsed() > Duration::from_millis(100));
        if prefixes.is_empty() || self.lifecycle.is_stopping() {
            return ServedPrefixes::NONE;
        }

        let owners = owners.get_or_insert_with(|| PrefixOwners::of(&self.vips.all()));
        let planned = lock(&self.planned).clone();
        let sessions = self.neighbors.recipients().sessions;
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
            healthy |= u64::from(priority < Priority::Drained && planned.is_none()) << bit;
            routed |= u64::from(planned.is_none_or(|planned| !planned.withdraws)) << bit;
        }
        ServedPrefixes {
            healthy,
            routed: Some(routed),
        }
    }
}

impl PrefixOwners {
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
