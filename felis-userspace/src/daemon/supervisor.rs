//! What systemd and the log hear from a running daemon without asking.

use super::shared::Daemon;
use crate::{clock::Heartbeat, host::systemd, status::view::EventKind};

/// Keeps the status line current, and feeds the watchdog for as long as routes follow the checks.
pub async fn report(daemon: &Daemon) {
    let mut ticker = Heartbeat::ticker();
    let mut last_line = String::new();
    let mut last_warnings = Vec::new();
    let mut is_behind = false;
    loop {
        ticker.tick().await;
        if daemon.node.lifecycle.heartbeats.are_routes_maintained() {
            systemd::feed_watchdog();
        }
        is_behind = follow_pace(daemon, is_behind);
        daemon.status.tick();
        let warnings = daemon.status.host_warnings();
        for warning in warnings
            .iter()
            .filter(|warning| !last_warnings.contains(*warning))
        {
            tracing::warn!("{warning}");
        }
        last_warnings = warnings;

        // This also folds in the engine's news when nobody else reads it.
        let line = daemon.status.summary();
        if line != last_line {
            systemd::status(&line);
            last_line = line;
        }
    }
}

/// Returns whether the probes are behind. They count as such until they have wholly caught up.
fn follow_pace(daemon: &Daemon, was_behind: bool) -> bool {
    let pace = &daemon.pace;
    pace.sample();
    let is_behind = pace.is_behind() || was_behind && pace.ratio() < 1.0;
    if is_behind != was_behind {
        let message = if is_behind {
            "felis cannot keep up, and probes less often than asked"
        } else {
            "felis probes as often as asked again"
        };
        tracing::warn!("{message}");
        daemon
            .status
            .events
            .record(EventKind::Pace, None, message.into());
    }
    is_behind
}
