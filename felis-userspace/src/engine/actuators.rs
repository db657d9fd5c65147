//! Carrying effects out, in the order that keeps the promises.

use std::{mem, sync::Arc};

use ipnet::IpNet;

use super::{
    claim::Claim,
    effect::{Effect, Notice},
    health::{CheckId, CheckRun},
    job::Job,
    running_checks::RunningChecks,
    vip::VipStatus,
};
use crate::config::{Check, Name, ProbeTargets, Route};

/// What the engine acts on: the real node in the daemon, and a model of one in the simulation.
pub trait Actuators {
    /// Drops or passes a prefix's packets from now on.
    fn set_dropping(&mut self, prefix: IpNet, dropping: bool);

    /// Announces each prefix so or, with `None`, withdraws it.
    fn set_routes(&mut self, routes: Vec<(IpNet, Option<Arc<Route>>)>);

    fn start_check(&mut self, id: CheckId, vip: &Name, check: &Arc<Check>);

    /// Aims a check. One that follows a Service's endpoints probes only these, and nothing before
    /// it is given any.
    fn set_targets(&mut self, id: CheckId, check: &Arc<Check>, targets: Option<&ProbeTargets>);

    fn stop_check(&mut self, id: CheckId);

    /// Starts an `on_change` command. The engine waits for `Command::HookEnded` before it gives
    /// another job of that VIP.
    fn run_hook(&mut self, job: Arc<Job>);

    fn set_claim(&mut self, claim: Claim, is_held: bool);

    fn notify(&mut self, notice: Notice);

    /// The VIPs whose status is new, with `None` for those that are gone.
    fn publish(&mut self, vips: Vec<(Name, Option<Arc<VipStatus>>)>);

    /// A shared check's latest state, which the statuses of its VIPs may lack.
    fn publish_shared(&mut self, run: &CheckRun);
}

/// Carries out the effects. Routes and the filter come first, and everything else can wait for
/// those.
pub(super) fn carry_out<'a>(
    effects: Vec<Effect>,
    status_of: impl Fn(&Name) -> Option<&'a VipStatus>,
    running_checks: &RunningChecks,
    actuators: &mut impl Actuators,
) {
    steer(&effects, actuators);

    let mut touched = Vec::new();
    let mut probed = Vec::new();
    for effect in effects {
        match effect {
            Effect::Open(_) | Effect::Route(..) | Effect::Close(_) => {}
            Effect::Start { id, vip, check } => actuators.start_check(id, &vip, &check),
            Effect::Retarget { id, check, targets } => {
                actuators.set_targets(id, &check, targets.as_ref());
            }
            Effect::Stop(id) => actuators.stop_check(id),
            Effect::Probed(id) => probed.extend(running_checks.shared_run(id)),
            Effect::RunHook(job) => actuators.run_hook(job),
            Effect::Claim(claim) => actuators.set_claim(claim, true),
            Effect::Release(claim) => actuators.set_claim(claim, false),
            Effect::Notice(notice) => actuators.notify(notice),
            Effect::Touched(name) => {
                let status = status_of(&name).cloned().map(Arc::new);
                touched.push((name, status));
            }
        }
    }
    actuators.publish(touched);
    for run in probed {
        actuators.publish_shared(run);
    }
}

/// Opens the filter before a route goes out, and closes it after the withdrawal is on its way.
/// Routes go out together where they can, so that they share UPDATEs.
fn steer(effects: &[Effect], actuators: &mut impl Actuators) {
    let mut batch = Batch::default();
    for effect in effects {
        match effect {
            Effect::Route(prefix, route) => batch.routes.push((*prefix, route.clone())),
            Effect::Close(prefix) => batch.closing.push(*prefix),
            Effect::Open(prefix) => {
                // The batch may hold this very prefix's closing, which must not come after its
                // opening.
                if !batch.closing.is_empty() {
                    mem::take(&mut batch).send(actuators);
                }
                actuators.set_dropping(*prefix, false);
            }
            _ => {}
        }
    }
    batch.send(actuators);
}

#[derive(Default)]
struct Batch {
    routes: Vec<(IpNet, Option<Arc<Route>>)>,
    closing: Vec<IpNet>,
}

impl Batch {
    fn send(self, actuators: &mut impl Actuators) {
        actuators.set_routes(self.routes);
        for prefix in self.closing {
            actuators.set_dropping(prefix, true);
        }
    }
}
