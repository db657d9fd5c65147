//! Which links lead to one neighbor, over time. A route says so only for the moment: while an
//! uplink is down, the default route of the management network seems to lead there too.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::host::{Network, NextHop};

/// How long a session must outlast the loss of all its usual links before another is believed.
const DETOUR_DELAY: Duration = Duration::from_secs(10);

/// A link that leads to the neighbor just now.
pub struct NeighborLink {
    pub name: String,
    pub next_hop: NextHop,
    /// Whether the neighbor is on the link itself.
    pub is_direct: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct KnownLink {
    next_hop: NextHop,
    /// Whether the link stays when its route goes, so that a route that flaps does not take the
    /// filter with it. Any other link is only a stand-in.
    is_settled: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NeighborLinks {
    /// The links by name, so that one that is deleted and made again is the same.
    known: BTreeMap<String, KnownLink>,
    /// Since when no settled link has led to the neighbor.
    #[serde(skip)]
    outage_since: Option<Instant>,
}

impl NeighborLinks {
    pub fn links(&self) -> impl Iterator<Item = (&str, NextHop)> {
        self.known
            .iter()
            .map(|(name, known)| (&**name, known.next_hop))
    }

    pub fn update(
        &mut self,
        current_links: &[NeighborLink],
        is_established: bool,
        network: &Network,
        now: Instant,
    ) {
        self.follow_renames(network);

        let is_settled = |name| self.known.get(name).is_some_and(|known| known.is_settled);
        let has_outage = self.known.values().any(|known| known.is_settled)
            && !current_links
                .iter()
                .any(|found| found.is_direct || is_settled(&found.name));
        self.outage_since = has_outage.then(|| self.outage_since.unwrap_or(now));
        if let Some(since) = self.outage_since
            && !(is_established && now >= since + DETOUR_DELAY)
        {
            return;
        }

        for found in current_links {
            let was_settled = self
                .known
                .get(&found.name)
                .is_some_and(|known| known.is_settled);
            let link = KnownLink {
                next_hop: found.next_hop,
                is_settled: was_settled || found.is_direct || is_established && !has_outage,
            };
            self.known.insert(found.name.clone(), link);
        }

        if !current_links.is_empty() {
            self.known.retain(|name, known| {
                let may_return = network
                    .link(name)
                    .is_some_and(|link| link.controller.is_none());
                known.is_settled && may_return
                    || current_links.iter().any(|found| found.name == *name)
            });
        }
    }

    fn follow_renames(&mut self, network: &Network) {
        let known = std::mem::take(&mut self.known)
            .into_iter()
            .map(|(name, known)| {
                let link = network.link_at(known.next_hop.link);
                (link.map_or(name, |link| link.name.clone()), known)
            });
        self.known = known.collect();
    }
}
