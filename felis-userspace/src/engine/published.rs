//! The VIPs' statuses as the engine has last published them, for other threads to read.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::{
    health::{CheckId, CheckRun},
    vip::VipStatus,
};
use crate::{
    config::Name,
    sync::{Mailbox, lock},
};

/// The VIPs' latest statuses. The engine only posts its changes, and so never waits. Readers fold
/// them in.
#[derive(Default)]
pub struct PublishedVips {
    /// The statuses that have changed. `None` is a VIP that is gone.
    changed: Mailbox<Name, Option<Arc<VipStatus>>>,
    /// The top-level checks that have a new result.
    shared_runs: Mailbox<CheckId, CheckRun>,
    vips: Mutex<BTreeMap<Name, Arc<VipStatus>>>,
}

impl PublishedVips {
    pub fn post(&self, vips: Vec<(Name, Option<Arc<VipStatus>>)>) {
        self.changed.post(vips);
    }

    pub fn post_shared(&self, run: &CheckRun) {
        self.shared_runs.post_one(run.id, run.clone());
    }

    /// Looks at the VIPs as they are now. Other readers wait meanwhile; the engine does not.
    pub fn read<T>(&self, read: impl FnOnce(&BTreeMap<Name, Arc<VipStatus>>) -> T) -> T {
        let mut vips = lock(&self.vips);
        // First, so that no older copy can come after them.
        let shared_runs = self.shared_runs.take();
        for (name, status) in self.changed.take() {
            match status {
                Some(status) => vips.insert(name, status),
                None => vips.remove(&name),
            };
        }
        if !shared_runs.is_empty() {
            let has_news = |vip: &&mut Arc<VipStatus>| {
                vip.all_runs().any(|run| shared_runs.contains_key(&run.id))
            };
            for vip in vips.values_mut().filter(has_news) {
                for run in Arc::make_mut(vip).all_runs_mut() {
                    if let Some(original) = shared_runs.get(&run.id) {
                        run.catch_up_with(original);
                    }
                }
            }
        }
        read(&vips)
    }

    /// A snapshot, in order of name.
    pub fn all(&self) -> Vec<Arc<VipStatus>> {
        self.read(|vips| vips.values().cloned().collect())
    }

    pub fn get(&self, name: &str) -> Option<Arc<VipStatus>> {
        self.read(|vips| vips.get(name).cloned())
    }

    /// The VIPs whose new checks still run in shadow.
    pub fn pending(&self) -> Vec<Name> {
        self.read(|vips| {
            vips.values()
                .filter(|vip| vip.shadow.is_some())
                .map(|vip| vip.name.clone())
                .collect()
        })
    }
}
