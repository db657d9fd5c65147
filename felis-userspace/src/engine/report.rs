//! What one probe found.

use std::{
    borrow::Cow,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Pass,
    Fail,
    /// A failure because the host lacks the VIP's address. It says nothing of the target, so it
    /// cannot satisfy `!`.
    NoAddress,
    /// felis could not probe, for want of descriptors or of time to run. That is not the service's
    /// fault.
    Unmade,
}

impl Outcome {
    pub const RESULTS: [&str; 3] = ["pass", "fail", "unmade"];

    pub(super) const fn position(self) -> usize {
        match self {
            Self::Pass => 0,
            Self::Fail | Self::NoAddress => 1,
            Self::Unmade => 2,
        }
    }

    /// The outcome's value in an expression, if it were the check's only result.
    pub const fn verdict(self, negated: bool) -> Option<bool> {
        match self {
            Self::Pass => Some(true),
            Self::Fail => Some(false),
            Self::NoAddress => Some(negated),
            Self::Unmade => None,
        }
    }

    pub const fn as_str(self) -> &'static str {
        Self::RESULTS[self.position()]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub outcome: Outcome,
    /// One line, safe to print.
    pub detail: Cow<'static, str>,
    pub finished_at: Instant,
    pub took: Duration,
    pub measurements: Measurements,
}

impl Report {
    /// Stands for a probe that has not happened.
    pub fn unmade(detail: String, now: Instant) -> Self {
        Self {
            outcome: Outcome::Unmade,
            detail: detail.into(),
            finished_at: now,
            took: Duration::ZERO,
            measurements: Measurements::default(),
        }
    }
}

/// What some types of probe learn on the way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurements {
    pub status_code: Option<u16>,
    /// When the server's certificate expires, in seconds since the Unix epoch.
    pub certificate_expiry: Option<u64>,
    pub round_trip: Option<Duration>,
    pub loss_ratio: Option<f64>,
}
