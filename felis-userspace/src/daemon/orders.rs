//! Carries out the API's orders.

use std::sync::{Arc, mpsc};

use super::{core::Handle, drain_lock::DrainLock, reload::Message};
use crate::{
    api::Order,
    status::{StatusStore, view},
};

/// Each goes to a task of its own, so that none waits for another kind.
pub async fn take(
    mut orders: tokio::sync::mpsc::Receiver<Order>,
    drain_lock: DrainLock,
    reloader: mpsc::Sender<Message>,
    core: Handle,
    store: Arc<StatusStore>,
) {
    let drain_lock = Arc::new(drain_lock);
    while let Some(order) = orders.recv().await {
        let drain_lock = drain_lock.clone();
        let core = core.clone();
        let store = store.clone();
        match order {
            Order::Reload { dry_run, reply } => {
                reloader
                    .send(Message::Reload {
                        dry_run,
                        reply: Some(reply),
                    })
                    .ok();
            }
            Order::Drain { vip, drain, reply } => {
                tokio::spawn(
                    async move { reply.send(drain_lock.set(vip, drain, &store, &core).await) },
                );
            }
            Order::Check { vip, check, reply } => {
                let asked = core.call(move |core| {
                    let runs = core
                        .engine
                        .vip(&vip)
                        .into_iter()
                        .flat_map(|vip| vip.runs.iter().chain(vip.shadow_runs()));
                    let runs = runs
                        .filter(|run| check.as_ref().is_none_or(|name| **name == *run.check.name));
                    runs.map(|run| (run.check.name.clone(), core.scheduler.ask(run.id)))
                        .collect::<Vec<_>>()
                });
                tokio::spawn(async move {
                    let mut probes = Vec::new();
                    for (name, answer) in asked.await.unwrap_or_default() {
                        probes.extend(
                            answer
                                .await
                                .map(|report| view::CheckResult::new(name, &report)),
                        );
                    }
                    reply.send(probes)
                });
            }
        }
    }
}
