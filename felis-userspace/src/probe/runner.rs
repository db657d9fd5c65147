//! Running one probe: the address guard, the budget of descriptors, and the timeout.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    environment::Environment,
    error::{Detail, ProbeError},
    prober::{Attempt, Prober, Weight},
    stopwatch::{Expiry, Stopwatch},
};
use crate::{
    config::Check,
    engine::{Measurements, Outcome, Report},
    text::one_line,
};

/// A server that is kept waiting this long may hang up, through no fault of its own.
const SERVERS_PATIENCE: Duration = Duration::from_secs(2);

pub struct Probe {
    pub check: Arc<Check>,
    prober: Box<dyn Prober>,
    /// Those of a connection that is being kept.
    descriptors: Option<OwnedSemaphorePermit>,
}

impl Probe {
    pub(super) fn new(check: Arc<Check>, prober: Box<dyn Prober>) -> Self {
        Self {
            check,
            prober,
            descriptors: None,
        }
    }

    pub(super) fn weight(&self) -> Weight {
        self.prober.weight()
    }

    /// Probes once. It holds `slot` for as long as it has work to do.
    pub async fn run(
        &mut self,
        environment: &Arc<Environment>,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Report {
        let started = Instant::now();
        let mut attempt = Attempt {
            environment: environment.clone(),
            stopwatch: Stopwatch::new(self.check.timeout, slot),
            doing: "probing",
            measurements: Measurements::default(),
            caveat: None,
            is_name_lookup: false,
            is_local: false,
        };

        let admitted = self
            .check
            .guard
            .as_ref()
            .map_or(Ok(()), |guard| environment.admit(guard));
        let (outcome, detail) = if let Err(reason) = admitted {
            (Outcome::NoAddress, one_line(&reason).into())
        } else {
            let result = self.attempt(&mut attempt).await;
            self.judge(result, &attempt)
        };
        // A kept connection may hold on to the stopwatch.
        attempt.stopwatch.give_up_slot();

        let finished_at = Instant::now();
        Report {
            outcome,
            detail,
            finished_at,
            took: finished_at - started,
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
            Ok(Err(ProbeError::Failed(_))) if stopwatch.longest_delay() > SERVERS_PATIENCE => {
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

    fn judge(&self, result: Result<Detail, ProbeError>, attempt: &Attempt) -> (Outcome, Detail) {
        let mut failure = match result {
            Ok(detail) => return (Outcome::Pass, detail),
            Err(ProbeError::Inconclusive(detail)) => return (Outcome::Unmade, detail.into()),
            Err(ProbeError::Unmade(reason)) => {
                return (
                    Outcome::Unmade,
                    one_line(&format!("not probed: {reason}")).into(),
                );
            }
            Err(ProbeError::Failed(detail)) => detail,
            Err(ProbeError::TimedOut) => format!(
                "timed out after {:?} while {}",
                self.check.timeout, attempt.doing
            ),
        };
        if let Some(caveat) = attempt.caveat {
            failure.extend(["; ", caveat]);
        }
        (Outcome::Fail, one_line(&failure).into())
    }
}
