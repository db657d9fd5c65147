//! What systemd and the log hear from a running daemon without asking.

use std::sync::Arc;

use crate::{
    clock::Heartbeat, engine::VipState, host::systemd, status::StatusStore, sync::lock, text,
};

/// Keeps the status line current, and feeds the watchdog for as long as routes follow the checks.
pub async fn report(store: Arc<StatusStore>) {
    let mut ticker = Heartbeat::ticker();
    let mut last_line = String::new();
    let mut last_warnings = Vec::new();
    let mut is_behind = false;
    loop {
        ticker.tick().await;
        if store.heartbeats.are_routes_maintained() {
            systemd::feed_watchdog();
        }
        is_behind = follow_pace(&store, is_behind);
        let warnings = store.host_warnings();
        for warning in warnings
            .iter()
            .filter(|warning| !last_warnings.contains(*warning))
        {
            tracing::warn!("{warning}");
        }
        last_warnings = warnings;

        // This also folds the engine's news into the store when nobody else reads it.
        let line = status_line(&store);
        if line != last_line {
            systemd::status(&line);
            last_line = line;
        }
    }
}

/// Returns whether the probes are behind. They count as such until they have wholly caught up.
fn follow_pace(store: &StatusStore, was_behind: bool) -> bool {
    let pace = &store.feeds.pace;
    pace.sample();
    let is_behind = pace.is_behind() || was_behind && pace.ratio() < 1.0;
    if is_behind != was_behind {
        let message = if is_behind {
            "felis cannot keep up, and probes less often than asked"
        } else {
            "felis probes as often as asked again"
        };
        tracing::warn!("{message}");
        store.events.record("pace", None, message.into());
    }
    is_behind
}

fn status_line(store: &StatusStore) -> String {
    let mut in_state = [0; VipState::ALL.len()];
    let mut pending = 0;
    store.with_vips(|vips| {
        for vip in vips.values() {
            in_state[vip.state as usize] += 1;
            pending += usize::from(vip.shadow.is_some());
        }
    });
    let counts = [
        VipState::Announced,
        VipState::Pessimized,
        VipState::Withdrawn,
    ]
    .map(|state| format!("{} {}", in_state[state as usize], state.as_str()));
    let established = store
        .neighbors()
        .filter(|feed| feed.is_established())
        .count();

    let mut parts = vec![
        format!("VIPs: {}", counts.join(", ")),
        format!(
            "neighbors: {established} of {} established",
            store.neighbors().len()
        ),
    ];
    if lock(&store.drains).node.is_some() {
        parts.push("node drained".into());
    }
    if pending > 0 {
        parts.push(format!("{} pending", text::count(pending, "VIP")));
    }
    if lock(&store.config).file_changed {
        parts.push("the file is edited and not loaded".into());
    }
    if let count @ 1.. = store.warnings().len() {
        parts.push(format!(
            "{}, see `felis status`",
            text::count(count, "warning")
        ));
    }
    parts.join("; ")
}
