//! What all running probes share.

use std::{collections::BTreeSet, net::IpAddr, path::PathBuf, sync::Arc, time::Instant};

use ipnet::IpNet;
use tokio::sync::Semaphore;

use super::{exec_helper, icmp_rate_limit::IcmpAllowances, jq, worker_pool::WorkerPool};
use crate::{
    config::{self, AddressGuard, Locator},
    host,
    host::{LinkKind, Network},
};

pub struct Environment {
    pub(super) network: host::SharedNetwork,
    pub(super) procfs: PathBuf,
    /// The descriptors that probes may have open.
    pub(super) budget: Arc<Semaphore>,
    pub(super) jq: jq::Workers,
    pub(super) exec: WorkerPool,
    pub(super) allowances: IcmpAllowances,
    neighbors: Vec<Locator>,
    exempt: BTreeSet<IpNet>,
}

impl Environment {
    /// `descriptors` is the process's limit. Some are held back for BGP, the API and reloads.
    pub fn new(
        network: host::SharedNetwork,
        config: &config::Config,
        descriptors: u64,
    ) -> Arc<Self> {
        let descriptors = usize::try_from(descriptors)
            .unwrap_or(usize::MAX)
            .min(1 << 20);
        let reserve = (512 + 4 * config.bgp.neighbors.len()).min(descriptors / 2);
        let budget = Arc::new(Semaphore::new(descriptors - reserve));
        Arc::new(Self {
            network,
            procfs: config.paths.procfs.clone(),
            budget,
            jq: jq::Workers::default(),
            exec: WorkerPool::new(&exec_helper::HELPER),
            allowances: IcmpAllowances::new(Instant::now()),
            neighbors: config
                .bgp
                .neighbors
                .iter()
                .map(|neighbor| neighbor.address.clone())
                .collect(),
            exempt: config.xdp.exempt.clone(),
        })
    }

    /// Fails, saying why, while the host lacks an address that `guard` needs.
    pub(super) fn admit(&self, guard: &AddressGuard) -> Result<(), String> {
        let interface = guard.interface.as_ref();
        self.network.read(|network| {
            guard
                .prefixes
                .iter()
                .try_for_each(|prefix| network.require(*prefix, interface))
        })
    }

    /// Whether other nodes may answer at this address as well as this one.
    pub(super) fn is_anycast(&self, address: IpAddr, network: &Network) -> bool {
        let is_exempt = || self.exempt.iter().any(|prefix| prefix.contains(&address));
        match network.vip_of(address) {
            // This node's kube-proxy takes those, and may choose a pod on any node.
            Some(_) if network.is_in_a_pool(address) => false,
            Some(prefix) if config::host_address(&prefix).is_some() => true,
            // A default route is no claim to serve every address.
            Some(prefix) => prefix.prefix_len() > 0 && !is_exempt(),
            None => false,
        }
    }

    /// The interfaces from which an answer at an anycast address must be another node's.
    pub(super) fn uplinks_to_ignore(&self, address: IpAddr, network: &Network) -> Vec<u32> {
        // Such as a gateway whose link lies inside a wide VIP.
        if !network.is_host_vip(address) && network.is_on_link(address) {
            return Vec::new();
        }

        let links = self
            .neighbors
            .iter()
            .flat_map(|neighbor| network.links_to(neighbor));
        // This host's containers may be on a bridge too.
        let uplinks = links.filter(|link| link.kind != LinkKind::Bridge);
        let indexes: BTreeSet<u32> = uplinks.map(|link| link.index).collect();
        indexes.into_iter().collect()
    }
}
