//! The configurations that still matter: the one that runs, and any earlier one with a definition
//! that governs a VIP whose new checks are in shadow.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    config::{Config, Name, ServiceSpec},
    engine::PublishedVips,
    host::MemoryFile,
    source::Recording,
};

#[derive(Clone)]
pub struct Generation {
    /// What the files say.
    pub file: Arc<Config>,
    /// `file`, with the VIPs of `services` added.
    pub config: Arc<Config>,
    pub services: Arc<BTreeMap<Name, Arc<ServiceSpec>>>,
    /// The `Recording` that the file was read from, unless that could not be kept.
    pub recording: Option<Arc<MemoryFile>>,
}

impl Generation {
    pub fn new(config: Config, recording: &Recording) -> Self {
        let recording = MemoryFile::of(recording).inspect_err(|error| {
            tracing::warn!(%error, "cannot keep a copy of the files, which a take-over needs");
        });
        Self::of_file(Arc::new(config), recording.ok().map(Arc::new))
    }

    pub fn of_file(file: Arc<Config>, recording: Option<Arc<MemoryFile>>) -> Self {
        Self {
            config: file.clone(),
            file,
            services: Arc::default(),
            recording,
        }
    }

    pub fn without_services(&self) -> Self {
        Self::of_file(self.file.clone(), self.recording.clone())
    }

    pub fn specs(&self) -> Vec<Arc<ServiceSpec>> {
        self.services.values().cloned().collect()
    }
}

/// Where a definition is to be found.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    /// A position in the history.
    pub generation: usize,
    pub name: Name,
}

/// The generations, oldest first.
#[derive(Clone, Default)]
pub struct History(pub Vec<Generation>);

impl History {
    pub fn running(&self) -> Option<&Arc<Config>> {
        self.0.last().map(|generation| &generation.config)
    }

    /// The origin of the definition that governs each pending VIP.
    pub fn origins(&self, published: &PublishedVips) -> BTreeMap<Name, Origin> {
        let mut origins = BTreeMap::new();
        published.read(|vips| {
            for vip in vips.values().filter(|vip| vip.shadow.is_some()) {
                let name = vip.definition.name.clone();
                let has_it =
                    |past: &Generation| past.config.vips.get(&name) == Some(&vip.definition);
                if let Some(generation) = self.0.iter().rposition(has_it) {
                    origins.insert(vip.name.clone(), Origin { generation, name });
                }
            }
        });
        origins
    }

    /// Drops the generations that govern nothing any more. Returns whether there were any.
    pub fn forget_unused(&mut self, published: &PublishedVips) -> bool {
        let count = self.0.len();
        if count > 1 {
            let mut is_used = vec![false; count];
            is_used[count - 1] = true;
            for origin in self.origins(published).values() {
                is_used[origin.generation] = true;
            }
            let mut is_used = is_used.into_iter();
            self.0.retain(|_| is_used.next() == Some(true));
        }
        self.0.len() < count
    }
}
