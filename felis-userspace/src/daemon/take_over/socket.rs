//! Where a daemon waits for a successor.

use std::{os::unix::fs::MetadataExt, path::Path};

use crate::{api::Listener, config::Config};

/// A socket named after a file that the daemon holds a lock on. It is thus found however the path
/// is spelled, and while either the state directory or the API's socket stays the same.
pub struct HandoverSocket {
    pub name: String,
    /// The user who owns that file.
    pub owner: u32,
}

impl HandoverSocket {
    pub fn all_of(config: &Config) -> Vec<Self> {
        let by_state = Self::of_file(&config.paths.state_dir);
        by_state
            .into_iter()
            .chain(Self::of_socket(&config.api.socket))
            .collect()
    }

    pub fn of_socket(socket: &Path) -> Option<Self> {
        Self::of_file(&Listener::lock_path(socket))
    }

    pub fn of_file(path: &Path) -> Option<Self> {
        let about = path.metadata().ok()?;
        Some(Self {
            name: format!("felis/{}/{}", about.dev(), about.ino()),
            owner: about.uid(),
        })
    }
}
