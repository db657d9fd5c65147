//! `--last-good`: falling back on the stored configuration, and keeping that current.

use anyhow::{Context, Result};

use super::{options::Options, shared::Daemon};
use crate::{
    config::{Config, InvalidConfig},
    lifecycle::Fault,
    probe::ProbeBuilder,
    reconcile::Reconciler,
    source::{FileSource, LastGood, Recording},
    status::view,
};

/// The stored configuration, in place of a file that is unusable.
pub struct LastGoodConfig {
    pub config: Config,
    pub recording: Recording,
    pub view: view::LastGood,
}

impl LastGoodConfig {
    /// Loads the stored copy, and has `builder` verify its checks. `None` if there is no copy.
    pub fn load(
        source: &FileSource,
        invalid: &InvalidConfig,
        builder: &mut ProbeBuilder,
    ) -> Result<Option<Self>> {
        for state_dir in source.possible_state_dirs() {
            let Some(LastGood {
                stored_at,
                recording,
                ..
            }) = LastGood::read(&state_dir, source.path())?
            else {
                continue;
            };
            let config = recording
                .replay(None)
                .map_err(|invalid| anyhow::anyhow!("{invalid}"))
                .context("the stored copy is unusable too")?;
            // A check that cannot be built fails, which must not keep the other VIPs from running.
            for check in config.vips.values().flat_map(|vip| &vip.checks) {
                builder.verify(check).ok();
            }
            let view = view::LastGood {
                stored_at,
                error: invalid.to_string(),
            };
            return Ok(Some(Self {
                config,
                recording,
                view,
            }));
        }
        Ok(None)
    }
}

/// Whether to store each configuration that runs. A copy that exists must not go stale.
pub fn is_kept(options: &Options, config: &Config) -> bool {
    options.last_good || LastGood::path_in(&config.paths.state_dir).exists()
}

/// Stores the configuration that runs. A failure is a `Fault` until the next reload.
pub fn store(daemon: &Daemon, reconciler: &Reconciler) {
    let store = || {
        let running = reconciler
            .history
            .0
            .last()
            .context("felis has not started")?;
        let recording = running
            .recording
            .as_ref()
            .context("there is no copy of the files")?;
        LastGood::store(recording.read()?, &running.file.paths.state_dir)
    };
    daemon
        .node
        .lifecycle
        .faults
        .note(&Fault::LastGoodFile, &store());
}
