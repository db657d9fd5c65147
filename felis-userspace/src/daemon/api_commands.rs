//! Passes each of the API's commands to whoever carries it out. None waits for another.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::shared::Daemon;
use crate::{api::ApiCommand, host::threads, reconcile::EngineRequest};

pub async fn dispatch(mut commands: mpsc::Receiver<ApiCommand>, daemon: Arc<Daemon>) {
    while let Some(command) = commands.recv().await {
        match command {
            ApiCommand::Reload { dry_run, reply } => daemon.reloads.request(dry_run, reply),
            ApiCommand::Drain {
                vip,
                drain,
                force,
                reply,
            } => {
                let node = daemon.node.clone();
                threads::blocking(move || {
                    let result = node.drains.set(vip, drain, force);
                    // With no reply, the client is told to try again.
                    if result.is_ok() || !node.lifecycle.is_replaced() {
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
