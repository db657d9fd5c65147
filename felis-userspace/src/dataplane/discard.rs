//! Keeps a forwarding host from sending the unused addresses of its prefixes back to the router,
//! which would return them until their TTL ends (RFC 4632, section 5.1). A Service's address is as
//! good as unused for a packet that kube-proxy does not translate.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::sync::Mutex;

use crate::{
    config::{Family, Locator, PerFamily},
    host::{self, DiscardTable, FamilyDiscards, Netlink, Network, SharedNetwork},
    lifecycle::{Fault, Lifecycle},
};

/// Nothing tells of a change to forwarding, so it is polled.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct DiscardRoutes {
    netlink: Netlink,
    network: SharedNetwork,
    neighbors: Vec<Locator>,
    table: u32,
    lifecycle: Arc<Lifecycle>,
    /// What was last put in the kernel. `None` once felis has stopped.
    installed: Mutex<Option<PerFamily<FamilyDiscards>>>,
}

impl DiscardRoutes {
    /// `table` must be the same for each run of this daemon, so that it finds what a crash has left.
    pub fn new(
        netlink: Netlink,
        network: SharedNetwork,
        neighbors: Vec<Locator>,
        table: u32,
        lifecycle: Arc<Lifecycle>,
    ) -> Self {
        Self {
            netlink,
            network,
            neighbors,
            table,
            lifecycle,
            installed: Mutex::new(Some(PerFamily::default())),
        }
    }

    /// Follows the prefixes, the uplinks and forwarding, and restores rules that are deleted.
    pub async fn maintain(&self) {
        let mut changes = self.network.changes();
        loop {
            let result = match &mut *self.installed.lock().await {
                Some(installed) => self.follow(installed).await,
                None => return,
            };
            self.lifecycle.faults.note(&Fault::DiscardRoutes, &result);

            let has_any = |network: &Network| network.partly_used_prefixes().next().is_some();
            if result.is_ok() && !self.network.read(has_any) {
                changes.wait_for(has_any).await.ok();
            } else {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Removes the routes and the rules for good.
    pub async fn remove_all(&self) -> Result<()> {
        let installed = self.installed.lock().await.take().unwrap_or_default();
        for family in Family::BOTH {
            if installed[family] != FamilyDiscards::default() {
                self.table(family)
                    .converge(&FamilyDiscards::default())
                    .await?;
            }
        }
        Ok(())
    }

    async fn follow(&self, installed: &mut PerFamily<FamilyDiscards>) -> Result<()> {
        for family in Family::BOTH {
            let (table, wanted) = (self.table(family), self.wanted(family).await);
            // A kernel without rules cannot list them, which matters only if some are wanted.
            let uplinks = table.uplinks().await.unwrap_or_default();
            if wanted != installed[family] || wanted.uplinks != uplinks {
                table.converge(&wanted).await?;
                installed[family] = wanted;
            }
        }
        Ok(())
    }

    fn table(&self, family: Family) -> DiscardTable<'_> {
        DiscardTable {
            netlink: &self.netlink,
            family,
            id: self.table,
        }
    }

    async fn wanted(&self, family: Family) -> FamilyDiscards {
        let mut wanted = FamilyDiscards::default();
        self.network.read(|network| {
            let prefixes = network.partly_used_prefixes();
            wanted
                .prefixes
                .extend(prefixes.filter(|prefix| Family::of(prefix) == family));
        });
        if wanted.prefixes.is_empty() {
            return wanted;
        }

        let egress = self
            .netlink
            .egress_to(host::distant_address(family), None)
            .await;
        let next_hops = egress.map(|egress| egress.next_hops).unwrap_or_default();
        self.network.read(|network| {
            let by_default = next_hops.iter().filter_map(|hop| network.link_at(hop.link));
            let to_neighbors = self
                .neighbors
                .iter()
                .flat_map(|neighbor| network.links_to(neighbor));
            let links = by_default
                .chain(to_neighbors)
                .filter(|link| !link.is_loopback);
            wanted.uplinks.extend(links.map(|link| link.name.clone()));
        });
        wanted
            .uplinks
            .retain(|uplink| host::is_forwarding(family, uplink));
        if wanted.uplinks.is_empty() {
            wanted.prefixes.clear();
        }
        wanted
    }
}
