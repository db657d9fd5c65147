//! `vips` checks. They have no probe: the engine counts again whenever one of their VIPs changes.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    report::{Measurements, Outcome, Report},
    running_checks::RunningChecks,
    vip::VipStatus,
};
use crate::config::{Check, CheckSpec, Name, Quorum};

/// What a `vips` check finds, given whether each of its VIPs counts.
pub fn count_vips(quorum: &Quorum, verdicts: &[Option<bool>], now: Instant) -> Report {
    let count = |wanted| {
        verdicts
            .iter()
            .filter(|verdict| **verdict == wanted)
            .count()
    };
    let healthy = count(Some(true));
    let outcome = if healthy >= quorum.at_least {
        Outcome::Pass
    } else if healthy + count(None) >= quorum.at_least {
        Outcome::Unmade
    } else {
        Outcome::Fail
    };
    let detail = format!(
        "{healthy} of its {} VIPs healthy, expected at least {}",
        verdicts.len(),
        quorum.at_least
    );
    Report {
        outcome,
        detail: detail.into(),
        finished_at: now,
        took: Duration::ZERO,
        measurements: Measurements::default(),
    }
}

/// The results of the `vips` checks among some checks.
pub(super) struct Counts(Vec<(Arc<Check>, Report)>);

impl Counts {
    /// Counts for each `vips` check. One that names a VIP which is not there gets no result. Either
    /// a reload has yet to add that VIP, or it has renamed or removed it, and the check keeps its
    /// verdict until it is replaced.
    pub fn of<'a>(
        checks: impl Iterator<Item = &'a Arc<Check>>,
        all: &BTreeMap<Name, VipStatus>,
        now: Instant,
    ) -> Self {
        let mut results = Vec::new();
        for check in checks {
            let CheckSpec::Quorum(quorum) = &check.spec else {
                continue;
            };
            let verdicts = quorum
                .names
                .iter()
                .map(|name| Some(all.get(name)?.counts_as_healthy()));
            if let Some(verdicts) = verdicts.collect::<Option<Vec<_>>>() {
                results.push((check.clone(), count_vips(quorum, &verdicts, now)));
            }
        }
        Self(results)
    }

    pub fn apply_to(self, status: &mut VipStatus) {
        for (check, report) in self.0 {
            if let Some(run) = status.all_runs_mut().find(|run| run.check == check) {
                run.conclude(report);
            }
        }
    }
}

/// These VIPs and all that count them, however indirectly, each after those that it counts. Each
/// comes once, even if old and new definitions make a circle for the moment.
pub(super) fn in_order_of_counting(
    changed: &BTreeSet<Name>,
    running_checks: &RunningChecks,
) -> Vec<Name> {
    fn visit<'a>(
        name: &'a Name,
        running_checks: &'a RunningChecks,
        seen: &mut HashSet<&'a Name>,
        order: &mut Vec<Name>,
    ) {
        if seen.insert(name) {
            for counter in running_checks.counters_of(name) {
                visit(counter, running_checks, seen, order);
            }
            order.push(name.clone());
        }
    }

    let mut seen = HashSet::new();
    let mut order = Vec::new();
    for name in changed.iter().rev() {
        visit(name, running_checks, &mut seen, &mut order);
    }
    order.reverse();
    order
}
