//! Whether a take-over can give an interface another XDP mode.
//!
//! The kernel allows one attachment at a time, so the new mode cannot be tried while the old daemon
//! runs. The take-over is refused unless the kernel says that the driver has it.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::{config::XdpMode, host::netdev};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SavedAttachment {
    pub is_native: bool,
    /// Why the driver refused native mode.
    pub fallback: Option<String>,
}

impl SavedAttachment {
    pub fn mode(&self) -> XdpMode {
        if self.is_native {
            XdpMode::Native
        } else {
            XdpMode::Generic
        }
    }

    /// Whether the link can be kept under `wanted`. A link cannot change its mode.
    pub fn satisfies(&self, wanted: XdpMode) -> bool {
        let was_best = self.is_native || self.fallback.is_some();
        wanted == self.mode() || wanted == XdpMode::Auto && was_best
    }
}

/// Fails unless the interface can have the mode. `present` is the predecessor's attachment to it,
/// if any.
pub(super) fn ensure_mode_is_possible(
    wanted: XdpMode,
    name: &str,
    index: u32,
    present: Option<&SavedAttachment>,
) -> Result<()> {
    if wanted != XdpMode::Native || present.is_some_and(|present| present.is_native) {
        return Ok(());
    }
    let reason = match present.and_then(|present| present.fallback.as_deref()) {
        Some(refusal) => refusal,
        None => match netdev::has_native_xdp(index) {
            Ok(true) => return Ok(()),
            Ok(false) => "the driver has no native XDP, or none with its present settings",
            Err(_) => "this kernel does not say whether the driver has it",
        },
    };
    bail!("cannot attach to {name} in native mode: {reason}; xdp.mode = \"auto\" falls back")
}
