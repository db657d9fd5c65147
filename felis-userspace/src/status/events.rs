//! The recent past: a bounded history of transitions, reloads and drains.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use tokio::sync::watch;

use super::view::{Event, EventKind};
use crate::{clock, config::Name, engine::VipState};

#[derive(Default)]
pub struct Events(watch::Sender<VecDeque<Event>>);

impl Events {
    const KEPT: usize = 1000;

    pub fn record(&self, kind: EventKind, subject: Option<Name>, message: String) {
        self.add(Self::event(kind, subject, message));
    }

    pub fn record_transition(&self, vip: Name, from: VipState, to: VipState, reason: Arc<str>) {
        let message = format!("{} → {}: {reason}", from.as_str(), to.as_str());
        self.add(Event {
            from: Some(from),
            to: Some(to),
            reason: Some(reason),
            ..Self::event(EventKind::Transition, Some(vip), message)
        });
    }

    fn event(kind: EventKind, subject: Option<Name>, message: String) -> Event {
        Event {
            id: 0,
            at: clock::wall(Instant::now()),
            kind,
            subject,
            message,
            from: None,
            to: None,
            reason: None,
        }
    }

    fn add(&self, event: Event) {
        self.0.send_modify(|history| Self::push(history, event));
    }

    fn push(history: &mut VecDeque<Event>, mut event: Event) {
        event.id = history.back().map_or(1, |last| last.id + 1);
        if history.len() >= Self::KEPT {
            history.pop_front();
        }
        history.push_back(event);
    }

    /// Puts a predecessor's events before those that were recorded here.
    pub(super) fn put_after(&self, earlier: Vec<Event>) {
        self.0.send_modify(|history| {
            for event in std::mem::replace(history, earlier.into()) {
                Self::push(history, event);
            }
        });
    }

    /// The events that are still kept and came after the one with this ID.
    pub fn after(&self, id: u64) -> Vec<Event> {
        let history = self.0.borrow();
        history
            .range(history.partition_point(|event| event.id <= id)..)
            .cloned()
            .collect()
    }

    pub async fn wait_for_some_after(&self, id: u64) -> Vec<Event> {
        let has_more = |history: &VecDeque<Event>| history.back().is_some_and(|last| last.id > id);
        self.0.subscribe().wait_for(has_more).await.ok();
        self.after(id)
    }
}
