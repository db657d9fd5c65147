//! The maintenance lock on disk.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::core::Handle;
use crate::{
    config::Name,
    engine::{Drain, Drains},
    host,
    status::StatusStore,
    sync::lock,
};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    #[serde(flatten)]
    drains: T,
}

pub struct DrainLock {
    path: PathBuf,
    /// One change at a time, so that the file and the engine agree.
    turn: tokio::sync::Mutex<()>,
}

impl DrainLock {
    /// A file that cannot be read may hide a drain, so that is an error rather than no drain.
    pub fn open(state_dir: &Path) -> Result<(Self, Drains)> {
        let path = state_dir.join("drain.json");
        let drains = match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Drains::default()),
            content => content
                .map_err(Into::into)
                .and_then(|content| decode(&content)),
        };
        let advice = || {
            format!(
                "cannot read the drain lock {}; repair it, or remove it to start undrained",
                path.display()
            )
        };
        Ok((
            Self {
                path: path.clone(),
                turn: ().into(),
            },
            drains.with_context(advice)?,
        ))
    }

    /// The disk first: a drain that a crash could undo is not one to reboot on.
    pub async fn set(
        &self,
        vip: Option<Name>,
        drain: Option<Drain>,
        store: &StatusStore,
        core: &Handle,
    ) -> Result<(), String> {
        let _turn = self.turn.lock().await;
        let before = lock(&store.drains).clone();
        let drain = drain.map(Arc::new);
        let mut drains = before.clone();
        drains.set(vip.as_ref(), drain.clone());
        if drains == before {
            return Ok(());
        }
        let path = self.path.clone();
        let stored = Stored {
            version: VERSION,
            drains: drains.clone(),
        };
        let write = move || {
            host::write_atomically(
                &path,
                &[serde_json::to_vec_pretty(&stored)?, vec![b'\n']].concat(),
            )
        };
        let written = tokio::task::spawn_blocking(write)
            .await
            .map_err(io::Error::other)
            .flatten();
        written.map_err(|error| {
            format!(
                "cannot write {}: {error}; nothing has changed",
                self.path.display()
            )
        })?;

        let what = drain
            .as_ref()
            .map_or_else(|| "undrained".into(), ToString::to_string);
        let message = if vip.is_some() {
            what
        } else {
            format!("node {what}")
        };
        tracing::info!(vip = vip.as_deref(), "{message}");
        store.events.record("drain", vip.clone(), message);
        *lock(&store.drains) = drains;
        let applied = core.call(move |core| {
            core.engine
                .handle_drain(vip.as_ref(), drain, Instant::now())
        });
        applied
            .await
            .map_err(|_| "the lock is written, and felis is stopping".into())
    }
}

fn decode(content: &[u8]) -> Result<Drains> {
    #[derive(Deserialize)]
    struct Anything {}
    match serde_json::from_slice::<Stored<Anything>>(content)?.version {
        VERSION => Ok(serde_json::from_slice::<Stored<Drains>>(content)?.drains),
        other => bail!("it has format version {other}, and this felis reads version {VERSION}"),
    }
}

#[test]
fn format_version_1_opens_whole() {
    let stored = br#"{"version": 1, "node": {"withdraw": false, "reason": "kernel", "since": "2026-01-02T03:04:05Z"},
        "vips": {"web": {"withdraw": true, "reason": null, "since": "2026-01-02T03:04:06.5Z"}}}"#;
    let drains = decode(stored).unwrap();
    assert_eq!(drains.on("dns").unwrap().to_string(), "drained: kernel");
    assert_eq!(
        drains.on("web").unwrap().to_string(),
        "drained with --withdraw"
    );
    assert!(
        decode(br#"{"version": 2}"#)
            .unwrap_err()
            .to_string()
            .contains("format version 2")
    );
}
