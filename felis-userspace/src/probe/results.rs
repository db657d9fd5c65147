//! Results on their way to the engine's thread.

use std::sync::Mutex;

use tokio::sync::oneshot;

use crate::{
    config::CheckType,
    engine::{CheckId, Report},
    sync::lock,
};

pub struct ProbeResult {
    pub check: CheckId,
    pub kind: CheckType,
    pub report: Report,
    /// The clients that asked for this probe, to be answered once it has counted.
    pub askers: Vec<oneshot::Sender<Report>>,
}

/// The results that the engine has yet to take. Waking a thread costs more than most probes do. So
/// a result that only repeats a settled verdict waits here for the engine's next look, and any
/// other wakes the engine at once.
pub struct ResultQueue {
    results: Mutex<Vec<ProbeResult>>,
    wake_engine: Box<dyn Fn() + Send + Sync>,
}

impl ResultQueue {
    /// How many results may wait before the engine is woken, so that an urgent one is never behind
    /// more.
    const MAX_WAITING: usize = 16;

    pub fn new(wake_engine: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            results: Mutex::default(),
            wake_engine: Box::new(wake_engine),
        }
    }

    pub(super) fn push(&self, result: ProbeResult, is_urgent: bool) {
        let mut results = lock(&self.results);
        results.push(result);
        let has_filled_up = results.len() == Self::MAX_WAITING;
        drop(results);
        if is_urgent || has_filled_up {
            (self.wake_engine)();
        }
    }

    /// Takes the results, in the order in which they came.
    pub fn take(&self) -> Vec<ProbeResult> {
        std::mem::take(&mut lock(&self.results))
    }
}
