//! The oracle's checks: each keeps every result, and works its health out afresh.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use felis::{
    config::{Check, CheckSpec, Name},
    engine::Outcome,
};

pub struct RunningCheck {
    /// The check's VIP. `None` for a shared check.
    pub vip: Option<Name>,
    pub check: Arc<Check>,
    /// Whether no VIP uses the check any more.
    pub is_abandoned: bool,
    started: Instant,
    turns: u32,
    evidence_at: Instant,
    /// The evidence, each with the moment at which it came.
    record: Vec<(usize, Evidence)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Evidence {
    Passed,
    Failed,
    /// The check was in shadow, and had no verdict in time.
    Overdue,
    /// No probe could be made for too long, so all before this is forgotten.
    Lapsed,
}

impl RunningCheck {
    pub fn new(vip: Name, check: Arc<Check>, now: Instant) -> Self {
        Self {
            vip: (!check.is_shared).then_some(vip),
            check,
            is_abandoned: false,
            started: now,
            turns: 0,
            evidence_at: now,
            record: Vec::new(),
        }
    }

    pub fn hear(&mut self, outcome: Outcome, moment: usize, now: Instant) {
        self.turns += 1;
        let evidence = match outcome {
            Outcome::Pass => Evidence::Passed,
            Outcome::Fail | Outcome::NoAddress => Evidence::Failed,
            Outcome::Unmade if now >= self.expires_at() => Evidence::Lapsed,
            Outcome::Unmade => return,
        };
        if evidence != Evidence::Lapsed {
            self.evidence_at = now;
        }
        self.record.push((moment, evidence));
    }

    pub fn expires_at(&self) -> Instant {
        self.evidence_at + Duration::from_secs(30)
    }

    /// Whether a shadow has waited long enough for its verdict.
    pub fn is_overdue(&self, now: Instant) -> bool {
        let turns = 4 * self.check.rise.max(self.check.fall);
        let grace = Duration::from_secs(if self.turns < turns { 30 } else { 0 });
        self.health().is_none() && now >= self.started + self.check.interval * turns + grace
    }

    pub fn give_up(&mut self, moment: usize, now: Instant) {
        self.evidence_at = now;
        self.record.push((moment, Evidence::Overdue));
    }

    pub fn health(&self) -> Option<bool> {
        let record: Vec<_> = self.record.iter().map(|(_, evidence)| *evidence).collect();
        let since_lapse = record
            .rsplit(|evidence| *evidence == Evidence::Lapsed)
            .next()?;
        self.judge(since_lapse)
    }

    /// Whether the last `rise` results have all been passes.
    pub fn has_just_risen(&self) -> bool {
        let passes = self
            .record
            .iter()
            .rev()
            .take_while(|(_, evidence)| *evidence == Evidence::Passed);
        passes.count() >= self.check.rise as usize
    }

    /// The health by the results from that moment on, and nothing else.
    pub fn health_since(&self, moment: usize) -> Option<bool> {
        let recent = self
            .record
            .iter()
            .filter(|(at, _)| *at >= moment)
            .map(|(_, evidence)| *evidence);
        let results: Vec<_> = recent
            .filter(|evidence| matches!(evidence, Evidence::Passed | Evidence::Failed))
            .collect();
        self.judge(&results)
    }

    /// The last point at which the record was decisive.
    fn judge(&self, record: &[Evidence]) -> Option<bool> {
        let (last, earlier) = record.split_last()?;
        let results = record
            .iter()
            .rev()
            .filter(|evidence| **evidence != Evidence::Overdue);
        let in_a_row = results.take_while(|evidence| *evidence == last).count();
        match last {
            Evidence::Overdue => Some(false),
            Evidence::Passed if in_a_row >= self.check.rise as usize => Some(true),
            Evidence::Failed if in_a_row >= self.check.fall as usize => Some(false),
            _ => self.judge(earlier),
        }
    }
}

/// A `vips` check.
pub struct Count {
    pub check: Arc<Check>,
    pub started: Instant,
    pub health: Option<bool>,
}

impl Count {
    /// Counts again. `verdict` gives nothing for a VIP that is not there.
    pub fn update(&mut self, verdict: impl Fn(&Name) -> Option<Option<bool>>) {
        let CheckSpec::Quorum(quorum) = &self.check.spec else {
            unreachable!()
        };
        let Some(verdicts) = quorum.names.iter().map(verdict).collect::<Option<Vec<_>>>() else {
            return;
        };
        let is_enough = |unknown| {
            verdicts
                .iter()
                .filter(|verdict| verdict.unwrap_or(unknown))
                .count()
                >= quorum.at_least
        };
        self.health = (is_enough(true) == is_enough(false)).then_some(is_enough(true));
    }
}
