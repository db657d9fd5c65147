//! The engine's thread: feeds the engine, and carries out what it decides.

use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Instant};

use ipnet::IpNet;
use prometheus::Histogram;
use tokio::sync::{mpsc, oneshot};

use crate::{
    api::Board,
    bgp::{RouteChange, Routes},
    clock::{self, Pulse},
    config::{CheckType, Interface, Name},
    engine::{Claim, Edit, Engine, Health, Outcome, Output, State},
    probe::{Finding, Probe, Scheduler},
    sync::Mailbox,
    xdp::Gate,
};

/// What the engine wants of the host, and whether it still does.
#[derive(Default)]
pub struct Claims {
    pub addresses: Mailbox<(Interface, IpAddr), bool>,
    pub files: Mailbox<PathBuf, bool>,
}

pub struct Core {
    pub engine: Engine,
    pub scheduler: Scheduler,
    pub gate: Option<Gate>,
    pub routes: Arc<Routes>,
    pub claims: Arc<Claims>,
    pub board: Arc<Board>,
    /// By type of check, once there has been one.
    pub durations: [Option<Histogram>; CheckType::ALL.len()],
}

pub type Errand = Box<dyn FnOnce(&mut Core) + Send>;

/// Runs short errands on the engine's thread, between check results.
#[derive(Clone)]
pub struct Handle(mpsc::UnboundedSender<Errand>);

pub struct Inputs {
    findings: mpsc::UnboundedReceiver<Finding>,
    errands: mpsc::UnboundedReceiver<Errand>,
}

pub fn channel(findings: mpsc::UnboundedReceiver<Finding>) -> (Handle, Inputs) {
    let (handle, errands) = mpsc::unbounded_channel();
    (Handle(handle), Inputs { findings, errands })
}

impl Handle {
    /// The answer comes once the errand's consequences have been carried out.
    pub fn call<T: Send + 'static>(
        &self,
        errand: impl FnOnce(&mut Core) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        let errand = move |core: &mut Core| {
            let result = errand(core);
            core.carry_out();
            reply.send(result).ok();
        };
        self.0.send(Box::new(errand)).ok();
        answer
    }
}

impl Core {
    pub async fn run_until(&mut self, inputs: &mut Inputs, end: impl Future) {
        let mut end = std::pin::pin!(end);
        let mut ticker = Pulse::ticker();
        let mut findings = Vec::new();
        loop {
            tokio::select! {
                _ = inputs.findings.recv_many(&mut findings, 64) => self.count(&mut findings),
                Some(errand) = inputs.errands.recv() => errand(self),
                () = clock::sleep_until(self.engine.poll_timeout()) => {
                    self.engine.handle_timeout(Instant::now());
                    self.carry_out();
                }
                _ = ticker.tick() => self.board.pulses.engine.beat(),
                _ = &mut end => return,
            }
        }
    }

    fn count(&mut self, findings: &mut Vec<Finding>) {
        let mut answers = Vec::new();
        for Finding {
            vip,
            id,
            kind,
            report,
            askers,
        } in findings.drain(..)
        {
            let result = report.outcome.as_str();
            let detail = &report.detail;
            tracing::debug!(vip = &*vip, r#type = kind.as_str(), result, took = ?report.took, "probed: {detail}");
            if report.outcome != Outcome::Unmade {
                let create = || {
                    self.board
                        .check_durations
                        .with_label_values(&[kind.as_str()])
                };
                self.durations[kind as usize]
                    .get_or_insert_with(create)
                    .observe(report.took.as_secs_f64());
            }
            answers.extend(askers.into_iter().map(|asker| (asker, report.clone())));
            self.engine.handle_report(&vip, id, report, Instant::now());
        }
        self.carry_out();
        for (asker, report) in answers {
            drop(asker.send(report));
        }
    }

    /// Tells the engine which of these lower-priority files exist.
    pub fn note_files(&mut self, files: &[(PathBuf, bool)]) {
        for (path, exists) in files {
            self.engine.handle_file(path, *exists, Instant::now());
        }
    }

    /// Each edit comes with a probe for each check of its definition. Those that the engine does not start are dropped.
    pub fn edit(&mut self, edits: Vec<(Edit, Vec<Probe>)>) {
        let mut probes = Vec::new();
        for (edit, its_probes) in edits {
            self.engine.handle_edit(edit, Instant::now());
            probes.extend(its_probes);
        }
        self.carry_out_with(probes);
    }

    pub fn carry_out(&mut self) {
        self.carry_out_with(Vec::new());
    }

    /// Routes and the filter come first; telling people can wait for those.
    fn carry_out_with(&mut self, mut probes: Vec<Probe>) {
        let outputs = self.engine.take_outputs();
        self.steer(&outputs);

        let mut touched = Vec::new();
        for output in outputs {
            match output {
                Output::Start { id, vip, check } => {
                    let built = probes
                        .iter()
                        .position(|probe| Arc::ptr_eq(&probe.check, &check));
                    let probe =
                        probes.swap_remove(built.expect("an edit brings a probe for each check"));
                    self.scheduler.start(id, vip, probe);
                }
                Output::Stop(id) => self.scheduler.stop(id),
                Output::Claim(claim) => self.claim(claim, true),
                Output::Release(claim) => self.claim(claim, false),
                Output::Transition {
                    vip,
                    from,
                    to,
                    reason,
                } => self.tell_of_transition(vip, from, to, &reason),
                Output::Switched { vip, health } => self.tell_of_switch(vip, health),
                Output::Touched(name) => {
                    touched.push((name.clone(), self.engine.vip(&name).cloned().map(Arc::new)))
                }
                Output::Open(_) | Output::Route(..) | Output::Close(_) => {}
            }
        }
        self.board.changed_vips.post(touched);
    }

    /// Opens the filter before a route goes out, and closes it after the withdrawal is on its way.
    fn steer(&mut self, outputs: &[Output]) {
        let mut routes = Vec::new();
        let mut closing = Vec::new();
        for output in outputs {
            match output {
                Output::Route(prefix, route) => routes.push((*prefix, route.clone())),
                Output::Close(prefix) => closing.push(*prefix),
                Output::Open(prefix) => {
                    // One batch can hold a prefix's closing and then its opening.
                    if !closing.is_empty() {
                        self.post_then_close(
                            std::mem::take(&mut routes),
                            &std::mem::take(&mut closing),
                        );
                    }
                    self.set_closed(*prefix, false);
                }
                _ => {}
            }
        }
        self.post_then_close(routes, &closing);
    }

    fn post_then_close(&mut self, routes: Vec<RouteChange>, closing: &[IpNet]) {
        self.routes.post(routes);
        for prefix in closing {
            self.set_closed(*prefix, true);
        }
    }

    fn set_closed(&mut self, prefix: IpNet, closed: bool) {
        if let Some(gate) = &mut self.gate {
            gate.set(prefix, closed);
        }
    }

    fn claim(&self, claim: Claim, held: bool) {
        match claim {
            Claim::Address(interface, address) => self
                .claims
                .addresses
                .post(vec![((interface, address), held)]),
            Claim::File(path) => self.claims.files.post(vec![(path, held)]),
        }
    }

    fn tell_of_transition(&self, vip: Name, from: State, to: State, reason: &str) {
        let name = &*vip;
        let was = from.as_str();
        let now = to.as_str();
        if to == State::Announced {
            tracing::info!(vip = name, from = was, to = now, reason, "VIP {now}");
        } else {
            tracing::warn!(vip = name, from = was, to = now, reason, "VIP {now}");
        }
        self.board
            .events
            .record("transition", Some(vip), format!("{was} → {now}: {reason}"));
    }

    fn tell_of_switch(&self, vip: Name, health: Health) {
        tracing::info!(
            vip = &*vip,
            health = health.as_str(),
            "the new checks now govern"
        );
        self.board.events.record(
            "reload",
            Some(vip),
            format!("its new checks now govern: {}", health.as_str()),
        );
    }
}
