//! Finding the interfaces that lead to the neighbors.

use std::{collections::BTreeSet, net::IpAddr};

use crate::{
    config::{Bgp, Neighbor},
    host::{Netlink, Network, SharedNetwork},
};

pub struct UplinkFinder {
    netlink: Netlink,
    network: SharedNetwork,
    neighbors: Vec<Neighbor>,
    listen_address: Option<IpAddr>,
}

#[derive(Default)]
pub(super) struct Uplinks {
    pub interfaces: BTreeSet<String>,
    /// The addresses that BGP sessions have, or would have, at this end.
    pub local_addresses: BTreeSet<IpAddr>,
}

impl UplinkFinder {
    pub fn new(bgp: &Bgp, netlink: Netlink, network: SharedNetwork) -> Self {
        let listen_address = bgp.listen.map(|address| address.ip());
        Self {
            netlink,
            network,
            neighbors: bgp.neighbors.clone(),
            listen_address: listen_address.filter(|ip| !ip.is_unspecified()),
        }
    }

    /// Whether every neighbor is on this host, so that no interface can ever lead to one.
    pub fn all_are_local(&self) -> bool {
        let mut addresses = self.neighbors.iter().map(|neighbor| &neighbor.address);
        self.network.read(|network| {
            addresses.all(|address| address.interface.is_none() && network.is_local(address.ip))
        })
    }

    pub(super) async fn find(&self) -> Uplinks {
        let mut uplinks = Uplinks::default();
        uplinks.local_addresses.extend(self.listen_address);
        for neighbor in &self.neighbors {
            uplinks.local_addresses.extend(neighbor.source);
            if let Some(interface) = &neighbor.address.interface {
                if self
                    .network
                    .read(|network| network.link(&interface.0).is_some())
                {
                    uplinks.interfaces.insert(interface.0.clone());
                }
            } else if let Some(egress) = self
                .netlink
                .egress_to(neighbor.address.ip, neighbor.source)
                .await
            {
                uplinks.local_addresses.extend(egress.source);
                self.network
                    .read(|network| uplinks.add_interfaces(&egress.interfaces, network));
            }
        }
        uplinks
    }
}

impl Uplinks {
    fn add_interfaces(&mut self, indexes: &[u32], network: &Network) {
        for link in indexes.iter().filter_map(|index| network.link_at(*index)) {
            if !link.is_loopback {
                self.interfaces.insert(link.name.clone());
            }
        }
    }
}
