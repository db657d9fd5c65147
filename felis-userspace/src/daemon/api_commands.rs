//! Passes each of the API's commands to whoever carries it out. None waits for another.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};

use super::shared::Daemon;
use crate::{
    api::ApiCommand,
    config::Name,
    engine::{Drain, Health},
    host::threads,
    reconcile::{DrainLock, EngineRequest, Node},
};

/// How long an undrain waits for its probes.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn dispatch(mut commands: mpsc::Receiver<ApiCommand>, daemon: Arc<Daemon>) {
    while let Some(command) = commands.recv().await {
        match command {
            ApiCommand::Reload { mode, reply } => daemon.reloads.request(mode, reply),
            ApiCommand::Drain {
                vip,
                drain,
                force,
                reply,
            } => {
                tokio::spawn(set_drain(daemon.node.clone(), vip, drain, force, reply));
            }
            ApiCommand::Weight {
                vip,
                percent,
                reply,
            } => {
                change_drains(daemon.node.clone(), reply, move |drains| {
                    drains.set_weight(vip, percent)
                });
            }
            ApiCommand::Blocks { change, by, reply } => {
                let daemon = daemon.clone();
                threads::blocking(move || {
                    if let Some(result) = daemon.change_blocks(&change, by.as_deref()) {
                        reply.send(result).ok();
                    }
                });
            }
            ApiCommand::Probe { check, reply } => {
                daemon.node.engine.send(EngineRequest::ProbeNow {
                    check,
                    asker: reply,
                });
            }
        }
    }
}

async fn set_drain(
    node: Arc<Node>,
    vip: Option<Name>,
    drain: Option<Drain>,
    force: bool,
    reply: oneshot::Sender<Result<()>>,
) {
    if drain.is_none() {
        tokio::time::timeout(PROBE_TIMEOUT, probe_drained(&node, vip.as_ref()))
            .await
            .ok();
        // Whoever gave up may have drained again since.
        if reply.is_closed() {
            return;
        }
    }
    change_drains(node, reply, move |drains| drains.set(vip, drain, force));
}

fn change_drains(
    node: Arc<Node>,
    reply: oneshot::Sender<Result<()>>,
    change: impl FnOnce(&DrainLock) -> Result<()> + Send + 'static,
) {
    threads::blocking(move || {
        let result = change(&node.drains);
        // With no reply, the client is told to try again.
        if result.is_ok() || !node.lifecycle.is_replaced() {
            reply.send(result).ok();
        }
    });
}

/// Probes a drained VIP or, without one, all of them. A service may have been stopped since its last
/// probe, and the engine must know that before it brings the route back.
async fn probe_drained(node: &Node, name: Option<&Name>) {
    let mut vips = node.engine.vips.all();
    vips.retain(|vip| {
        vip.drain.is_some()
            && vip.health == Health::Healthy
            && name.is_none_or(|name| *name == vip.name)
    });
    let checks: BTreeSet<_> = vips
        .iter()
        .flat_map(|vip| &vip.runs)
        .map(|run| run.id)
        .collect();
    let answers = checks.into_iter().map(|check| {
        let (asker, answer) = oneshot::channel();
        node.engine.send(EngineRequest::ProbeNow { check, asker });
        answer
    });
    join_all(answers).await;
}
