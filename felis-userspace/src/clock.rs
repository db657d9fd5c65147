//! Time. Every decision is made on the monotonic clock; the wall clock is only for showing.

use std::{
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::sync::lock;

/// When `instant` was by the wall clock, to the millisecond. It gives the same answer until the
/// wall clock steps.
pub fn wall(instant: Instant) -> Timestamp {
    static ANCHOR: Mutex<Option<Anchor>> = Mutex::new(None);
    let now = Anchor {
        instant: Instant::now(),
        wall: Timestamp::now(),
    };
    let is_still_right = |anchor: &Anchor| {
        let error = anchor.convert(now.instant).duration_since(now.wall);
        error.abs() < SignedDuration::from_secs(1)
    };

    let mut stored = lock(&ANCHOR);
    let anchor = stored.filter(is_still_right).unwrap_or(now);
    *stored = Some(anchor);

    let time = anchor.convert(instant);
    Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time)
}

/// One moment, on both clocks.
#[derive(Clone, Copy)]
struct Anchor {
    instant: Instant,
    wall: Timestamp,
}

impl Anchor {
    fn convert(self, instant: Instant) -> Timestamp {
        let converted = match instant.checked_duration_since(self.instant) {
            Some(later) => self.wall.checked_add(later),
            None => self.wall.checked_sub(self.instant - instant),
        };
        converted.unwrap_or(self.wall)
    }
}

/// An instant that another process can read: nanoseconds on the host's monotonic clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Moment(i64);

/// One instant, as both an `Instant` and a `Moment`.
static ORIGIN: LazyLock<(Instant, i64)> = LazyLock::new(|| {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (Instant::now(), time.tv_sec * 1_000_000_000 + time.tv_nsec)
});

impl Moment {
    pub fn nanoseconds(self) -> u64 {
        self.0.cast_unsigned()
    }
}

impl From<Instant> for Moment {
    fn from(instant: Instant) -> Self {
        let (origin, at) = *ORIGIN;
        let nanoseconds = |span: Duration| i64::try_from(span.as_nanos()).unwrap_or(i64::MAX);
        Self(match instant.checked_duration_since(origin) {
            Some(later) => at.saturating_add(nanoseconds(later)),
            None => at - nanoseconds(origin - instant),
        })
    }
}

impl From<Moment> for Instant {
    fn from(Moment(moment): Moment) -> Self {
        let (origin, at) = *ORIGIN;
        let span = Duration::from_nanos(moment.abs_diff(at));
        if moment >= at {
            origin + span
        } else {
            origin.checked_sub(span).unwrap_or(origin)
        }
    }
}

/// Sleeps until `deadline`, or for ever.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// A loop's sign of life. A loop that is not needed never beats, and so is never stuck.
pub struct Heartbeat {
    born: Instant,
    /// Milliseconds after `born`, or `NEVER`.
    last: AtomicU64,
}

impl Default for Heartbeat {
    fn default() -> Self {
        Self {
            born: Instant::now(),
            last: AtomicU64::new(Self::NEVER),
        }
    }
}

impl Heartbeat {
    const NEVER: u64 = u64::MAX;
    pub const INTERVAL: Duration = Duration::from_millis(500);
    /// How long a loop may be silent before it counts as stuck.
    pub const TIMEOUT: Duration = Duration::from_secs(10);

    pub fn beat(&self) {
        let milliseconds = self
            .born
            .elapsed()
            .as_millis()
            .try_into()
            .unwrap_or(Self::NEVER);
        self.last.store(milliseconds, Ordering::Relaxed);
    }

    /// Says that the loop has no work, and will not beat until it has.
    pub fn rest(&self) {
        self.last.store(Self::NEVER, Ordering::Relaxed);
    }

    pub fn last_beat(&self) -> Option<Instant> {
        let milliseconds = self.last.load(Ordering::Relaxed);
        (milliseconds != Self::NEVER).then(|| self.born + Duration::from_millis(milliseconds))
    }

    /// How long the loop has been silent, if that is too long.
    pub fn stuck_for(&self) -> Option<Duration> {
        Some(self.last_beat()?.elapsed()).filter(|silence| *silence >= Self::TIMEOUT)
    }

    /// Beats for as long as the runtime that polls this gets round to it.
    pub async fn keep_beating(&self) {
        let mut ticker = Self::ticker();
        loop {
            ticker.tick().await;
            self.beat();
        }
    }

    /// Ticks every `INTERVAL`, and does not make up for time lost.
    pub fn ticker() -> tokio::time::Interval {
        let mut ticker = tokio::time::interval(Self::INTERVAL);
        ticker.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        ticker
    }
}
