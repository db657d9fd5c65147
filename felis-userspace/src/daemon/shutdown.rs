//! Stopping: the routes go first, then the traffic, and only then the rest.

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::{
    Daemon,
    signals::{Request, Signals},
};
use crate::{engine::VipState, host::systemd, status::StatusStore};

impl Daemon {
    /// Withdraws everything, and keeps passing traffic until the routers have moved it.
    pub(super) async fn shut_down(mut self, signals: &mut Signals) -> Result<()> {
        let store = self.core.store.clone();
        systemd::stopping();
        store.stopping.store(true, Ordering::Relaxed);
        tracing::info!("stopping: withdrawing every route");
        let had_routes = store
            .vips()
            .iter()
            .any(|vip| vip.state != VipState::Withdrawn);
        self.core.engine.handle_stop(Instant::now());
        self.core.carry_out();

        // Without the filter, going takes nothing away from the traffic but the managed addresses.
        let is_in_the_way = had_routes && (store.is_counting() || self.addresses.any().await);
        let quiet = tokio::time::timeout(self.shutdown_wait, until_quiet(&store, is_in_the_way));
        let waited = async {
            tokio::select! {
                _ = quiet => {}
                () = async { while signals.next().await == Request::Reload {} } => {}
            }
        };
        self.core.run_until(&mut self.inputs, waited).await;

        self.stop_routing.send(()).ok();
        let last_steps = async {
            self.routing_done.await.ok();
            for error in self.addresses.clear().await.iter() {
                tracing::error!("manage_address: {error}");
            }
        };
        tokio::time::timeout(Duration::from_secs(20), last_steps)
            .await
            .context("stopping took too long")?;
        tracing::info!("stopped");
        Ok(())
    }
}

/// Returns once the withdrawals are out and, if that matters, no VIP's packet has passed for half a second.
async fn until_quiet(store: &StatusStore, watch_traffic: bool) {
    while store
        .neighbors
        .iter()
        .any(|feed| feed.bgp.borrow().routes > 0)
    {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let passed = || {
        store
            .traffic()
            .filter(|_| store.is_counting())
            .map(|reading| reading.grand_total().passed_packets)
    };
    let mut before = passed();
    if !watch_traffic {
        return;
    }
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        if std::mem::replace(&mut before, passed()).is_some_and(|earlier| Some(earlier) == before) {
            return;
        }
    }
}
