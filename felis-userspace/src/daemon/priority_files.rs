//! Tells the engine when a lower-priority file comes or goes.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use crate::{
    clock::Heartbeat,
    engine::Command,
    host::threads,
    reconcile::{EngineHandle, EngineRequest},
    sync::Mailbox,
};

#[derive(Default)]
pub struct PriorityFiles {
    /// Whether each file is still claimed.
    claims: Mailbox<PathBuf, bool>,
}

impl PriorityFiles {
    pub fn set_claim(&self, path: PathBuf, is_held: bool) {
        self.claims.post_one(path, is_held);
    }

    pub async fn watch(&self, engine: &EngineHandle, heartbeat: &Heartbeat) {
        // What the engine was last told of each. It is always told of a file that it has just
        // claimed.
        let mut told: BTreeMap<PathBuf, Option<bool>> = BTreeMap::new();
        loop {
            if told.is_empty() {
                heartbeat.rest();
                self.claims.posted().await;
            }
            heartbeat.beat();
            for (path, is_held) in self.claims.take() {
                if is_held {
                    told.insert(path, None);
                } else {
                    told.remove(&path);
                }
            }

            let paths: Vec<_> = told.keys().cloned().collect();
            let look = move || paths.iter().map(|path| path.exists()).collect::<Vec<_>>();
            let Ok(found) = threads::blocking(look).await else {
                return;
            };
            for ((path, before), exists) in told.iter_mut().zip(found) {
                if before.replace(exists) != Some(exists) {
                    engine.send(EngineRequest::Command(Command::PriorityFile {
                        path: path.clone(),
                        exists,
                    }));
                }
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}
