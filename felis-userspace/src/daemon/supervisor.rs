//! What systemd hears from a running daemon.

use std::sync::Arc;

use crate::{
    api::Board, bgp::SessionState, clock::Pulse, engine::State, host::systemd, sync::lock, text,
};

/// Keeps the status line current, and feeds the watchdog for as long as `/healthz` would pass.
pub async fn report(board: Arc<Board>) {
    let mut ticker = Pulse::ticker();
    let mut last = String::new();
    loop {
        ticker.tick().await;
        if board.not_alive().is_empty() {
            systemd::feed_watchdog();
        }
        // This also folds the engine's news into the board when nobody else reads it.
        let line = status_line(&board);
        if line != last {
            systemd::status(&line);
            last = line;
        }
    }
}

fn status_line(board: &Board) -> String {
    let mut states = [0; 3];
    let mut pending = 0;
    board.with_vips(|vips| {
        for vip in vips.values() {
            states[vip.state as usize] += 1;
            pending += usize::from(vip.shadow.is_some());
        }
    });
    let counts = [State::Announced, State::Pessimized, State::Withdrawn]
        .map(|s| format!("{} {}", states[s as usize], s.as_str()));
    let up = board
        .neighbors
        .iter()
        .filter(|feed| feed.bgp.borrow().state == SessionState::Established)
        .count();
    let parts = [
        Some(format!("VIPs: {}", counts.join(", "))),
        Some(format!(
            "neighbors: {up} of {} established",
            board.neighbors.len()
        )),
        lock(&board.drains)
            .node
            .is_some()
            .then(|| "node drained".into()),
        (pending > 0).then(|| format!("{} pending", text::count(pending, "VIP"))),
        lock(&board.config)
            .file_changed
            .then(|| "the file is edited and not loaded".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
