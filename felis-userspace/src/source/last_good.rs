//! `--last-good`: the stored copy of the last configuration that ran.
//!
//! It has the files, which the daemon's user could read anyway. It lacks the variables' values, since
//! a secret in the environment must stay hidden from the commands that run as that user.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::recording::Recording;
use crate::host::{StagedFile, state_file};

const FILE_NAME: &str = "last-good.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct LastGood {
    version: u32,
    pub stored_at: Timestamp,
    /// The names of the variables that the files use.
    variables: Vec<String>,
    pub recording: Recording,
}

impl LastGood {
    pub fn path_in(state_dir: &Path) -> PathBuf {
        state_dir.join(FILE_NAME)
    }

    pub fn store(mut recording: Recording, state_dir: &Path) -> Result<()> {
        let path = Self::path_in(state_dir);
        let content = serde_json::to_vec(&Self {
            version: VERSION,
            stored_at: Timestamp::now(),
            variables: std::mem::take(&mut recording.variables)
                .into_keys()
                .collect(),
            recording,
        })?;
        StagedFile::write_private(&path, &content)
            .and_then(StagedFile::commit)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Reads the copy of the main file at `of`, with the variables as they are now. `None` if the
    /// directory has no such copy.
    pub fn read(state_dir: &Path, of: &Path) -> Result<Option<Self>> {
        let path = Self::path_in(state_dir);
        let stored = state_file::read::<Self>(&path, VERSION)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let Some(mut stored) = stored else {
            return Ok(None);
        };
        let values = stored
            .variables
            .iter()
            .filter_map(|name| Some((name.clone(), std::env::var(name).ok()?)));
        stored.recording.variables = values.collect();
        Ok((stored.recording.path == of).then_some(stored))
    }
}

#[test]
fn version_1_is_read() {
    let stored = br#"{"version": 1, "stored_at": "2026-01-02T03:04:05Z", "variables": ["NODE"],
        "recording": {"path": "/etc/felis/felis.toml", "format": null, "variables": {},
        "files": {"/etc/felis/felis.toml": "c2NoZW1hID0gMQ=="}, "matches": {}, "same_files": []}}"#;
    let error = state_file::decode::<LastGood>(stored, VERSION)
        .unwrap()
        .recording
        .replay(None)
        .unwrap_err();
    assert!(error.to_string().contains("at `schema = 1`"), "{error}");
}
