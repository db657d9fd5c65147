//! The pod's own folder, which its processes and its probes share.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use jiff::Timestamp;

use crate::host::StagedFile;

const FIRST_START: &str = "first-start";
/// The file that is locked for as long as this pod's daemon is the one that serves.
const SERVING: &str = "serving";
/// The file that says why the pod is not Ready. It is empty once it is.
const NOT_READY: &str = "not-ready";

pub struct Pod {
    folder: PathBuf,
    serving: File,
    /// When the pod first started. A restart of the container does not change it.
    pub first_start: Timestamp,
}

impl Pod {
    pub fn open(folder: &Path) -> Result<Self> {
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
            folder: folder.into(),
            serving,
            first_start,
        })
    }

    pub fn set_not_ready(&self, reasons: &str) -> Result<()> {
        let path = self.folder.join(NOT_READY);
        StagedFile::write(&path, reasons.as_bytes())
            .and_then(StagedFile::commit)
            .with_context(|| format!("--pod-dir: cannot write {}", path.display()))
    }

    pub fn set_ready(&self) -> Result<()> {
        self.set_not_ready("")
    }

    pub fn is_ready(&self) -> bool {
        Self::why_not_ready(&self.folder).is_none()
    }

    pub fn why_not_ready(folder: &Path) -> Option<String> {
        let path = folder.join(NOT_READY);
        let reasons = fs::read_to_string(&path)
            .unwrap_or_else(|error| format!("cannot read {}: {error}", path.display()));
        (!reasons.is_empty()).then_some(reasons)
    }

    /// Marks this pod's daemon as the one that serves, for as long as `self` lasts.
    pub fn mark_as_serving(&self) {
        if let Err(error) = self.serving.lock() {
            tracing::error!(%error, "--pod-dir: cannot lock a file, so the liveness probe will always pass");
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
