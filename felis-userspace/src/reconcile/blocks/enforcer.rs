//! Gives the filter the blocks, with the VIPs and the routers as they are now.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use anyhow::Result;

use super::guard;
use crate::{
    config::{Config, Name},
    dataplane::{
        Blocks,
        xdp::{BlockScope, BlockTableWriter},
    },
    host::SharedNetwork,
    sync::lock,
};

pub(super) struct BlockEnforcer {
    /// `None` without the filter.
    pub block_writer: Option<BlockTableWriter>,
    /// The configuration whose VIPs the blocks name. `None` until the first is applied.
    pub config: Option<Arc<Config>>,
    network: SharedNetwork,
    /// The sources that the filter has been told to spare.
    pub spared: BTreeMap<IpAddr, String>,
}

impl BlockEnforcer {
    pub fn new(block_writer: Option<BlockTableWriter>, network: SharedNetwork) -> Self {
        Self {
            block_writer,
            config: None,
            network,
            spared: BTreeMap::new(),
        }
    }

    fn sources_to_spare(&self) -> BTreeMap<IpAddr, String> {
        let config = self.config.as_ref();
        config
            .map(|config| guard::spared_sources(config, &self.network))
            .unwrap_or_default()
    }

    /// Whether the VIPs or the routers have changed since the filter was given the blocks.
    pub fn is_outdated(&self) -> bool {
        self.block_writer
            .as_ref()
            .is_some_and(BlockTableWriter::is_outdated)
            || self.spared != self.sources_to_spare()
    }

    pub fn enforce(&mut self, blocks: &Blocks) -> Result<()> {
        let spared = self.sources_to_spare();
        let prefixes_of = |name: &Name| {
            let vip = self
                .config
                .as_ref()
                .and_then(|config| config.vips.get(name));
            vip.map_or(&[][..], |vip| &vip.prefixes)
        };
        let scopes = blocks.by_vip().map(|(vip, blocks)| BlockScope {
            destinations: vip.map(prefixes_of),
            sources: blocks
                .iter()
                .map(|(prefix, block)| (*prefix, block.number))
                .collect(),
        });
        if let Some(block_writer) = &mut self.block_writer {
            block_writer.apply(scopes.collect(), &spared.keys().copied().collect())?;
        }
        self.spared = spared;
        Ok(())
    }

    /// Frees the counters of blocks that have ended, and returns how many packets they dropped.
    pub fn release(&self, ended: &Blocks) -> Option<u64> {
        let numbers = ended.iter().map(|(.., block)| block.number).collect();
        let cleared = lock(&self.block_writer.as_ref()?.meter().blocked).clear(&numbers);
        cleared
            .inspect_err(|error| tracing::warn!("cannot clear a block's counter: {error:#}"))
            .ok()
    }
}
