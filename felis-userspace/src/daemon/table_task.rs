//! Gives the filter's table the host's addresses as they change, and tries again after a failure.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use crate::{dataplane::xdp::HostAddresses, reconcile::TableKeeper, status::StatusStore};

pub async fn run(
    table: Arc<TableKeeper>,
    mut addresses: watch::Receiver<HostAddresses>,
    store: Arc<StatusStore>,
) {
    const RETRY_INTERVAL: Duration = Duration::from_secs(1);
    loop {
        store.heartbeats.table.beat();
        let has_changed = match tokio::time::timeout(RETRY_INTERVAL, addresses.changed()).await {
            Ok(Ok(())) => true,
            Ok(Err(_)) => return,
            Err(_) => false,
        };
        if has_changed || table.is_behind() {
            let host = addresses.borrow_and_update().clone();
            let table = table.clone();
            tokio::task::spawn_blocking(move || table.catch_up(host))
                .await
                .ok();
        }
    }
}
