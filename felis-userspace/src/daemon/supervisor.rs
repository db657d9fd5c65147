//! What systemd hears from a running daemon.

use std::sync::Arc;

use crate::{
    clock::Heartbeat, engine::VipState, host::systemd, routing::bgp::SessionState,
    status::StatusStore, sync::lock, text,
};

/// Keeps the status line current, and feeds the watchdog for as long as `/healthz` would pass.
pub async fn report(store: Arc<StatusStore>) {
    let mut ticker = Heartbeat::ticker();
    let mut last = String::new();
    loop {
        ticker.tick().await;
        if store.not_alive().is_empty() {
            systemd::feed_watchdog();
        }
        // This also folds the engine's news into the board when nobody else reads it.
        let line = status_line(&store);
        if line != last {
            systemd::status(&line);
            last = line;
        }
    }
}

fn status_line(store: &StatusStore) -> String {
    let mut states = [0; 3];
    let mut pending = 0;
    store.with_vips(|vips| {
        for vip in vips.values() {
            states[vip.state as usize] += 1;
            pending += usize::from(vip.shadow.is_some());
        }
    });
    let counts = [
        VipState::Announced,
        VipState::Pessimized,
        VipState::Withdrawn,
    ]
    .map(|s| format!("{} {}", states[s as usize], s.as_str()));
    let up = store
        .neighbors
        .iter()
        .filter(|feed| feed.bgp.borrow().state == SessionState::Established)
        .count();
    let parts = [
        Some(format!("VIPs: {}", counts.join(", "))),
        Some(format!(
            "neighbors: {up} of {} established",
            store.neighbors.len()
        )),
        lock(&store.drains)
            .node
            .is_some()
            .then(|| "node drained".into()),
        (pending > 0).then(|| format!("{} pending", text::count(pending, "VIP"))),
        lock(&store.config)
            .file_changed
            .then(|| "the file is edited and not loaded".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
