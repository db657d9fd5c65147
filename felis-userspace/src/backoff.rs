//! A delay that doubles with each failure in a row.

use std::time::Duration;

pub struct Backoff {
    first: Duration,
    max: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, max: Duration) -> Self {
        Self {
            first,
            max,
            next: first,
        }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next;
        self.next = self.max.min(2 * delay);
        delay
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
