//! Waiting for the packets that are in the program to leave it.

use anyhow::{Context, Result};
use aya::maps::{Array, ArrayOfMaps, MapData};

/// A write to a map of maps returns only when every running program has finished.
pub(super) struct RcuBarrier {
    pub directory: ArrayOfMaps<MapData, Array<MapData, u32>>,
    pub token: Array<MapData, u32>,
}

impl RcuBarrier {
    pub fn wait(&mut self) -> Result<()> {
        self.directory
            .set(0, &self.token, 0)
            .context("cannot wait for packets to leave the old table")
    }
}
