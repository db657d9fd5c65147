//! From a check's results to its health: rise and fall.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::report::{Outcome, Report};
use crate::config::{Check, ProbeTargets};

/// Tells one run of a check's definition from every other, so that a late result from a replaced
/// check is ignored.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct CheckId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    #[default]
    Unknown,
    Healthy,
    Unhealthy,
}

impl Health {
    pub const fn of(verdict: Option<bool>) -> Self {
        match verdict {
            None => Self::Unknown,
            Some(true) => Self::Healthy,
            Some(false) => Self::Unhealthy,
        }
    }

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Healthy => "healthy",
            Self::Unhealthy => "unhealthy",
        }
    }
}

/// Results in a row, and the health that they add up to.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Streak {
    pub health: Health,
    pub passes: u32,
    pub failures: u32,
    /// Whether the check is unhealthy without the target having failed: its address was missing, or
    /// it gave no verdict in time.
    is_presumed: bool,
}

impl Streak {
    pub(super) fn count(&mut self, outcome: Outcome, check: &Check) {
        match outcome {
            Outcome::Unmade => {}
            Outcome::Pass => {
                self.passes = self.passes.saturating_add(1);
                self.failures = 0;
                if self.passes >= check.rise {
                    self.health = Health::Healthy;
                }
            }
            Outcome::Fail | Outcome::NoAddress => {
                self.passes = 0;
                self.failures = self.failures.saturating_add(1);
                if self.failures >= check.fall {
                    self.health = Health::Unhealthy;
                    self.is_presumed = outcome == Outcome::NoAddress;
                }
            }
        }
    }

    /// The check's value in `checks_policy`. A presumed failure never helps a VIP, not even under a
    /// `!`.
    pub(super) fn verdict(&self, negated: bool) -> Option<bool> {
        match self.health {
            Health::Unknown => None,
            Health::Healthy => Some(true),
            Health::Unhealthy => Some(negated && self.is_presumed),
        }
    }
}

/// How long probes took.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Latency {
    /// For each bound, how many probes took no longer.
    pub buckets: [u64; Latency::BOUNDS.len()],
    pub count: u64,
    pub seconds: f64,
}

impl Latency {
    pub const BOUNDS: [f64; 12] = [
        0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0,
    ];

    pub fn observe(&mut self, took: Duration) {
        let seconds = took.as_secs_f64();
        for (bucket, bound) in self.buckets.iter_mut().zip(Self::BOUNDS) {
            *bucket += u64::from(seconds <= bound);
        }
        self.count += 1;
        self.seconds += seconds;
    }
}

/// A failed probe that left its check healthy.
#[derive(Clone, Debug)]
pub struct Failure {
    pub at: Instant,
    pub detail: Arc<str>,
}

/// A check at work.
#[derive(Clone, Debug)]
pub struct CheckRun {
    pub id: CheckId,
    pub check: Arc<Check>,
    /// Where it probes, if it follows a Service's endpoints and there are any.
    pub(super) targets: Option<ProbeTargets>,
    pub streak: Streak,
    /// How many probes have had each outcome, in the order of `Outcome::RESULTS`.
    pub totals: [u64; 3],
    pub last: Option<Report>,
    /// The probes' durations, with `detailed_metrics`.
    pub latency: Option<Box<Latency>>,
    /// The last few failures that left the check healthy, oldest first. Nearly every check has
    /// none.
    pub(super) near_misses: Option<Arc<[Failure]>>,
    pub started: Instant,
    pub(super) evidence_at: Instant,
}

impl CheckRun {
    /// How long a verdict outlives the last probe that could be made, unless three intervals are
    /// longer.
    pub const MIN_VERDICT_LIFETIME: Duration = Duration::from_secs(30);

    /// How long a failure that has not reached `fall` is shown, and how many are.
    pub const RECENT: Duration = Duration::from_mins(10);
    pub const MAX_NEAR_MISSES: usize = 10;
    /// How long a `vips` check in shadow waits for its VIPs' verdicts.
    const QUORUM_TIMEOUT: Duration = Duration::from_mins(5);

    pub(super) fn new(id: CheckId, check: Arc<Check>, now: Instant) -> Self {
        let latency = check.detailed_metrics.then(Box::default);
        Self {
            id,
            check,
            targets: None,
            streak: Streak::default(),
            totals: [0; 3],
            last: None,
            latency,
            near_misses: None,
            started: now,
            evidence_at: now,
        }
    }

    pub(super) fn record(&mut self, report: Report, now: Instant) {
        self.totals[report.outcome.position()] += 1;
        let was_healthy = self.streak.health == Health::Healthy;
        self.streak.count(report.outcome, &self.check);
        if was_healthy && matches!(report.outcome, Outcome::Fail | Outcome::NoAddress) {
            self.note_failure(&report, now);
        }
        if report.outcome != Outcome::Unmade {
            self.evidence_at = now;
            if let Some(latency) = &mut self.latency {
                latency.observe(report.took);
            }
        } else if now >= self.expires_at() {
            self.streak = Streak::default();
        }
        self.last = Some(report);
    }

    /// How long its verdict stands without being renewed.
    pub(super) fn lifetime(&self) -> Duration {
        Self::MIN_VERDICT_LIFETIME.max(3 * self.check.interval)
    }

    pub(super) fn expires_at(&self) -> Instant {
        self.evidence_at + self.lifetime()
    }

    /// Why no probe has renewed its verdict.
    pub(super) fn why_unrenewed(&self) -> String {
        match &self.last {
            Some(last) if last.outcome == Outcome::Unmade => last.detail.as_ref().into(),
            _ => format!("not probed: no probe has ended for {:?}", self.lifetime()),
        }
    }

    pub(super) fn lacks_targets(&self) -> bool {
        self.check.follows_endpoints && self.targets.is_none()
    }

    /// Changes where the check goes. A verdict outlasts a change of endpoints, but not a time with
    /// none.
    pub(super) fn set_targets(&mut self, targets: Option<ProbeTargets>, now: Instant) {
        if self.targets.is_none() || targets.is_none() {
            self.streak = Streak::default();
            self.last = None;
            self.started = now;
            self.evidence_at = now;
        }
        self.targets = targets;
    }

    fn note_failure(&mut self, report: &Report, now: Instant) {
        let mut failures: Vec<_> = self.recent_failures(now).cloned().collect();
        if self.streak.health == Health::Healthy {
            failures.drain(..failures.len().saturating_sub(Self::MAX_NEAR_MISSES - 1));
            failures.push(Failure {
                at: now,
                detail: report.detail.as_ref().into(),
            });
        } else {
            // The failures that led up to this one have reached `fall` after all.
            let led_up = self.streak.failures as usize - 1;
            failures.truncate(failures.len().saturating_sub(led_up));
        }
        self.near_misses = (!failures.is_empty()).then(|| failures.into());
    }

    /// The failures that have not reached `fall`, oldest first.
    pub fn recent_failures(&self, now: Instant) -> impl Iterator<Item = &Failure> {
        let all = self.near_misses.as_deref().unwrap_or_default();
        all.iter()
            .filter(move |failure| now < failure.at + Self::RECENT)
    }

    /// Takes a result of a `vips` check, which is a verdict by itself.
    pub(super) fn conclude(&mut self, report: Report) {
        let is_same =
            |last: &Report| last.outcome == report.outcome && last.detail == report.detail;
        if self.last.as_ref().is_some_and(is_same) {
            return;
        }
        self.totals[report.outcome.position()] += 1;
        self.streak = Streak {
            health: Health::of(report.outcome.verdict(false)),
            ..Streak::default()
        };
        self.last = Some(report);
    }

    /// Brings a copy of a shared check's run up to date.
    pub fn catch_up_with(&mut self, original: &Self) {
        if original.turns() > self.turns() {
            self.clone_from(original);
        }
    }

    pub(super) fn turns(&self) -> u64 {
        self.totals.iter().sum()
    }

    /// When a check in shadow that is still unknown counts as unhealthy. One that felis has been
    /// too busy to give its turns gets longer. A shared check does so in shadow or not, since it
    /// has one health for all its VIPs.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let turns = 4 * self.check.rise.max(self.check.fall);
        let mut timeout = self.check.interval * turns;
        if !self.check.counted_vips().is_empty() {
            timeout = Self::QUORUM_TIMEOUT;
        } else if self.turns() < turns.into() {
            timeout += Self::MIN_VERDICT_LIFETIME;
        }
        match self.streak.health {
            Health::Unknown => self.started.checked_add(timeout),
            Health::Healthy | Health::Unhealthy => None,
        }
    }

    pub(super) fn give_up_if_overdue(&mut self, now: Instant) {
        if self.deadline().is_some_and(|deadline| now >= deadline) {
            self.streak.health = Health::Unhealthy;
            self.streak.is_presumed = true;
            self.evidence_at = now;
        }
    }

    /// Whether a result has gone against its health, and too few have agreed with it since.
    pub(super) fn is_wavering(&self) -> bool {
        let Streak {
            health,
            passes,
            failures,
            is_presumed,
        } = self.streak;
        match health {
            _ if !self.check.counted_vips().is_empty() => false,
            Health::Unknown => false,
            Health::Healthy => passes < self.check.rise,
            Health::Unhealthy => failures < self.check.fall && !is_presumed,
        }
    }

    /// A sentence such as `check http has just failed: connection refused`.
    pub(super) fn describe_wavering(&self) -> String {
        let name = &self.check.name;
        match &self.last {
            Some(last) if self.streak.failures > 0 => {
                format!("check {name} has just failed: {}", last.detail)
            }
            _ => self.describe_passes(),
        }
    }

    fn describe_passes(&self) -> String {
        format!(
            "check {} has passed {} of {} times in a row",
            self.check.name, self.streak.passes, self.check.rise
        )
    }

    /// A sentence such as `check http is unhealthy: status 503, expected 200`.
    pub fn describe(&self) -> String {
        let name = &self.check.name;
        let health = self.streak.health;
        match (&self.last, health) {
            (None, _) => format!("check {name} has no result yet"),
            (Some(last), Health::Unknown | Health::Unhealthy) if last.outcome == Outcome::Pass => {
                self.describe_passes()
            }
            (Some(last), Health::Unknown) => {
                format!("check {name} has no verdict: {}", last.detail)
            }
            (Some(last), _) => format!("check {name} is {}: {}", health.as_str(), last.detail),
        }
    }
}
