//! The engine's thread: feeds the engine, and carries out what it decides.

use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Instant};

use ipnet::IpNet;
use prometheus::Histogram;
use tokio::sync::{mpsc, oneshot};

use crate::{
    clock,
    clock::Heartbeat,
    config::{CheckType, Interface, Name},
    dataplane::xdp::Gate,
    engine::{Claim, Edit, Effect, Engine, Health, Outcome, VipState},
    probe::{Probe, ProbeResult, Scheduler},
    routing::bgp::{RouteChange, Routes},
    status::StatusStore,
    sync::Mailbox,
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
    pub store: Arc<StatusStore>,
    /// By type of check, once there has been one.
    pub durations: [Option<Histogram>; CheckType::ALL.len()],
}

pub type Errand = Box<dyn FnOnce(&mut Core) + Send>;

/// Runs short errands on the engine's thread, between check results.
#[derive(Clone)]
pub struct Handle(mpsc::UnboundedSender<Errand>);

pub struct Inputs {
    results: mpsc::UnboundedReceiver<ProbeResult>,
    errands: mpsc::UnboundedReceiver<Errand>,
}

pub fn channel(results: mpsc::UnboundedReceiver<ProbeResult>) -> (Handle, Inputs) {
    let (handle, errands) = mpsc::unbounded_channel();
    (Handle(handle), Inputs { results, errands })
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
        let mut ticker = Heartbeat::ticker();
        let mut results = Vec::new();
        loop {
            tokio::select! {
                _ = inputs.results.recv_many(&mut results, 64) => self.count(&mut results),
                Some(errand) = inputs.errands.recv() => errand(self),
                () = clock::sleep_until(self.engine.poll_timeout()) => {
                    self.engine.handle_timeout(Instant::now());
                    self.carry_out();
                }
                _ = ticker.tick() => self.store.heartbeats.engine.beat(),
                _ = &mut end => return,
            }
        }
    }

    fn count(&mut self, results: &mut Vec<ProbeResult>) {
        let mut answers = Vec::new();
        for ProbeResult {
            vip,
            id,
            kind,
            report,
            askers,
        } in results.drain(..)
        {
            let result = report.outcome.as_str();
            let detail = &report.detail;
            tracing::debug!(vip = &*vip, r#type = kind.as_str(), result, took = ?report.took, "probed: {detail}");
            if report.outcome != Outcome::Unmade {
                let create = || {
                    self.store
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
        let effects = self.engine.take_effects();
        self.steer(&effects);

        let mut touched = Vec::new();
        for effect in effects {
            match effect {
                Effect::Start { id, vip, check } => {
                    let built = probes
                        .iter()
                        .position(|probe| Arc::ptr_eq(&probe.check, &check));
                    let probe =
                        probes.swap_remove(built.expect("an edit brings a probe for each check"));
                    self.scheduler.start(id, vip, probe);
                }
                Effect::Stop(id) => self.scheduler.stop(id),
                Effect::Claim(claim) => self.claim(claim, true),
                Effect::Release(claim) => self.claim(claim, false),
                Effect::Transition {
                    vip,
                    from,
                    to,
                    reason,
                } => self.tell_of_transition(vip, from, to, &reason),
                Effect::Switched { vip, health } => self.tell_of_switch(vip, health),
                Effect::Touched(name) => {
                    touched.push((name.clone(), self.engine.vip(&name).cloned().map(Arc::new)))
                }
                Effect::Open(_) | Effect::Route(..) | Effect::Close(_) => {}
            }
        }
        self.store.changed_vips.post(touched);
    }

    /// Opens the filter before a route goes out, and closes it after the withdrawal is on its way.
    fn steer(&mut self, effects: &[Effect]) {
        let mut routes = Vec::new();
        let mut closing = Vec::new();
        for effect in effects {
            match effect {
                Effect::Route(prefix, route) => routes.push((*prefix, route.clone())),
                Effect::Close(prefix) => closing.push(*prefix),
                Effect::Open(prefix) => {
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

    fn tell_of_transition(&self, vip: Name, from: VipState, to: VipState, reason: &str) {
        let name = &*vip;
        let was = from.as_str();
        let now = to.as_str();
        if to == VipState::Announced {
            tracing::info!(vip = name, from = was, to = now, reason, "VIP {now}");
        } else {
            tracing::warn!(vip = name, from = was, to = now, reason, "VIP {now}");
        }
        self.store
            .events
            .record("transition", Some(vip), format!("{was} → {now}: {reason}"));
    }

    fn tell_of_switch(&self, vip: Name, health: Health) {
        tracing::info!(
            vip = &*vip,
            health = health.as_str(),
            "the new checks now govern"
        );
        self.store.events.record(
            "reload",
            Some(vip),
            format!("its new checks now govern: {}", health.as_str()),
        );
    }
}
