//! The uplinks by which the kernel's routes lead to each of the other nodes.

use std::{collections::BTreeMap, net::IpAddr, num::NonZeroU32, time::Duration};

use felis_ebpf::encap::Echo;
use tokio::sync::watch;

use crate::host::{Netlink, SharedNetwork};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Uplink {
    pub index: NonZeroU32,
    pub name: String,
}

/// Each node's uplinks. A node has none listed unless there is a choice.
pub type Uplinks = BTreeMap<IpAddr, Vec<Uplink>>;

/// Polls the routes for ever. `own` gives this node's address.
pub async fn follow(
    own: impl Fn() -> Option<IpAddr>,
    netlink: &Netlink,
    network: &SharedNetwork,
    found: &watch::Sender<Uplinks>,
) {
    loop {
        let mut all = Uplinks::new();
        for node in network.read(|network| network.site.nodes.clone()) {
            let egress = netlink.egress_to(node, own()).await;
            let hops = egress.iter().flat_map(|egress| &egress.next_hops);
            let uplinks: Vec<_> = hops
                .filter_map(|hop| {
                    Some(Uplink {
                        index: hop.link.try_into().ok()?,
                        name: network
                            .read(|network| Some(network.link_at(hop.link)?.name.clone()))?,
                    })
                })
                .take(Echo::UPLINKS)
                .collect();
            if uplinks.len() > 1 {
                all.insert(node, uplinks);
            }
        }
        found.send_replace(all);
        tokio::time::sleep(INTERVAL).await;
    }
}
