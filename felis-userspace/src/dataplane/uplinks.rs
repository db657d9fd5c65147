//! Finding the devices by which the neighbors are reached.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Instant,
};

use serde::{Deserialize, Serialize};

use super::neighbor_links::{NeighborLink, NeighborLinks};
use crate::{
    config::{Bgp, Locator, Name, Neighbor},
    host::{Link, LinkKind, Netlink, Network, NextHop, SharedNetwork},
};

/// The local address of each BGP session that is up, by neighbor.
pub type Sessions = BTreeMap<Name, IpAddr>;

pub struct UplinkFinder {
    netlink: Netlink,
    network: SharedNetwork,
    neighbors: Vec<(Neighbor, NeighborLinks)>,
    listen_address: Option<IpAddr>,
    /// The port behind which each next hop was last seen, since bridges forget.
    ports: BTreeMap<NextHop, u32>,
}

/// What the finder has learned over time, and a successor could not see afresh.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SavedUplinks {
    /// The links to each neighbor, by its address as the file gives it.
    links: BTreeMap<String, NeighborLinks>,
    ports: Vec<(NextHop, u32)>,
}

#[derive(Default)]
pub(super) struct Uplinks {
    pub stacks: Vec<Stack>,
    /// The addresses that BGP sessions have, or would have, at this end.
    pub local_addresses: BTreeSet<IpAddr>,
}

/// An interface, and the devices beneath it.
pub(super) struct Stack {
    pub name: String,
    /// The devices from the top down. Empty if there is no such interface.
    pub links: Vec<Link>,
}

impl Stack {
    /// Whether it ends at a bridge, because the neighbor has not been seen behind any port.
    pub fn lacks_port(&self) -> bool {
        self.links
            .last()
            .is_some_and(|link| link.kind == LinkKind::Bridge)
    }
}

impl UplinkFinder {
    pub fn new(bgp: &Bgp, netlink: Netlink, network: SharedNetwork) -> Self {
        let listen_address = bgp.listen.map(|address| address.ip());
        let neighbors = bgp
            .neighbors
            .iter()
            .map(|neighbor| (neighbor.clone(), NeighborLinks::default()));
        Self {
            netlink,
            network,
            neighbors: neighbors.collect(),
            listen_address: listen_address.filter(|ip| !ip.is_unspecified()),
            ports: BTreeMap::new(),
        }
    }

    pub(super) fn save(&self) -> SavedUplinks {
        let links = self
            .neighbors
            .iter()
            .map(|(neighbor, links)| (neighbor.address.to_string(), links.clone()));
        SavedUplinks {
            links: links.collect(),
            ports: self.ports.clone().into_iter().collect(),
        }
    }

    pub(super) fn restore(&mut self, mut saved: SavedUplinks) {
        for (neighbor, links) in &mut self.neighbors {
            *links = saved
                .links
                .remove(&neighbor.address.to_string())
                .unwrap_or_default();
        }
        self.ports.extend(saved.ports);
    }

    /// Whether every neighbor is on this host, so that no interface can ever lead to one.
    pub fn all_are_local(&self) -> bool {
        let mut addresses = self.neighbors.iter().map(|(neighbor, _)| &neighbor.address);
        self.network.read(|network| {
            addresses.all(|locator| matches!(locator, Locator::Address(address) if address.interface.is_none() && network.is_local(address.ip)))
        })
    }

    /// Finds the uplinks or, without `wants_stacks`, only the local addresses.
    pub(super) async fn find(&mut self, sessions: &Sessions, wants_stacks: bool) -> Uplinks {
        let mut uplinks = Uplinks::default();
        uplinks.local_addresses.extend(self.listen_address);
        uplinks.local_addresses.extend(sessions.values());

        let mut next_hops = BTreeSet::new();
        for (neighbor, links) in &mut self.neighbors {
            uplinks.local_addresses.extend(neighbor.source);
            let mut by_route = Vec::new();
            let router = self
                .network
                .read(|network| network.locate(&neighbor.address).cloned());
            if let Some(router) = router.filter(|router| router.interface.is_none())
                && let Some(egress) = self.netlink.egress_to(router.ip, neighbor.source).await
            {
                uplinks.local_addresses.extend(egress.source);
                by_route = egress.next_hops;
            }

            let is_established = sessions.contains_key(&neighbor.name);
            self.network.read(|network| {
                let current_links = current_links(neighbor, by_route, network);
                links.update(&current_links, is_established, network, Instant::now());
            });
            next_hops.extend(links.links().map(|(name, hop)| (name.to_owned(), hop)));
        }

        if wants_stacks {
            for (name, hop) in next_hops {
                let links = self.descend(&name, hop).await;
                uplinks.stacks.push(Stack { name, links });
            }
        }
        uplinks
    }

    /// Goes down through VLANs and bridges. It stops at a bond, which passes a native program on
    /// to its members.
    async fn descend(&mut self, name: &str, hop: NextHop) -> Vec<Link> {
        let mut links = Vec::new();
        let mut next = self.network.read(|network| network.link(name).cloned());
        while let Some(link) = next {
            let lower = match link.kind {
                LinkKind::Vlan { parent } => Some(parent),
                LinkKind::Bridge => self.port_to(hop, link.index).await,
                LinkKind::Other => None,
            };
            next = self.network.read(|network| {
                network
                    .link_at(lower?)
                    .filter(|lower| link.sits_on(lower))
                    .cloned()
            });
            links.push(link);
        }
        links
    }

    async fn port_to(&mut self, hop: NextHop, bridge: u32) -> Option<u32> {
        let ports: Vec<_> = self
            .network
            .read(|network| network.ports_of(bridge).map(|port| port.index).collect());
        if let [only] = ports[..] {
            self.ports.insert(hop, only);
        } else if let Some(port) = self.netlink.bridge_port(bridge, hop).await {
            self.ports.insert(hop, port);
        }
        self.ports.get(&hop).copied()
    }
}

fn current_links(
    neighbor: &Neighbor,
    by_route: Vec<NextHop>,
    network: &Network,
) -> Vec<NeighborLink> {
    let direct = network.links_to(&neighbor.address);
    // A link that is down has no route, and the neighbor is still on it.
    let router = network.locate(&neighbor.address);
    let trusts_routes = router.is_some_and(|router| router.interface.is_none())
        && (direct.is_empty() || direct.iter().any(|link| link.is_up));
    let next_hops = if trusts_routes {
        by_route
    } else {
        let address = router.map_or(neighbor.address.family().unspecified(), |router| router.ip);
        direct
            .iter()
            .map(|link| NextHop {
                link: link.index,
                address,
            })
            .collect()
    };

    let current_links = next_hops.into_iter().filter_map(|next_hop| {
        let link = network
            .link_at(next_hop.link)
            .filter(|link| !link.is_loopback)?;
        Some(NeighborLink {
            name: link.name.clone(),
            next_hop,
            is_direct: direct.contains(&link),
        })
    });
    current_links.collect()
}
