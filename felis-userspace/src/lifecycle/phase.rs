//! Whether this process still serves the node.

use tokio::sync::watch;

use super::{faults::Faults, heartbeats::Heartbeats};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    #[default]
    Running,
    /// Paused for a successor. New API connections wait for whichever daemon comes out of it.
    HandingOver,
    Stopping,
    /// A successor has taken over. No phase follows this one.
    Replaced,
}

#[derive(Default)]
pub struct Lifecycle {
    phase: watch::Sender<Phase>,
    pub heartbeats: Heartbeats,
    pub faults: Faults,
}

impl Lifecycle {
    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<Phase> {
        self.phase.subscribe()
    }

    /// Moves on to `next`, unless the present phase cannot be followed by it.
    pub fn enter(&self, next: Phase) {
        self.phase.send_if_modified(|phase| {
            // A successor may still win a hand-over during which the daemon was told to stop.
            let may_follow = match *phase {
                Phase::Running | Phase::HandingOver => true,
                Phase::Stopping => next == Phase::Replaced,
                Phase::Replaced => false,
            };
            if may_follow {
                *phase = next;
            }
            may_follow
        });
    }

    pub fn is_stopping(&self) -> bool {
        self.phase() == Phase::Stopping
    }

    pub fn is_replaced(&self) -> bool {
        self.phase() == Phase::Replaced
    }

    /// Runs `work`, but only until a successor takes over. Returns `None` in that case.
    pub async fn unless_replaced<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut phases = self.subscribe();
        tokio::select! {
            biased;
            _ = phases.wait_for(|phase| *phase == Phase::Replaced) => None,
            output = work => Some(output),
        }
    }
}
