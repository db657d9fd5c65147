//! Runs each check on its interval: spread out, never overlapping itself, and not fooled by a pause
//! of our own.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, oneshot},
    task::AbortHandle,
};

use super::{
    builder::ProbeBuilder,
    environment::Environment,
    lanes::{Lanes, Slots},
    pace::Pace,
    results::{ProbeResult, ResultQueue},
    runner::Probe,
};
use crate::{
    config::{Check, ProbeTargets},
    engine::{CheckId, Outcome, Report},
    sync::lock,
};

/// A delay that means that this process was not running.
const STALL: Duration = Duration::from_millis(250);

/// Starts and stops checks from any thread. The probes themselves run in their lanes.
pub struct Scheduler {
    lanes: Arc<Lanes>,
    builder: ProbeBuilder,
    context: Arc<TaskContext>,
    checks: HashMap<CheckId, RunningCheck>,
    /// The checks that fail because their probe could not be built. Each reload tries again.
    unbuilt: HashMap<CheckId, Arc<Check>>,
    /// The time from which every check's turns are counted.
    epoch: Instant,
    /// How many checks have been started.
    started: u64,
    /// The next `expected` checks all have their first turn within this time.
    opening: Duration,
    expected: usize,
}

struct RunningCheck {
    task: AbortHandle,
    requests: Arc<Requests>,
}

struct TaskContext {
    environment: Arc<Environment>,
    results: Arc<ResultQueue>,
    pace: Arc<Pace>,
    /// Whether a SIGCONT has come since the last look.
    continued: Arc<AtomicBool>,
    pauses: AtomicU64,
}

/// Requests for a probe out of turn.
#[derive(Default)]
struct Requests {
    askers: Mutex<Vec<oneshot::Sender<Report>>>,
    asked: Notify,
}

impl Scheduler {
    pub fn new(
        lanes: Arc<Lanes>,
        pace: Arc<Pace>,
        environment: Arc<Environment>,
        results: Arc<ResultQueue>,
    ) -> io::Result<Self> {
        let continued = Arc::default();
        signal_hook::flag::register(libc::SIGCONT, Arc::clone(&continued))?;
        let context = TaskContext {
            environment,
            results,
            pace,
            continued,
            pauses: AtomicU64::new(0),
        };
        Ok(Self {
            lanes,
            builder: ProbeBuilder::default(),
            context: Arc::new(context),
            checks: HashMap::new(),
            unbuilt: HashMap::new(),
            epoch: Instant::now(),
            started: 0,
            opening: Duration::ZERO,
            expected: 0,
        })
    }

    /// Says how many checks are about to start, and gives the builder that has verified them. A check
    /// with a long interval should not keep its VIP waiting for all of it, and thousands should not all
    /// start at once.
    pub fn expect(&mut self, checks: usize, builder: ProbeBuilder) {
        self.builder = builder;
        for (id, check) in std::mem::take(&mut self.unbuilt) {
            self.stop(id);
            self.build_and_spawn(id, &check);
        }
        self.expected = checks;
        self.opening = Duration::from_micros(500).mul_f64(checks as f64);
    }

    /// Starts a check. Every one gets a probe, so none can keep a verdict for want of one. A check
    /// that follows endpoints waits for `set_targets`.
    pub fn start(&mut self, id: CheckId, check: &Arc<Check>) {
        if !check.follows_endpoints {
            self.build_and_spawn(id, check);
        }
    }

    pub fn set_targets(&mut self, id: CheckId, check: &Arc<Check>, targets: Option<&ProbeTargets>) {
        self.stop(id);
        match targets.map(|targets| check.at(targets)) {
            Some(Ok(aimed)) => self.build_and_spawn(id, &Arc::new(aimed)),
            Some(Err(reason)) => self.spawn(id, Probe::failing(check, reason)),
            None => {}
        }
    }

    fn build_and_spawn(&mut self, id: CheckId, check: &Arc<Check>) {
        match self.builder.build(check) {
            Ok(Some(probe)) => self.spawn(id, probe),
            Ok(None) => {}
            Err(error) => {
                self.unbuilt.insert(id, check.clone());
                self.spawn(id, Probe::failing(check, error.to_string()));
            }
        }
    }

    fn spawn(&mut self, id: CheckId, probe: Probe) {
        if self.expected == 0 {
            self.opening = Duration::ZERO;
        }
        self.expected = self.expected.saturating_sub(1);
        let phase = phase(self.started);
        self.started += 1;
        let interval = probe.check.interval;
        let first_turn = Instant::now() + interval.min(self.opening).mul_f64(phase);

        let requests = Arc::<Requests>::default();
        let lane = self.lanes.assign(probe.weight());
        let mut task = Task {
            slots: lane.slots,
            context: self.context.clone(),
            requests: requests.clone(),
            id,
            probe,
            grid: self.epoch + interval.mul_f64(phase),
            catch_up: self.opening.max(Duration::from_secs(5)).mul_f64(phase),
            last_outcome: Outcome::Unmade,
            repeats: 0,
        };
        let task = lane
            .runtime
            .spawn(async move { task.run(first_turn).await })
            .abort_handle();
        self.checks.insert(id, RunningCheck { task, requests });
    }

    /// Ends the check wherever it is, and closes its sockets.
    pub fn stop(&mut self, id: CheckId) {
        self.unbuilt.remove(&id);
        if let Some(check) = self.checks.remove(&id) {
            check.task.abort();
        }
        // As when the daemon stops, whose helpers should be gone before it is.
        if self.checks.is_empty() {
            self.context.environment.exec.dismiss_idle();
            self.context.environment.jq.pool.dismiss_idle();
        }
    }

    /// Probes now or, if a probe is under way, right after it. `asker` is dropped if the check ends
    /// first.
    pub fn ask(&self, id: CheckId, asker: oneshot::Sender<Report>) {
        let Some(RunningCheck { requests, .. }) = self.checks.get(&id) else {
            return;
        };
        let mut askers = lock(&requests.askers);
        askers.retain(|asker| !asker.is_closed());
        askers.push(asker);
        requests.asked.notify_one();
    }
}

/// Where in its interval the `number`th check has its turn, from 0 to 1.
///
/// Waking a processor with cold caches costs more than a probe does, so a few checks share each
/// turn. They are dealt out like cards, which gives the first few a turn each.
fn phase(number: u64) -> f64 {
    const HANDS: u64 = 8;
    const CHECKS_PER_TURN: u64 = 5;
    let turn = number / (HANDS * CHECKS_PER_TURN) * HANDS + number % HANDS;
    // Steps of the golden ratio spread any number of turns evenly.
    (turn as f64 * 0.618_033_988_749_895).fract()
}

impl TaskContext {
    /// How many times the process has been stopped and continued.
    fn pauses(&self) -> u64 {
        if self.continued.swap(false, Relaxed) {
            self.pauses.fetch_add(1, Relaxed) + 1
        } else {
            self.pauses.load(Relaxed)
        }
    }
}

struct Task {
    context: Arc<TaskContext>,
    requests: Arc<Requests>,
    slots: Slots,
    id: CheckId,
    probe: Probe,
    /// The time of one turn. The others are at every interval after it.
    grid: Instant,
    /// The longest that the check waits for a turn that it has missed.
    catch_up: Duration,
    last_outcome: Outcome,
    /// How many results in a row have had that outcome.
    repeats: u32,
}

impl Task {
    async fn run(&mut self, mut due: Instant) {
        let mut has_skipped = false;
        loop {
            let pauses = self.context.pauses();
            let was_asked = tokio::time::timeout_at(due.into(), self.requests.asked.notified())
                .await
                .is_ok();

            // After a pause every check is overdue. Each skips to its next turn, or all would go at
            // once. It does so only once, or an overloaded host would never probe.
            let late = due.elapsed();
            let was_paused =
                late > STALL || late > Duration::from_millis(2) && self.context.pauses() != pauses;
            has_skipped = was_paused && !was_asked && !has_skipped;
            if has_skipped {
                let now = Instant::now();
                due = self.turn_after(now).min(now + self.catch_up);
                continue;
            }

            let askers = std::mem::take(&mut *lock(&self.requests.askers));
            if was_asked && askers.is_empty() {
                continue;
            }
            // Boxed, so that a check that waits for its turn takes little memory.
            let report = Box::pin(self.probe()).await;
            self.deliver(report, askers);

            if !was_asked {
                // Half an interval at least, also between the first turn and the grid.
                let earliest = due + self.probe.check.interval / 2;
                let next = self.turn_after(earliest.max(Instant::now()));
                let lost = (next - self.turn_after(earliest)).as_nanos()
                    / self.probe.check.interval.as_nanos();
                self.context.pace.count(lost.try_into().unwrap_or(0));
                due = next;
            }
        }
    }

    fn deliver(&mut self, report: Report, askers: Vec<oneshot::Sender<Report>>) {
        if report.outcome != self.last_outcome {
            self.last_outcome = report.outcome;
            self.repeats = 0;
        }
        self.repeats = self.repeats.saturating_add(1);

        let check = &self.probe.check;
        let may_change_verdict = self.repeats <= check.rise.max(check.fall);
        let is_urgent = may_change_verdict || !askers.is_empty();
        let result = ProbeResult {
            check: self.id,
            kind: check.spec.kind(),
            report,
            askers,
        };
        self.context.results.push(result, is_urgent);
    }

    fn turn_after(&self, time: Instant) -> Instant {
        let Some(since) = time.checked_duration_since(self.grid) else {
            return self.grid;
        };
        let interval = self.probe.check.interval;
        let past_last_turn = u64::try_from(since.as_nanos() % interval.as_nanos()).unwrap_or(0);
        time + interval.saturating_sub(Duration::from_nanos(past_last_turn))
    }

    /// Probes once. A failure while felis itself was not running says nothing of the service.
    async fn probe(&mut self) -> Report {
        let is_suspect = self.last_outcome == Outcome::Fail && self.repeats < self.probe.check.fall;
        let slot = self.slots.take(is_suspect).await;

        let pauses = self.context.pauses();
        let report = self.probe.run(&self.context.environment, slot).await;
        if report.outcome == Outcome::Fail && self.context.pauses() != pauses {
            return Report {
                outcome: Outcome::Unmade,
                detail: "not probed: felis was paused".into(),
                ..report
            };
        }
        report
    }
}

#[test]
fn checks_spread_over_their_interval_a_few_to_a_turn() {
    for (checks, turns) in [(8, 8), (100, 24), (10_000, 2000)] {
        let mut phases: Vec<_> = (0..checks).map(phase).collect();
        phases.sort_by(f64::total_cmp);
        assert!(
            phases
                .chunk_by(|a, b| a.total_cmp(b).is_eq())
                .all(|sharers| sharers.len() <= 5)
        );
        phases.dedup();
        assert_eq!(phases.len(), turns);
        assert!(
            phases
                .windows(2)
                .all(|pair| (0.4..2.0).contains(&((pair[1] - pair[0]) * turns as f64)))
        );
    }
}
