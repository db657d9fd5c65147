//! `--pod-dir`: during a rolling update two pods share the node, its ports and its paths. A folder
//! of each pod's own tells them apart.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::fd::AsFd,
    path::Path,
    time::Instant,
};

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::take_over::{HandoverSocket, Predecessor};
use crate::{clock::Heartbeat, config::Config, host::descriptors};

const FIRST_START: &str = "first-start";
/// The file that is locked for as long as this pod's daemon is the one that serves.
const SERVING: &str = "serving";

pub struct Pod {
    serving: File,
    /// When the pod first started. A restart of the container does not change it.
    pub first_start: Timestamp,
}

impl Pod {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(FIRST_START);
        let known = fs::read_to_string(&path)
            .ok()
            .and_then(|text| text.parse().ok());
        let first_start = known.unwrap_or_else(Timestamp::now);
        if known.is_none() {
            fs::write(&path, first_start.to_string())
                .with_context(|| format!("--pod-dir: cannot write {}", path.display()))?;
        }
        let serving = File::create(folder.join(SERVING))
            .with_context(|| format!("--pod-dir: cannot write in {}", folder.display()))?;
        Ok(Self {
            serving,
            first_start,
        })
    }

    /// Waits for as long as a newer pod serves. The kubelet starts a container again when it has
    /// handed over, and it must not take the node back.
    pub(super) async fn stand_by(&self, config: &Config) -> Result<()> {
        while let Some(serving) = Predecessor::find(&HandoverSocket::all_of(config))? {
            if serving.offer.pod_start <= Some(self.first_start) {
                break;
            }
            // The log's thread may not start before the user has changed.
            println!("a newer pod serves this node; standing by for as long as it does");
            let process = serving.into_process();
            while !descriptors::wait_until_readable(process.as_fd(), Instant::now()) {
                tokio::time::sleep(Heartbeat::INTERVAL).await;
            }
        }
        Ok(())
    }

    /// Marks this pod's daemon as the one that serves, for as long as `self` lasts.
    pub(super) fn mark_as_serving(&self) {
        if let Err(error) = self.serving.lock() {
            tracing::error!(%error, "--pod-dir: cannot lock a file, so this pod will not be ready");
        }
    }

    /// Whether an answer on the shared socket would come from this pod's daemon.
    pub fn is_serving(folder: &Path) -> io::Result<bool> {
        let file = match File::open(folder.join(SERVING)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            file => file?,
        };
        match file.try_lock_shared() {
            Ok(()) => Ok(false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}
