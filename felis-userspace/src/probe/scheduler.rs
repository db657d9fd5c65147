//! Runs each check on its interval: spread out, never overlapping itself, and not fooled by a pause of our own.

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
    sync::{Notify, mpsc, oneshot},
    task::AbortHandle,
};

use super::{Environment, Probe};
use crate::{
    config::{CheckType, Name},
    engine::{CheckId, Outcome, Report},
    sync::lock,
};

/// Waking this much later than asked means that this process was not running.
const STALL: Duration = Duration::from_millis(250);

/// A probe's result, with the identity of the check that produced it.
pub struct ProbeResult {
    pub vip: Name,
    pub id: CheckId,
    pub kind: CheckType,
    pub report: Report,
    /// Those who asked for this probe, to be answered once it has counted.
    pub askers: Vec<oneshot::Sender<Report>>,
}

pub struct Scheduler {
    shared: Arc<TaskContext>,
    tasks: HashMap<CheckId, (AbortHandle, Arc<Requests>)>,
    /// Every check's turns are counted from here.
    epoch: Instant,
    /// How many checks have been started.
    started: u64,
    /// Every check has its first turn within this time.
    opening: Duration,
}

struct TaskContext {
    environment: Arc<Environment>,
    results: mpsc::UnboundedSender<ProbeResult>,
    continued: Arc<AtomicBool>,
    pauses: AtomicU64,
}

#[derive(Default)]
struct Requests {
    askers: Mutex<Vec<oneshot::Sender<Report>>>,
    asked: Notify,
}

impl Scheduler {
    pub fn new(
        environment: Arc<Environment>,
    ) -> io::Result<(Self, mpsc::UnboundedReceiver<ProbeResult>)> {
        let (results, receiver) = mpsc::unbounded_channel();
        let continued = Arc::default();
        signal_hook::flag::register(libc::SIGCONT, Arc::clone(&continued))?;
        let shared = Arc::new(TaskContext {
            environment,
            results,
            continued,
            pauses: AtomicU64::new(0),
        });
        Ok((
            Self {
                shared,
                tasks: HashMap::new(),
                epoch: Instant::now(),
                started: 0,
                opening: Duration::ZERO,
            },
            receiver,
        ))
    }

    /// Says how many checks are about to start. A check with a long interval should not keep its VIP waiting for all
    /// of it, and thousands should not all start at once.
    pub fn expect(&mut self, checks: usize) {
        self.opening = Duration::from_micros(500).mul_f64(checks as f64);
    }

    pub fn start(&mut self, id: CheckId, vip: Name, probe: Probe) {
        let phase = phase(self.started);
        let interval = probe.check.interval;
        self.started += 1;
        let first = Instant::now() + interval.min(self.opening).mul_f64(phase);
        let grid = self.epoch + interval.mul_f64(phase);
        let catch_up = self.opening.max(Duration::from_secs(5)).mul_f64(phase);
        let requests = Arc::<Requests>::default();
        let task = Task {
            shared: self.shared.clone(),
            requests: requests.clone(),
            id,
            vip,
            probe,
            grid,
            catch_up,
        };
        self.tasks
            .insert(id, (tokio::spawn(task.run(first)).abort_handle(), requests));
    }

    /// Ends the check wherever it is, and closes its sockets.
    pub fn stop(&mut self, id: CheckId) {
        if let Some((task, _)) = self.tasks.remove(&id) {
            task.abort();
        }
    }

    /// Probes now or, if a probe is under way, right after it. The receiver fails if the check ends first.
    pub fn ask(&self, id: CheckId) -> oneshot::Receiver<Report> {
        let (asker, answer) = oneshot::channel();
        if let Some((_, requests)) = self.tasks.get(&id) {
            let mut askers = lock(&requests.askers);
            askers.retain(|asker| !asker.is_closed());
            askers.push(asker);
            requests.asked.notify_one();
        }
        answer
    }
}

/// Where in its interval the `number`th check has its turn, from 0 to 1.
///
/// Waking a processor with cold caches costs more than a probe does, so a few checks share each turn. They are dealt
/// out like cards, which gives the first few a turn each.
fn phase(number: u64) -> f64 {
    const HANDS: u64 = 8;
    const CHECKS_A_TURN: u64 = 5;
    let turn = number / (HANDS * CHECKS_A_TURN) * HANDS + number % HANDS;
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
    shared: Arc<TaskContext>,
    requests: Arc<Requests>,
    id: CheckId,
    vip: Name,
    probe: Probe,
    /// Its turns are at this time and at every interval after it.
    grid: Instant,
    /// The longest that it waits for a turn that it has missed.
    catch_up: Duration,
}

impl Task {
    async fn run(mut self, mut due: Instant) {
        let interval = self.probe.check.interval;
        let mut may_skip = true;
        loop {
            let pauses = self.shared.pauses();
            let was_asked = tokio::time::timeout_at(due.into(), self.requests.asked.notified())
                .await
                .is_ok();
            // After a pause every check is overdue. Each waits its turn, or all would go at once; but
            // only once, or an overloaded host would never probe.
            let late = due.elapsed();
            let was_paused =
                late > STALL || late > Duration::from_millis(2) && self.shared.pauses() != pauses;
            let skips = !was_asked && was_paused && may_skip;
            may_skip = !skips;
            if !skips {
                let askers = std::mem::take(&mut *lock(&self.requests.askers));
                if was_asked && askers.is_empty() {
                    continue;
                }
                let report = self.probe().await;
                let kind = self.probe.check.spec.kind();
                self.shared
                    .results
                    .send(ProbeResult {
                        vip: self.vip.clone(),
                        id: self.id,
                        kind,
                        report,
                        askers,
                    })
                    .ok();
            }
            if skips {
                due = self
                    .turn_after(Instant::now())
                    .min(Instant::now() + self.catch_up);
            } else if !was_asked {
                // Half an interval at least, also between the first turn and the grid.
                due = self.turn_after(Instant::now().max(due + interval / 2));
            }
        }
    }

    fn turn_after(&self, time: Instant) -> Instant {
        let Some(since) = time.checked_duration_since(self.grid) else {
            return self.grid;
        };
        let interval = self.probe.check.interval;
        let past_last_turn = u64::try_from(since.as_nanos() % interval.as_nanos()).unwrap_or(0);
        time + interval.saturating_sub(Duration::from_nanos(past_last_turn))
    }

    /// A probe that fails while felis itself is not running says nothing of the service.
    async fn probe(&mut self) -> Report {
        let pauses = self.shared.pauses();
        let timeout = self.probe.check.timeout;
        let report = self.probe.run(&self.shared.environment).await;
        if report.outcome == Outcome::Fail
            && (report.took > timeout + STALL || self.shared.pauses() != pauses)
        {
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
