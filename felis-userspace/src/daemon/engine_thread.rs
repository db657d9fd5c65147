//! The engine's thread: feeds the engine, and acts on what it decides.

use std::{
    collections::BTreeSet,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;
use ipnet::IpNet;

use super::{
    actuators::NodeActuators, closings::Closings, shared::Daemon, turn_recorder::TurnRecorder,
};
use crate::{
    config::CheckType,
    dataplane::xdp::Gate,
    engine::{CheckId, Command, Engine, Outcome, Report, SavedEngine},
    host::threads::{self, ReservedThread},
    probe::{Environment, ProbeBuilder, ProbeResult, ResultQueue, Scheduler},
    reconcile::{EngineRequest, EngineSnapshot, QueuedRequest},
    routing::bgp::Rib,
    sync::lock,
};

/// The longest that a result waits which only repeats a settled verdict.
const COLLECTION_INTERVAL: Duration = Duration::from_millis(200);

/// A predecessor's engine, with what it was in the middle of.
pub struct InheritedEngine {
    pub engine: Engine,
    pub rib: Rib,
    /// The prefixes whose filter stays open until their withdrawals are written.
    pub closing: BTreeSet<IpNet>,
    /// A builder that has verified the engine's `check_count` checks.
    pub builder: ProbeBuilder,
    pub check_count: usize,
}

pub struct EngineThread {
    thread: ReservedThread,
    requests: mpsc::Receiver<QueuedRequest>,
    driver: Driver,
}

struct Driver {
    engine: Engine,
    node: NodeActuators,
    results: Arc<ResultQueue>,
    /// Whether results wait. They do while a predecessor's filter is on the links, since nothing
    /// could open that for a new route.
    holds_results: bool,
}

impl EngineThread {
    pub fn new(
        daemon: Arc<Daemon>,
        requests: mpsc::Receiver<QueuedRequest>,
        gate: Option<Gate>,
        environment: Arc<Environment>,
    ) -> Result<Self> {
        let results = Arc::new(ResultQueue::new(daemon.node.engine.waker()));
        let scheduler = Scheduler::new(
            daemon.node.lanes.clone(),
            daemon.pace.clone(),
            environment,
            results.clone(),
        )?;
        let driver = Driver {
            engine: Engine::new(daemon.node.drains.current()),
            node: NodeActuators {
                daemon,
                gate,
                closings: Closings::default(),
                rib: Rib::default(),
                scheduler,
                turn: TurnRecorder::default(),
            },
            results,
            holds_results: false,
        };
        Ok(Self {
            thread: ReservedThread::new("felis-engine")?,
            requests,
            driver,
        })
    }

    /// Carries on where a predecessor has stopped.
    pub fn resume(&mut self, inherited: InheritedEngine) {
        let Driver {
            engine,
            node,
            holds_results,
            ..
        } = &mut self.driver;
        *engine = inherited.engine;
        *holds_results = true;
        node.rib = inherited.rib;
        node.scheduler
            .expect(inherited.check_count, inherited.builder);
        engine.carry_out(node);

        for prefix in node.closings.prefixes().difference(&inherited.closing) {
            node.closings.cancel(*prefix);
            if let Some(gate) = &mut node.gate {
                gate.set(*prefix, true);
            }
        }
    }

    pub fn start(self) {
        self.thread.run(move || self.driver.run(&self.requests));
    }
}

impl Driver {
    fn run(mut self, requests: &mpsc::Receiver<QueuedRequest>) {
        threads::request_short_slices();
        let daemon = self.node.daemon.clone();
        let (lifecycle, telemetry) = (&daemon.node.lifecycle, &daemon.status.telemetry);
        while !lifecycle.is_replaced() {
            lifecycle.heartbeats.engine.beat();
            let until_timeout = self
                .engine
                .next_timeout()
                .map(|at| at.saturating_duration_since(Instant::now()));
            let timeout = until_timeout
                .unwrap_or(Duration::MAX)
                .min(COLLECTION_INTERVAL);
            let queued = match requests.recv_timeout(timeout) {
                Ok(queued) => Some(queued),
                Err(mpsc::RecvTimeoutError::Timeout) => None,
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            };

            self.node.turn.begin(telemetry);
            // Results first: one that came before an edit must not count as having come after it.
            self.count_results();
            self.node.close_behind_withdrawals();
            if self
                .engine
                .next_timeout()
                .is_some_and(|at| at <= Instant::now())
            {
                self.command(Command::Timeout);
            }
            if let Some(QueuedRequest { request, done }) = queued {
                let started = Instant::now();
                self.serve(request);
                if let Some(done) = done {
                    done.send(started.elapsed()).ok();
                }
            }
            self.node
                .turn
                .end(&self.engine, self.node.rib.version, telemetry);
        }
    }

    fn serve(&mut self, request: EngineRequest) {
        match request {
            EngineRequest::Command(command) => self.command(command),
            EngineRequest::Commands(commands) => {
                for command in commands {
                    self.engine.handle(command, Instant::now());
                }
                self.engine.carry_out(&mut self.node);
            }
            EngineRequest::ExpectChecks(count, builder) => {
                self.node.scheduler.expect(count, *builder);
            }
            EngineRequest::SwitchTable(staged) => {
                if let Some(gate) = &mut self.node.gate {
                    gate.commit(&staged);
                }
            }
            EngineRequest::Relabel(prefixes) => {
                if let Some(gate) = &mut self.node.gate {
                    gate.relabel(&prefixes);
                }
            }
            EngineRequest::ProbeNow { check, asker } => self.node.scheduler.ask(check, asker),
            EngineRequest::Pause { state, resume } => self.pause(&state, &resume),
            EngineRequest::CountResults => {
                self.holds_results = false;
                self.count_results();
            }
            EngineRequest::Wake => {}
        }
    }

    fn pause(&self, state: &mpsc::Sender<EngineSnapshot>, resume: &mpsc::Receiver<()>) {
        let snapshot = EngineSnapshot {
            engine: SavedEngine::of(&self.engine),
            closing: self.node.closings.prefixes(),
        };
        state.send(snapshot).ok();
        resume.recv().ok();
    }

    fn command(&mut self, command: Command) {
        self.engine.handle(command, Instant::now());
        self.engine.carry_out(&mut self.node);
    }

    fn count_results(&mut self) {
        if self.holds_results {
            return;
        }
        let mut answers = Vec::new();
        for ProbeResult {
            check,
            kind,
            report,
            askers,
        } in self.results.take()
        {
            self.observe(check, kind, &report);
            answers.extend(askers.into_iter().map(|asker| (asker, report.clone())));
            self.node
                .turn
                .result(check, report, &mut self.engine, |engine, report| {
                    engine.handle(Command::Report { check, report }, Instant::now());
                });
        }
        self.engine.carry_out(&mut self.node);

        for (asker, report) in answers {
            asker.send(report).ok();
        }
    }

    fn observe(&self, check: CheckId, kind: CheckType, report: &Report) {
        tracing::debug!(
            vip = self.engine.owner_of(check).map(|name| &**name),
            r#type = kind.as_str(),
            result = report.outcome.as_str(),
            took = ?report.took,
            "probed: {}",
            report.detail
        );
        if report.outcome != Outcome::Unmade {
            lock(&self.node.daemon.status.check_durations)
                .entry(kind.as_str())
                .or_default()
                .observe(report.took);
        }
    }
}
