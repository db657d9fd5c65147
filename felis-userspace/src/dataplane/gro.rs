//! Keeps GRO off beneath a filter in generic mode.
//!
//! The kernel skips GRO only on the device that has the filter. The ports of a bond or a bridge,
//! and a VLAN's parent, would merge segments first. The filter would then count many as one, and
//! could not relay them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use nix::net::if_::if_indextoname;

use crate::host::ethtool;

const FEATURES: [&str; 2] = ["rx-gro-hw", "rx-gro"];

/// The features that felis has switched off, each with its interface's index. Dropping this
/// switches them on again.
#[derive(Default)]
pub(super) struct SuspendedGro(pub BTreeSet<(u32, String)>);

impl SuspendedGro {
    /// Has GRO off on these interfaces, and as it was on all others. Returns the first failure.
    pub fn limit_to(&mut self, interfaces: &BTreeSet<u32>) -> Result<()> {
        for (index, feature) in self
            .0
            .extract_if(.., |(index, _)| !interfaces.contains(index))
        {
            // The interface may be gone.
            set(index, &feature, true).ok();
        }

        let mut result = Ok(());
        for &index in interfaces {
            for feature in FEATURES {
                match set(index, feature, false) {
                    Ok(true) => drop(self.0.insert((index, feature.into()))),
                    other => result = result.and(other.map(drop)),
                }
            }
        }
        result
    }
}

impl Drop for SuspendedGro {
    fn drop(&mut self) {
        self.limit_to(&BTreeSet::new()).ok();
    }
}

fn set(index: u32, feature: &str, is_on: bool) -> Result<bool> {
    let name = if_indextoname(index)?.into_string()?;
    ethtool::set_feature(&name, feature, is_on)
        .with_context(|| format!("cannot switch {feature} off on {name}"))
}
