//! The engine's thread: feeds the engine, and carries out what it decides.

use std::{path::PathBuf, sync::Arc, time::Instant};

use anyhow::Result;
use prometheus::Histogram;
use tokio::sync::{mpsc, oneshot};

use crate::{
    api::Board,
    bgp::Routes,
    clock::{self, Pulse},
    config::{CheckType, Interface, Name},
    engine::{Claim, Edit, Engine, Outcome, Output, State},
    mailbox::Mailbox,
    probe::{Finding, Probe, Scheduler},
    xdp::Gate,
};

/// What the engine wants of the host, and whether it still does.
#[derive(Default)]
pub struct Claims {
    pub addresses: Mailbox<(Interface, std::net::IpAddr), bool>,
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

type Errand = Box<dyn FnOnce(&mut Core) -> Result<()> + Send>;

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
    /// The answer comes once the errand's consequences have been carried out. An error ends the daemon.
    pub fn call<T: Send + 'static>(
        &self,
        errand: impl FnOnce(&mut Core) -> Result<T> + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        let errand = move |core: &mut Core| {
            let result = errand(core)?;
            core.carry_out(&mut Vec::new())?;
            reply.send(result).ok();
            Ok(())
        };
        self.0.send(Box::new(errand)).ok();
        answer
    }
}

impl Core {
    /// Runs until `end`. It fails only if the filter cannot be written, and then must not go on announcing.
    pub async fn run_until(&mut self, inputs: &mut Inputs, end: impl Future) -> Result<()> {
        let (mut end, mut ticker) = (std::pin::pin!(end), Pulse::ticker());
        let mut findings = Vec::new();
        loop {
            tokio::select! {
                _ = inputs.findings.recv_many(&mut findings, 64) => self.count(&mut findings)?,
                Some(errand) = inputs.errands.recv() => errand(self)?,
                () = clock::sleep_until(self.engine.poll_timeout()) => {
                    self.engine.handle_timeout(Instant::now());
                    self.carry_out(&mut Vec::new())?;
                }
                _ = ticker.tick() => self.board.pulses.engine.beat(),
                _ = &mut end => return Ok(()),
            }
        }
    }

    fn count(&mut self, findings: &mut Vec<Finding>) -> Result<()> {
        let mut answers = Vec::new();
        for Finding { vip, id, kind, report, askers } in findings.drain(..) {
            let (result, detail) = (report.outcome.as_str(), &report.detail);
            tracing::debug!(vip = &*vip, r#type = kind.as_str(), result, took = ?report.took, "probed: {detail}");
            if report.outcome != Outcome::Unmade {
                let create = || self.board.check_durations.with_label_values(&[kind.as_str()]);
                self.durations[kind as usize].get_or_insert_with(create).observe(report.took.as_secs_f64());
            }
            answers.extend(askers.into_iter().map(|asker| (asker, report.clone())));
            self.engine.handle_report(&vip, id, report, Instant::now());
        }
        self.carry_out(&mut Vec::new())?;
        for (asker, report) in answers {
            drop(asker.send(report));
        }
        Ok(())
    }

    /// `probes` has one for each check of the edit's definition. Those that the engine does not start are dropped.
    pub fn edit(&mut self, edit: Edit, mut probes: Vec<Probe>) -> Result<()> {
        self.engine.handle_edit(edit, Instant::now());
        self.carry_out(&mut probes)
    }

    /// Routes and the filter come first; telling people can wait for those.
    pub fn carry_out(&mut self, probes: &mut Vec<Probe>) -> Result<()> {
        let (mut routes, mut closing, mut rest) = (Vec::new(), Vec::new(), Vec::new());
        for output in self.engine.take_outputs() {
            match output {
                Output::Route(prefix, route) => routes.push((prefix, route)),
                Output::Close(prefix) => closing.push(prefix),
                Output::Open(prefix) => {
                    // One batch can hold a prefix's closing and then its opening.
                    self.close(&mut routes, &mut closing)?;
                    self.gate.as_mut().map_or(Ok(()), |gate| gate.set(prefix, false))?;
                }
                other => rest.push(other),
            }
        }
        self.close(&mut routes, &mut closing)?;
        self.routes.post(routes);

        let mut touched = Vec::new();
        for output in rest {
            match output {
                Output::Start { id, vip, check } => {
                    let built = probes.iter().position(|probe| Arc::ptr_eq(&probe.check, &check));
                    self.scheduler.start(
                        id,
                        vip,
                        probes.swap_remove(built.expect("an edit brings a probe for each check")),
                    );
                }
                Output::Stop(id) => self.scheduler.stop(id),
                Output::Claim(claim) => self.claim(claim, true),
                Output::Release(claim) => self.claim(claim, false),
                Output::Transition { vip, from, to, reason } => self.tell_of_transition(vip, from, to, &reason),
                Output::Switched { vip, health } => {
                    tracing::info!(vip = &*vip, health = health.as_str(), "the new checks now govern");
                    self.board.events.record(
                        "reload",
                        Some(vip),
                        format!("its new checks now govern: {}", health.as_str()),
                    );
                }
                Output::Touched(name) => touched.push((name.clone(), self.engine.vip(&name).cloned().map(Arc::new))),
                Output::Open(_) | Output::Route(..) | Output::Close(_) => {}
            }
        }
        self.board.changed_vips.post(touched);
        Ok(())
    }

    /// Closes prefixes, after sending their withdrawals on their way.
    fn close(&mut self, routes: &mut Vec<crate::bgp::RouteChange>, closing: &mut Vec<ipnet::IpNet>) -> Result<()> {
        if !closing.is_empty() {
            self.routes.post(std::mem::take(routes));
        }
        closing.drain(..).try_for_each(|prefix| self.gate.as_mut().map_or(Ok(()), |gate| gate.set(prefix, true)))
    }

    fn claim(&self, claim: Claim, held: bool) {
        match claim {
            Claim::Address(interface, address) => self.claims.addresses.post(vec![((interface, address), held)]),
            Claim::File(path) => self.claims.files.post(vec![(path, held)]),
        }
    }

    fn tell_of_transition(&self, vip: Name, from: State, to: State, reason: &str) {
        let (name, was, now) = (&*vip, from.as_str(), to.as_str());
        if to == State::Announced {
            tracing::info!(vip = name, from = was, to = now, reason, "VIP {now}");
        } else {
            tracing::warn!(vip = name, from = was, to = now, reason, "VIP {now}");
        }
        self.board.events.record("transition", Some(vip), format!("{was} → {now}: {reason}"));
    }
}
