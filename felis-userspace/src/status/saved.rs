//! What the store knows of take-overs, and what it hands on in one.

use std::{collections::BTreeMap, sync::atomic::Ordering};

use serde::{Deserialize, Serialize};

use super::{store::StatusStore, view};
use crate::{clock::Moment, config::Name, sync::lock};

#[derive(Serialize, Deserialize)]
pub struct SavedStatus {
    take_overs: u64,
    reloads: [u64; 4],
    config: view::Config,
    events: Vec<view::Event>,
    #[serde(default)]
    unheld: BTreeMap<Name, Moment>,
}

impl SavedStatus {
    pub fn generation(&self) -> u64 {
        self.config.generation
    }
}

impl StatusStore {
    pub fn save(&self) -> SavedStatus {
        SavedStatus {
            take_overs: self.take_overs.load(Ordering::Relaxed),
            reloads: *lock(&self.reloads),
            config: lock(&self.config).clone(),
            events: self.events.after(0),
            unheld: lock(&self.unheld).since.clone(),
        }
    }

    pub fn inherit(&self, saved: SavedStatus) {
        self.take_overs
            .store(saved.take_overs.saturating_add(1), Ordering::Relaxed);
        *lock(&self.reloads) = saved.reloads;
        self.events.put_after(saved.events);
        lock(&self.unheld).since = saved.unheld;

        let mut config = lock(&self.config);
        config.generation = saved.config.generation;
        config.loaded_at = saved.config.loaded_at;
        // A file that was rejected is no longer the one on the disk.
        config.last_reload = saved
            .config
            .last_reload
            .filter(|reload| reload.outcome.is_success());
    }
}
