//! What the daemon's threads share.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, RwLock},
};

use jiff::Timestamp;

use super::{
    fd_name::FdName, hooks::Hooks, priority_files::PriorityFiles, reloads::Reloads,
    resources::Resources,
};
use crate::{
    dataplane::{AttachedFilter, DiscardRoutes},
    lifecycle::Fault,
    probe::Pace,
    reconcile::{Node, Reconciler},
    routing::{Neighbors, bgp::Routes},
    status::{
        StatusStore,
        blocks::{BlockChange, BlockOutcome},
    },
    sync::lock,
};

/// The running daemon. There is one, and every thread and task is given it.
pub struct Daemon {
    pub node: Arc<Node>,
    /// The reconciler. A hand-over locks it too, and so never meets half a reload.
    pub reconciler: Mutex<Reconciler>,
    pub reloads: Reloads,
    /// Read-locked while a successor prepares. Changed Services wait for that, since a change of
    /// VIPs fails the take-over.
    pub services_gate: RwLock<()>,
    pub resources: Mutex<Resources>,
    pub neighbors: Neighbors,
    pub routes: Arc<Routes>,
    pub filter: Option<Arc<AttachedFilter>>,
    pub discard_routes: DiscardRoutes,
    pub hooks: Arc<Hooks>,
    pub priority_files: PriorityFiles,
    pub pace: Arc<Pace>,
    pub status: Arc<StatusStore>,
    #[cfg(feature = "otel")]
    pub exporter: Arc<crate::otel::Exporter>,
    /// With `--pod-dir`: when this pod first started.
    pub pod_start: Option<Timestamp>,
}

impl Daemon {
    /// Runs a task on the current runtime, until it ends or a successor takes over.
    pub fn spawn<F>(self: &Arc<Self>, task: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let lifecycle = self.node.lifecycle.clone();
        let task = task(self.clone());
        tokio::spawn(async move { drop(lifecycle.unless_replaced(task).await) });
    }

    /// Carries out a change of blocks. `None` if it is for a successor to do.
    pub fn change_blocks(
        &self,
        change: &BlockChange,
        by: Option<&str>,
    ) -> Option<anyhow::Result<BlockOutcome>> {
        match self.node.blocks.change(change, by) {
            Ok(mut outcome) => {
                if let BlockChange::Block(_) = change {
                    outcome.problems.extend(self.status.blind_spot());
                }
                Some(Ok(outcome))
            }
            Err(_) if self.node.lifecycle.is_replaced() => None,
            refused => Some(refused),
        }
    }

    /// The names of the descriptors that `is_wanted` picks.
    pub fn fd_names(&self, is_wanted: impl FnMut(&FdName) -> bool) -> Vec<FdName> {
        lock(&self.resources)
            .names()
            .into_iter()
            .filter(is_wanted)
            .collect()
    }

    /// Gives `register` a handle on a listening socket. A failure is a `Fault`, and is retried.
    pub async fn listener<T>(
        &self,
        name: &FdName,
        register: impl Fn(OwnedFd) -> io::Result<T>,
    ) -> T {
        let attempt = || async { Ok(register(lock(&self.resources).listener(name)?)?) };
        self.node
            .lifecycle
            .faults
            .retry(Fault::Listener(name.to_string()), attempt)
            .await
    }
}
