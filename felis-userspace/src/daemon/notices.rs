//! The engine's notices, as lines of the log and as events.

use crate::{
    engine::{Notice, VipState},
    status::{Events, view::EventKind},
};

pub fn record(notice: Notice, events: &Events) {
    match notice {
        Notice::Transition {
            vip,
            from,
            to,
            reason,
        } => {
            events.record_transition(vip.clone(), from, to, reason.clone());
            let is_good_news = to == VipState::Announced;
            let from = from.as_str();
            let to = to.as_str();
            if is_good_news {
                tracing::info!(vip = &*vip, from, to, reason = &*reason, "VIP {to}");
            } else {
                tracing::warn!(vip = &*vip, from, to, reason = &*reason, "VIP {to}");
            }
        }
        Notice::Switched { vip, health } => {
            let health = health.as_str();
            tracing::info!(vip = &*vip, health, "the new checks now govern");
            events.record(
                EventKind::Reload,
                Some(vip),
                format!("its new checks now govern: {health}"),
            );
        }
        Notice::HeldDown { vip, length } => {
            let message = format!("held down for {length:?}: it failed soon after recovering");
            tracing::warn!(vip = &*vip, "{message}");
            events.record(EventKind::Hold, Some(vip), message);
        }
        Notice::HookFailed { vip, error } => {
            let message = format!("on_change failed: {error}");
            tracing::warn!(vip = &*vip, "{message}");
            events.record(EventKind::OnChange, Some(vip), message);
        }
        Notice::HookSkipped { vip } => {
            let message = "on_change is too slow to keep up, and has skipped a change";
            tracing::warn!(vip = &*vip, "{message}");
            events.record(EventKind::OnChange, Some(vip), message.into());
        }
    }
}
