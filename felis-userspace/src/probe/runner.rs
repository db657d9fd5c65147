//! Running one probe: the address guard, each address, the budget of descriptors, and the timeout.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    environment::Environment,
    error::{Detail, ProbeError},
    prober::{Attempt, Prober, Probing, Weight},
    stopwatch::{Expiry, Stopwatch},
};
use crate::{
    config::Check,
    engine::{Measurements, Outcome, Report},
    text::one_line,
};

/// How long felis may keep a server waiting. After that it may hang up, through no fault of its
/// own.
const MAX_SERVER_WAIT: Duration = Duration::from_secs(2);

pub struct Probe {
    pub check: Arc<Check>,
    /// One target or, with `each_address`, one for each address.
    targets: Box<[Target]>,
}

struct Target {
    prober: Box<dyn Prober>,
    /// The descriptors of a connection that is being kept.
    descriptors: Option<OwnedSemaphorePermit>,
}

/// What one target has shown.
struct TargetResult {
    outcome: Outcome,
    detail: Detail,
    measurements: Measurements,
}

impl Probe {
    pub(super) fn new(check: Arc<Check>, probers: Vec<Box<dyn Prober>>) -> Self {
        let targets = probers.into_iter().map(|prober| Target {
            prober,
            descriptors: None,
        });
        Self {
            check,
            targets: targets.collect(),
        }
    }

    /// A probe that always fails, for a check that cannot be made as it is defined.
    pub(super) fn failing(check: &Arc<Check>, reason: String) -> Self {
        struct Failing(String);
        impl Prober for Failing {
            fn probe<'a>(&'a mut self, _: &'a mut Attempt) -> Probing<'a> {
                Box::pin(async { Err(ProbeError::Failed(self.0.clone())) })
            }
        }
        Self::new(check.clone(), vec![Box::new(Failing(reason))])
    }

    pub(super) fn weight(&self) -> Weight {
        self.targets[0].prober.weight()
    }

    /// Probes once. It holds `slot` for as long as it has work to do.
    pub async fn run(
        &mut self,
        environment: &Arc<Environment>,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Report {
        let started = Instant::now();
        let guard = self.check.guard.as_ref();
        let result = if let Some(Err(reason)) = guard.map(|guard| environment.admit(guard)) {
            TargetResult {
                outcome: Outcome::NoAddress,
                detail: one_line(&reason).into(),
                measurements: Measurements::default(),
            }
        } else if let [only] = &mut *self.targets {
            only.probe(&self.check, environment, slot).await
        } else {
            Box::pin(self.probe_each(environment, slot)).await
        };

        let finished_at = Instant::now();
        Report {
            outcome: result.outcome,
            detail: result.detail,
            finished_at,
            took: finished_at - started,
            measurements: result.measurements,
        }
    }

    /// Probes all addresses at once, and gives the worst that it finds.
    async fn probe_each(
        &mut self,
        environment: &Arc<Environment>,
        mut slot: Option<OwnedSemaphorePermit>,
    ) -> TargetResult {
        let targets = self.targets.iter_mut();
        let probes = targets.map(|target| target.probe(&self.check, environment, slot.take()));
        let results = join_all(probes).await;

        let has = |outcome| results.iter().position(|result| result.outcome == outcome);
        let worst = has(Outcome::Fail).or(has(Outcome::Unmade)).unwrap_or(0);
        let TargetResult {
            outcome, detail, ..
        } = &results[worst];
        let alike = results
            .iter()
            .filter(|other| other.outcome == *outcome)
            .count();
        let address = self.check.each_address[worst].address;
        let detail = match (outcome, alike) {
            (Outcome::Pass, _) => format!("at all {alike} addresses: {detail}"),
            (_, 1) => format!("at {address}: {detail}"),
            _ => format!("at {address} and {} more: {detail}", alike - 1),
        };

        let expiries = results
            .iter()
            .filter_map(|other| other.measurements.certificate_expiry);
        let measurements = Measurements {
            certificate_expiry: expiries.min(),
            ..results[worst].measurements
        };
        TargetResult {
            outcome: *outcome,
            detail: detail.into(),
            measurements,
        }
    }
}

impl Target {
    async fn probe(
        &mut self,
        check: &Arc<Check>,
        environment: &Arc<Environment>,
        slot: Option<OwnedSemaphorePermit>,
    ) -> TargetResult {
        let stopwatch = Stopwatch::new(check.timeout, slot);
        let mut attempt = Attempt::new(check.clone(), environment.clone(), stopwatch);
        let result = self.attempt(&mut attempt).await;
        // A kept connection may hold on to the stopwatch.
        attempt.stopwatch.give_up_slot();

        let (outcome, detail) = judge(result, &attempt);
        TargetResult {
            outcome,
            // What is not a constant may have a server's words in it.
            detail: match detail {
                Detail::Borrowed(_) => detail,
                Detail::Owned(_) => one_line(&check.redactions.blank(detail)).into(),
            },
            measurements: attempt.measurements,
        }
    }

    async fn attempt(&mut self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        let acquire = || {
            attempt
                .environment
                .budget
                .clone()
                .try_acquire_many_owned(self.prober.descriptors())
                .ok()
        };
        let Some(descriptors) = self.descriptors.take().or_else(acquire) else {
            let reason = "too many probes are under way for the limit on open files";
            return Err(ProbeError::Unmade(reason.into()));
        };

        let stopwatch = attempt.stopwatch.clone();
        let result = stopwatch.run(self.prober.probe(attempt)).await;
        self.descriptors = self.prober.holds_connection().then_some(descriptors);
        match result {
            Ok(Err(ProbeError::Failed(_))) if stopwatch.longest_delay() > MAX_SERVER_WAIT => {
                Err(ProbeError::Unmade("felis was paused".into()))
            }
            Ok(result) => result,
            Err(Expiry::Timeout) => Err(ProbeError::TimedOut),
            Err(Expiry::Starved) => Err(ProbeError::Unmade(format!(
                "felis itself was too slow while {}",
                attempt.doing
            ))),
        }
    }
}

fn judge(result: Result<Detail, ProbeError>, attempt: &Attempt) -> (Outcome, Detail) {
    let mut failure = match result {
        Ok(detail) => return (Outcome::Pass, detail),
        Err(ProbeError::Inconclusive(detail)) => return (Outcome::Unmade, detail.into()),
        Err(ProbeError::Unmade(reason)) => {
            return (Outcome::Unmade, format!("not probed: {reason}").into());
        }
        Err(ProbeError::Failed(detail)) => detail,
        Err(ProbeError::TimedOut) => {
            let timeout = attempt.check.timeout;
            let so_far = attempt.so_far.as_ref().map(|seen| format!("; {seen}"));
            format!(
                "timed out after {timeout:?} while {}{}",
                attempt.doing,
                so_far.unwrap_or_default()
            )
        }
    };
    if let Some(caveat) = attempt.caveat {
        failure.extend(["; ", caveat]);
    }
    (Outcome::Fail, failure.into())
}
