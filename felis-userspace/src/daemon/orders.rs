//! Passes each of the API's orders to whoever carries it out. None waits for another.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::reload_thread::Reloads;
use crate::{
    api::Order,
    reconcile::{DrainLock, EngineHandle, EngineRequest},
};

pub async fn dispatch(
    mut orders: mpsc::Receiver<Order>,
    reloads: Reloads,
    drain_lock: Arc<DrainLock>,
    engine: EngineHandle,
) {
    while let Some(order) = orders.recv().await {
        match order {
            Order::Reload { dry_run, reply } => reloads.request(dry_run, reply),
            Order::Drain { vip, drain, reply } => {
                let drain_lock = drain_lock.clone();
                tokio::task::spawn_blocking(move || reply.send(drain_lock.set(vip, drain)));
            }
            Order::Probe { check, reply } => engine.send(EngineRequest::ProbeNow {
                check,
                asker: reply,
            }),
        }
    }
}
