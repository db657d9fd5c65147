//! A daemon that has started, and how it stops: the routes go first, then the traffic, and only
//! then the rest.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{shared::Daemon, signals::Signals};
use crate::{
    engine::{Command, VipState},
    host::{systemd, threads::Worker},
    lifecycle::Phase,
    reconcile::EngineRequest,
    sync::lock,
};

pub struct RunningDaemon {
    pub daemon: Arc<Daemon>,
    pub api: Vec<JoinHandle<()>>,
    pub workers: Workers,
    pub shutdown_wait: Duration,
}

/// The threads that have something to finish.
pub struct Workers {
    pub paths: Option<Worker>,
    pub routing: Worker,
    pub probes: Worker,
}

impl RunningDaemon {
    /// Returns once the daemon has stopped or has been replaced.
    pub async fn serve(self, signals: &mut Signals) -> Result<()> {
        let daemon = &*self.daemon;
        let run_and_stop = async {
            signals.until_stop(|| daemon.reloads.signal()).await;
            tokio::select! {
                () = withdraw_everything(daemon) => {}
                () = sleep(self.shutdown_wait) => {}
                () = signals.until_stop(|| {}) => {}
            }
            timeout(Duration::from_secs(20), finish(daemon, self.workers))
                .await
                .context("stopping took too long")
        };
        let lifecycle = &daemon.node.lifecycle;
        let result = match lifecycle.unless_replaced(run_and_stop).await {
            Some(result) if !lifecycle.is_replaced() => result,
            _ => {
                // A successor has everything, so only the replies that have begun are left.
                lock(&daemon.resources).abandon();
                timeout(Duration::from_secs(5), join_all(self.api))
                    .await
                    .ok();
                tracing::info!("handed over to a successor");
                Ok(())
            }
        };
        #[cfg(feature = "otel")]
        daemon.exporter.finish().await;
        result
    }
}

/// Withdraws every route at once. The future then waits for the traffic and the hooks to end.
fn withdraw_everything(daemon: &Daemon) -> impl Future<Output = ()> {
    let node = &daemon.node;
    systemd::stopping();
    node.lifecycle.enter(Phase::Stopping);
    tracing::info!("stopping: withdrawing every route");
    let had_routes = node
        .engine
        .vips
        .read(|vips| vips.values().any(|vip| vip.state != VipState::Withdrawn));
    let stopped = node.engine.call(EngineRequest::Command(Command::Stop));
    async move {
        stopped.await.ok();
        while daemon
            .neighbors
            .all()
            .iter()
            .any(|feed| feed.bgp.borrow().routes > 0)
        {
            sleep(Duration::from_millis(10)).await;
        }
        if had_routes {
            until_traffic_has_left(daemon).await;
        }
        daemon.hooks.until_idle().await;
    }
}

/// Returns once no VIP's packet has passed for half a second, if that matters.
async fn until_traffic_has_left(daemon: &Daemon) {
    let counting_filter = || {
        daemon
            .filter
            .as_ref()
            .filter(|filter| filter.blind_spot().is_none())
    };
    // Without the filter, going takes nothing away from the traffic but the managed addresses.
    if counting_filter().is_none() && daemon.node.addresses.is_empty().await {
        return;
    }

    let passed = || Some(counting_filter()?.traffic()?.grand_total().passed_packets);
    let mut before = passed();
    loop {
        sleep(Duration::from_millis(500)).await;
        let after = passed();
        if after.is_some() && after == before {
            return;
        }
        before = after;
    }
}

async fn finish(daemon: &Daemon, workers: Workers) {
    // First, so that the default routes outlast the sessions.
    if let Some(paths) = workers.paths {
        paths.stop().await;
    }
    workers.routing.stop().await;
    for error in daemon.node.addresses.remove_all().await {
        tracing::error!("manage_address: {error}");
    }
    if let Err(error) = daemon.discard_routes.remove_all().await {
        tracing::error!("the discard routes stay: {error:#}");
    }
    workers.probes.stop().await;
    if let Some(filter) = &daemon.filter {
        filter.release().await;
    }
    lock(&daemon.resources).release();
    tracing::info!("stopped");
}
