//! The tasks that try again what the kernel or the disk has refused.

use std::sync::Arc;

use tokio::sync::watch;

use super::shared::Daemon;
use crate::{
    dataplane::xdp::HostAddresses,
    host::threads,
    lifecycle::{Fault, Faults},
    sync::lock,
};

/// Gives the filter's table the host's addresses as they change, and again after a failure.
pub async fn follow_host_addresses(
    daemon: Arc<Daemon>,
    mut addresses: watch::Receiver<HostAddresses>,
) {
    let lifecycle = &daemon.node.lifecycle;
    loop {
        lifecycle.heartbeats.table.beat();
        let has_changed =
            match tokio::time::timeout(Faults::RETRY_INTERVAL, addresses.changed()).await {
                Ok(Ok(())) => true,
                Ok(Err(_)) => return,
                Err(_) => false,
            };
        if has_changed || lifecycle.faults.has(&Fault::FilterTable) {
            let host = addresses.borrow_and_update().clone();
            let node = daemon.node.clone();
            threads::blocking(move || node.table.as_ref().map(|table| table.catch_up(host)))
                .await
                .ok();
        }
    }
}

/// Ends each block on time. Without blocks, it sleeps.
pub async fn maintain_blocks(daemon: Arc<Daemon>) {
    let mut blocks = daemon.node.blocks.subscribe();
    loop {
        let node = daemon.node.clone();
        let pause = threads::blocking(move || node.blocks.maintain()).await;
        match pause.unwrap_or(Some(Faults::RETRY_INTERVAL)) {
            Some(pause) => drop(tokio::time::timeout(pause, blocks.changed()).await),
            None => drop(blocks.changed().await),
        }
    }
}

/// Returns once the files that a take-over could not write are written.
pub async fn retry_take_over_faults(daemon: Arc<Daemon>) {
    let faults = &daemon.node.lifecycle.faults;
    while faults.has(&Fault::DrainFile) || faults.has(&Fault::PinnedMaps) {
        tokio::time::sleep(Faults::RETRY_INTERVAL).await;
        let daemon = daemon.clone();
        let attempt = move || {
            daemon.node.drains.retry();
            pin_maps(&daemon);
        };
        threads::blocking(attempt).await.ok();
    }
}

pub fn pin_maps(daemon: &Daemon) {
    let result = lock(&daemon.resources).pin_maps();
    daemon
        .node
        .lifecycle
        .faults
        .note(&Fault::PinnedMaps, &result);
}
