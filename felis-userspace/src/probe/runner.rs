//! Running one probe: the address guard, the budget of descriptors, and the timeout.

use std::{sync::Arc, time::Instant};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    environment::Environment,
    error::{Detail, ProbeError},
    prober::{Attempt, Prober},
};
use crate::{
    config::Check,
    engine::{Measurements, Outcome, Report},
    text::one_line,
};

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

    /// Probes once. The timeout covers everything.
    pub async fn run(&mut self, environment: &Arc<Environment>) -> Report {
        let started = Instant::now();
        let mut attempt = Attempt {
            environment: environment.clone(),
            deadline: started + self.check.timeout,
            doing: "probing",
            measurements: Measurements::default(),
            caveat: None,
            is_name_lookup: false,
        };

        let admitted = self
            .check
            .guard
            .as_ref()
            .map_or(Ok(()), |guard| environment.admit(guard));
        let (outcome, detail) = match admitted {
            Err(reason) => (Outcome::NoAddress, one_line(&reason).into()),
            Ok(()) => match self.attempt(&mut attempt).await {
                Ok(detail) => (Outcome::Pass, detail),
                Err(ProbeError::Failed(mut detail)) => {
                    if let Some(caveat) = attempt.caveat {
                        detail.extend(["; ", caveat]);
                    }
                    (Outcome::Fail, one_line(&detail).into())
                }
                Err(ProbeError::Inconclusive(detail)) => (Outcome::Unmade, detail.into()),
                Err(ProbeError::Unmade(detail)) => (
                    Outcome::Unmade,
                    one_line(&format!("not probed: {detail}")).into(),
                ),
            },
        };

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

        let deadline = attempt.deadline.into();
        let result = tokio::time::timeout_at(deadline, self.prober.probe(attempt)).await;
        self.descriptors = self.prober.holds_connection().then_some(descriptors);
        result.unwrap_or_else(|_| {
            let timeout = self.check.timeout;
            Err(ProbeError::Failed(format!(
                "timed out after {timeout:?} while {}",
                attempt.doing
            )))
        })
    }
}
