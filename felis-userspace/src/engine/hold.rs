//! `policy.hold_down`: a VIP that fails soon after recovering stays down for a while.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::config::HoldDown;

/// The best route that a VIP's checks allow. A failure is a step down, and a recovery a step up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum RouteLevel {
    #[default]
    NoRoute,
    LowerPriority,
    Full,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Hold {
    /// The level that the VIP gets. During a hold it can only sink.
    pub level: RouteLevel,
    /// Whether the VIP has ever failed. Until then, becoming healthy is a start and no recovery.
    pub has_failed: bool,
    pub recovered_at: Option<Instant>,
    /// The length of the last hold, or zero if the last failure brought none.
    pub length: Duration,
    pub until: Option<Instant>,
    /// Whether an undrain has ended the hold, so that the next update starts afresh.
    pub is_released: bool,
}

impl Hold {
    /// Takes what the checks allow now.
    pub fn update(&mut self, found: RouteLevel, rule: &HoldDown, now: Instant) {
        if self.is_released {
            *self = Self::default();
        }
        self.until = self.until.filter(|until| now < *until);
        if self.until.is_some() {
            self.level = self.level.min(found);
            return;
        }

        if found < self.level {
            self.note_failure(rule, now);
        } else if found > self.level && self.has_failed {
            self.recovered_at = Some(now);
        }
        self.level = found;
    }

    fn note_failure(&mut self, rule: &HoldDown, now: Instant) {
        self.has_failed = true;
        let is_relapse = self
            .recovered_at
            .take()
            .is_some_and(|at| now < at + rule.max);
        if is_relapse {
            self.length = (2 * self.length).clamp(rule.initial, rule.max);
            self.until = Some(now + self.length);
        } else {
            self.length = Duration::ZERO;
        }
    }
}
