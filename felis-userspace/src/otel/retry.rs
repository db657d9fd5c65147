//! How long to leave a collector alone after a failure that may pass.

use std::time::{Duration, Instant};

use crate::backoff::Backoff;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(20);
/// The longest that a collector can ask for. A wrong clock or header must not end the export.
const MAX_REQUESTED_DELAY: Duration = Duration::from_hours(1);

pub struct RetryTimer {
    backoff: Backoff,
    own_until: Option<Instant>,
    requested_until: Option<Instant>,
}

impl Default for RetryTimer {
    fn default() -> Self {
        Self {
            backoff: Backoff::new(FIRST_DELAY, MAX_DELAY),
            own_until: None,
            requested_until: None,
        }
    }
}

impl RetryTimer {
    pub fn allows(&self, now: Instant) -> bool {
        self.own_until.max(self.requested_until) <= Some(now)
    }

    /// Notes a failure. The delay doubles, and has up to half again added at random, so that the
    /// nodes of a site do not all come back at once.
    pub fn note_failure(&mut self, requested: Option<Duration>, now: Instant) {
        let jittered = |delay: Duration| now + delay.mul_f64(1.0 + fastrand::f64() / 2.0);
        self.own_until = Some(jittered(self.backoff.next_delay()));
        self.requested_until = requested.map(|delay| jittered(delay.min(MAX_REQUESTED_DELAY)));
    }

    /// Allows a last try, unless the collector has asked for a delay.
    pub fn end_own_delay(&mut self) {
        self.own_until = None;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn delays_double_with_jitter() {
        fastrand::seed(1);
        let now = Instant::now();
        let mut timer = RetryTimer::default();
        let mut ends = BTreeSet::new();
        for seconds in [1, 2, 4, 8, 16].into_iter().chain([20; 100]) {
            timer.note_failure(None, now);
            assert!(!timer.allows(now + Duration::from_millis(seconds * 1000 - 1)));
            assert!(timer.allows(now + Duration::from_millis(seconds * 1500)));
            ends.insert(timer.own_until);
        }
        assert_eq!(ends.len(), 105);
    }

    #[test]
    fn a_requested_delay_is_kept_and_bounded() {
        let now = Instant::now();
        let mut timer = RetryTimer::default();
        timer.note_failure(Some(Duration::MAX), now);
        timer.end_own_delay();
        assert!(!timer.allows(now + Duration::from_mins(59)));
        assert!(timer.allows(now + Duration::from_mins(90)));
    }
}
