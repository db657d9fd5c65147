//! Keeps a drain from taking the site's last healthy route to a prefix.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use ipnet::IpNet;
use tokio::sync::watch;

use crate::{
    config::Name,
    dataplane::site::{Coverage, CoverageClient, SiteStatus},
    engine::{Drain, LastRoute, PublishedVips, VipStatus},
    lifecycle::Lifecycle,
    routing::{Neighbors, Reach},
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
    leaving: Mutex<Option<Scope>>,
    /// A cache of each prefix's VIP, since a node with thousands of prefixes asks many questions.
    owners: Mutex<Option<Owners>>,
}

/// One VIP or, without one, the node.
#[derive(Clone)]
struct Scope(Option<Name>);

struct Owners {
    made: Instant,
    of_prefix: HashMap<IpNet, Name>,
}

/// Permission to drain. Hold it until the engine has the drain.
pub struct DrainPermit<'a>(&'a DrainGuard);

impl Drop for DrainPermit<'_> {
    fn drop(&mut self) {
        lock(&self.0.leaving).take();
    }
}

impl Scope {
    fn covers(&self, vip: &VipStatus) -> bool {
        self.0
            .as_ref()
            .map_or(vip.definition.policy.node_drain, |name| *name == vip.name)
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
            leaving: Mutex::default(),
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
        let scope = Scope(vip.cloned());
        *lock(&self.leaving) = Some(scope.clone());
        let permit = DrainPermit(self);
        if force {
            return Ok(permit);
        }

        let is_lowered = |vip: &VipStatus| {
            vip.drain
                .as_ref()
                .is_none_or(|old| drain.withdraw && !old.withdraw)
        };
        let mut reach = self.neighbors.reach();
        let mut vips = self.vips.all();
        vips.retain(|vip| {
            scope.covers(vip) && is_lowered(vip) && has_healthy_route(vip, &mut reach)
        });
        let owners = Owners::of(&vips).of_prefix;

        let Coverage {
            mut unserved,
            silent_nodes,
        } = self.coverage_client.ask(owners.keys().copied().collect())?;
        if unserved.is_empty() {
            return Ok(permit);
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
        Err(LastRoute(format!(
            "this is the site's last healthy route to {routes}: {cause}. Nothing has changed; \
             --force drains all the same"
        ))
        .into())
    }

    /// A bit for each prefix that another node may count on this one for.
    pub fn served(&self, prefixes: &[IpNet]) -> u64 {
        let mut owners = lock(&self.owners);
        // A greeting comes here too, so a stale cache is soon freed.
        owners.take_if(|owners| owners.made.elapsed() > Duration::from_millis(100));
        if prefixes.is_empty() || self.lifecycle.is_stopping() {
            return 0;
        }

        let owners = owners.get_or_insert_with(|| Owners::of(&self.vips.all()));
        let leaving = lock(&self.leaving).clone();
        let mut reach = self.neighbors.reach();
        let mut served = 0;
        for (bit, prefix) in prefixes.iter().enumerate() {
            let Some(vip) = owners
                .of_prefix
                .get(prefix)
                .and_then(|name| self.vips.get(name))
            else {
                continue;
            };
            let is_leaving =
                vip.drain.is_some() || leaving.as_ref().is_some_and(|scope| scope.covers(&vip));
            served |= u64::from(!is_leaving && has_healthy_route(&vip, &mut reach)) << bit;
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

fn has_healthy_route(vip: &VipStatus, reach: &mut Reach) -> bool {
    vip.counts_as_healthy() == Some(true) && reach.of(vip.routed()) > 0
}
