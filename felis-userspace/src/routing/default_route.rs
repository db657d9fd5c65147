//! `bgp.install_default`: one default route a family, over the neighbors that send one.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::bgp::{NeighborStatus, OfferedDefault, SessionState};
use crate::{
    config::{Family, Name, Neighbor, PerFamily, ScopedAddress, is_link_local},
    host::{
        DefaultRoute, DefaultRouteEvents, Netlink, Network, NextHop, RouteAction, SharedNetwork,
    },
    lifecycle::{Fault, Faults},
};

/// How long a session may be up before its silence means that it has no default route.
const SETTLING_TIME: Duration = Duration::from_secs(10);

/// One family's route, as the kernel has it. This is also part of the API's JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DefaultStatus {
    pub family: String,
    pub metric: u32,
    /// The next hops. Empty if there is no route.
    pub next_hops: Vec<InstalledHop>,
    /// Whether an earlier run left the route, and no neighbor has sent one since.
    pub adopted: bool,
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstalledHop {
    pub address: IpAddr,
    pub interface: String,
    pub neighbor: Option<Name>,
}

pub struct Installer {
    pub metric: u32,
    pub neighbors: Vec<(Neighbor, watch::Receiver<NeighborStatus>)>,
    /// Notified when a neighbor's default route comes or goes.
    pub offers_changed: Arc<Notify>,
    pub network: SharedNetwork,
    pub statuses: watch::Sender<Vec<DefaultStatus>>,
}

/// The next hops that the neighbors offer for one family.
#[derive(Default)]
struct Offers {
    usable: Vec<(NextHop, Name)>,
    problems: Vec<String>,
}

impl Installer {
    /// Runs until it is dropped, which leaves the routes as they are. `on_missing` is told which
    /// families the host has no default route for, ours or any other.
    pub async fn run(
        &self,
        netlink: &Netlink,
        mut events: DefaultRouteEvents,
        faults: &Faults,
        on_change: impl Fn(&DefaultStatus),
        on_missing: impl Fn(PerFamily<bool>),
    ) {
        let mut routes = faults
            .retry(Fault::DefaultRoutes, || netlink.default_routes())
            .await;
        let mut is_adopting = PerFamily::from_fn(|_| true);
        let mut was_missing = None;
        loop {
            let mut offers = PerFamily::from_fn(|family| {
                self.network.read(|network| self.offers(family, network))
            });
            // With the routes as last seen, since a lost next hop must not wait for a new list.
            for family in Family::BOTH {
                is_adopting[family] &= offers[family].usable.is_empty() && !self.have_all_settled();
                if !is_adopting[family]
                    && let Err(problem) = self
                        .converge(family, &offers[family], &routes, netlink)
                        .await
                {
                    offers[family].problems.push(problem);
                }
            }

            let before = match netlink.default_routes().await {
                Ok(fresh) => std::mem::replace(&mut routes, fresh),
                Err(_) => routes.clone(),
            };
            if routes != before {
                continue;
            }

            let missing = PerFamily::from_fn(|family| !can_reply(&routes, family));
            if was_missing.replace(missing) != Some(missing) {
                on_missing(missing);
            }
            let statuses = Family::BOTH
                .map(|family| self.describe(family, &offers[family], &routes, is_adopting[family]));
            let before = self.statuses.send_replace(statuses.to_vec());
            for status in &statuses {
                let old = before.iter().find(|old| old.family == status.family);
                if old.map_or(&[][..], |old| &old.next_hops) != status.next_hops {
                    on_change(status);
                }
            }

            tokio::select! {
                () = self.offers_changed.notified() => {}
                () = events.changed() => routes = netlink.default_routes().await.unwrap_or(routes),
                () = tokio::time::sleep(Duration::from_secs(2)) => {}
            }
        }
    }

    fn have_all_settled(&self) -> bool {
        self.neighbors
            .iter()
            .all(|(_, status)| has_settled(&status.borrow()))
    }

    fn offers(&self, family: Family, network: &Network) -> Offers {
        let mut offers = Offers::default();
        let mut last_resorts = Vec::new();
        for (neighbor, status) in &self.neighbors {
            let Some(offered) = status.borrow().defaults[family] else {
                continue;
            };
            let name = neighbor.name.clone();
            match next_hop(&offered, neighbor, network) {
                Some(hop) if offered.is_shutting_down => last_resorts.push((hop, name)),
                Some(hop) => offers.usable.push((hop, name)),
                None => offers.problems.push(format!(
                    "{name}'s next hop, {}, is no other host on a link that is up",
                    offered.next_hop
                )),
            }
        }
        if offers.usable.is_empty() {
            offers.usable = last_resorts;
        }
        offers
    }

    /// The metric as the kernel will show it. IPv6 has no metric of 0, and takes that for its usual
    /// one.
    fn metric_of(&self, family: Family) -> u32 {
        if family == Family::Ipv6 && self.metric == 0 {
            1024
        } else {
            self.metric
        }
    }

    async fn converge(
        &self,
        family: Family,
        offers: &Offers,
        routes: &[DefaultRoute],
        netlink: &Netlink,
    ) -> Result<(), String> {
        let metric = self.metric_of(family);
        let hops: BTreeSet<_> = offers.usable.iter().map(|(hop, _)| *hop).collect();
        let wanted = DefaultRoute {
            family,
            metric,
            is_ours: true,
            action: RouteAction::Sent,
            next_hops: hops.into_iter().collect(),
        };
        let routes = routes.iter().filter(|route| route.family == family);
        let others: Vec<_> = routes.clone().filter(|route| !route.is_ours).collect();
        let mut is_taken = others.iter().any(|other| other.metric == metric);
        let entries = if is_taken {
            Vec::new()
        } else {
            wanted.entries()
        };

        // IPv6 may list our next hops under another owner's number, or theirs under ours.
        let may_be_ours = |route: &&DefaultRoute| {
            route.is_ours || (family == Family::Ipv6 && route.next_hops.len() > 1)
        };
        let present: Vec<_> = routes
            .filter(may_be_ours)
            .flat_map(DefaultRoute::entries)
            .collect();

        // Adding comes first, so that the host is never without a route.
        for entry in &entries {
            if !present.iter().any(|old| old.is_same_as(entry)) {
                netlink
                    .append_default(entry)
                    .await
                    .map_err(|error| format!("cannot install it: {error}"))?;
            }
        }
        for old in &present {
            if !entries.iter().any(|entry| entry.is_same_as(old)) {
                let was_ours = netlink
                    .remove_default(old)
                    .await
                    .map_err(|error| format!("cannot remove it: {error}"))?;
                is_taken |= !was_ours && old.metric == metric;
            }
        }

        if wanted.next_hops.is_empty() {
            return Ok(());
        }
        match others.first() {
            _ if is_taken => Err(format!(
                "another default route has metric {metric}; remove it, or change bgp.install_metric"
            )),
            Some(other) if other.metric < metric => Err(format!(
                "another default route, with metric {}, is preferred to it; remove that, \
                 or give it a metric above {metric}",
                other.metric
            )),
            _ => Ok(()),
        }
    }

    fn describe(
        &self,
        family: Family,
        offers: &Offers,
        routes: &[DefaultRoute],
        is_adopting: bool,
    ) -> DefaultStatus {
        let route = routes
            .iter()
            .find(|route| route.family == family && route.is_ours);
        let hops = route
            .iter()
            .flat_map(|route| &route.next_hops)
            .map(|hop| InstalledHop {
                address: hop.address,
                interface: self
                    .network
                    .read(|network| network.link_at(hop.link).map(|link| link.name.clone()))
                    .unwrap_or_default(),
                neighbor: offers
                    .usable
                    .iter()
                    .find(|(offered, _)| offered == hop)
                    .map(|(_, name)| name.clone()),
            });

        let mut problems = offers.problems.clone();
        let is_any_up = self
            .neighbors
            .iter()
            .any(|(_, status)| has_settled(&status.borrow()));
        // A site may well have only one family.
        if family == Family::Ipv4 && problems.is_empty() && is_any_up && routes.is_empty() {
            problems.push("no neighbor sends one, and this host has no other".into());
        }
        DefaultStatus {
            family: family.as_str().into(),
            metric: route.map_or(self.metric_of(family), |route| route.metric),
            next_hops: hops.collect(),
            adopted: is_adopting && route.is_some(),
            problems,
        }
    }
}

/// Whether the default route that the kernel uses leads anywhere. `routes` has the best first.
fn can_reply(routes: &[DefaultRoute], family: Family) -> bool {
    let is_used =
        |route: &&DefaultRoute| route.family == family && route.action != RouteAction::Skipped;
    routes
        .iter()
        .find(is_used)
        .is_some_and(|route| route.action == RouteAction::Sent)
}

fn has_settled(status: &NeighborStatus) -> bool {
    status.state == SessionState::Established && Instant::now() >= status.since + SETTLING_TIME
}

/// An offer's next hop. It prefers the link-local address, which is on the neighbor's link whatever
/// the subnets.
fn next_hop(offered: &OfferedDefault, neighbor: &Neighbor, network: &Network) -> Option<NextHop> {
    let neighbors_link = network
        .links_to(&neighbor.address)
        .into_iter()
        .find(|link| link.is_up);
    let (link, address) =
        if let (Some(link), Some(link_local)) = (neighbors_link, offered.link_local) {
            (link, link_local.into())
        } else {
            let host = ScopedAddress {
                ip: offered.next_hop,
                interface: None,
            };
            let mut links = network.links_with(&host).into_iter();
            (
                links.find(|link| link.is_up && !is_link_local(host.ip))?,
                host.ip,
            )
        };
    (!network.has_address(link.index, address)).then_some(NextHop {
        link: link.index,
        address,
    })
}
