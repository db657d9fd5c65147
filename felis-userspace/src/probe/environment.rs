//! What all running probes share.

use std::{path::PathBuf, sync::Arc};

use tokio::sync::Semaphore;

use super::jq;
use crate::{
    config::{self, AddressGuard},
    host,
};

pub struct Environment {
    pub(super) network: host::SharedNetwork,
    pub(super) procfs: PathBuf,
    /// The descriptors that probes may have open.
    pub(super) budget: Arc<Semaphore>,
    pub(super) jq: jq::Workers,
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
}
