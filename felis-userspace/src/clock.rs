//! Time. Every decision is made on the monotonic clock; the wall clock is only for showing.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};

use crate::sync::lock;

/// When `instant` was by the wall clock, to the millisecond. It gives the same answer until the wall clock steps.
pub fn wall(instant: Instant) -> Timestamp {
    static ANCHOR: Mutex<Option<(Instant, Timestamp)>> = Mutex::new(None);
    let convert = |(base, wall): (Instant, Timestamp), instant: Instant| {
        let later = instant.saturating_duration_since(base);
        let earlier = base.saturating_duration_since(instant);
        wall.checked_add(later)
            .and_then(|time| time.checked_sub(earlier))
            .unwrap_or(wall)
    };
    let now = (Instant::now(), Timestamp::now());
    let mut anchor = lock(&ANCHOR);
    let is_true = |anchor: &_| {
        convert(*anchor, now.0).duration_since(now.1).abs() < SignedDuration::from_secs(1)
    };
    let current = anchor.filter(is_true).unwrap_or(now);
    *anchor = Some(current);
    let time = convert(current, instant);
    Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time)
}

/// Sleeps until `deadline`, or for ever.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// A loop's sign of life.
pub struct Heartbeat {
    born: Instant,
    /// Milliseconds after `born`.
    last: AtomicU64,
}

impl Default for Heartbeat {
    fn default() -> Self {
        Self {
            born: Instant::now(),
            last: AtomicU64::new(0),
        }
    }
}

impl Heartbeat {
    pub const INTERVAL: Duration = Duration::from_millis(500);
    /// How long a loop may be silent before it counts as stuck.
    pub const PATIENCE: Duration = Duration::from_secs(10);

    pub fn beat(&self) {
        self.last.store(
            self.born
                .elapsed()
                .as_millis()
                .try_into()
                .unwrap_or(u64::MAX),
            Ordering::Relaxed,
        );
    }

    pub fn last_beat(&self) -> Instant {
        self.born + Duration::from_millis(self.last.load(Ordering::Relaxed))
    }

    pub fn is_stuck(&self) -> bool {
        self.last_beat().elapsed() >= Self::PATIENCE
    }

    /// Ticks every `INTERVAL`, and does not make up for time lost.
    pub fn ticker() -> tokio::time::Interval {
        let mut ticker = tokio::time::interval(Self::INTERVAL);
        ticker.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        ticker
    }
}
