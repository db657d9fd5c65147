//! The engine's decisions, carried out on the real node.

use std::{sync::Arc, time::Instant};

use ipnet::IpNet;

use super::{closings::Closings, notices, shared::Daemon, turn_recorder::TurnRecorder};
use crate::{
    config::{Check, Name, ProbeTargets, Route},
    dataplane::xdp::Gate,
    engine::{Actuators, CheckId, CheckRun, Claim, Job, Notice, VipStatus},
    host::ManagedAddress,
    probe::Scheduler,
    routing::bgp::Rib,
};

pub struct NodeActuators {
    pub daemon: Arc<Daemon>,
    /// The filter's drop flags. `None` without the filter.
    pub gate: Option<Gate>,
    pub closings: Closings,
    pub rib: Rib,
    pub scheduler: Scheduler,
    pub turn: TurnRecorder,
}

impl NodeActuators {
    /// Starts dropping for the prefixes whose withdrawal has been written since.
    pub fn close_behind_withdrawals(&mut self) {
        let Some(gate) = &mut self.gate else { return };
        let written = self.daemon.routes.withdrawals_written();
        let now = Instant::now();
        while let Some(prefix) = self.closings.pop_due(written, now) {
            gate.set(prefix, true);
            self.turn.filter(prefix, true);
        }
    }
}

impl Actuators for NodeActuators {
    fn set_dropping(&mut self, prefix: IpNet, dropping: bool) {
        let Some(gate) = &mut self.gate else { return };
        self.closings.cancel(prefix);
        if dropping && self.daemon.routes.withdrawals_written() < self.rib.last_withdrawal {
            self.closings
                .defer(prefix, self.rib.last_withdrawal, Instant::now());
        } else {
            gate.set(prefix, dropping);
            self.turn.filter(prefix, dropping);
        }
    }

    fn set_routes(&mut self, routes: Vec<(IpNet, Option<Arc<Route>>)>) {
        if !routes.is_empty() {
            self.rib.apply(routes);
            self.daemon.routes.publish(&self.rib);
        }
    }

    fn start_check(&mut self, id: CheckId, _: &Name, check: &Arc<Check>) {
        self.scheduler.start(id, check);
    }

    fn set_targets(&mut self, id: CheckId, check: &Arc<Check>, targets: Option<&ProbeTargets>) {
        self.scheduler.set_targets(id, check, targets);
    }

    fn stop_check(&mut self, id: CheckId) {
        self.scheduler.stop(id);
    }

    fn run_hook(&mut self, job: Arc<Job>) {
        self.daemon.hooks.start(job);
    }

    fn set_claim(&mut self, claim: Claim, is_held: bool) {
        match claim {
            Claim::Address(interface, address) => self
                .daemon
                .node
                .addresses
                .set_claim(ManagedAddress { interface, address }, is_held),
            Claim::File(path) => self.daemon.priority_files.set_claim(path, is_held),
        }
    }

    fn notify(&mut self, notice: Notice) {
        self.turn.notice(&notice);
        notices::record(notice, &self.daemon.status.events);
    }

    fn publish(&mut self, vips: Vec<(Name, Option<Arc<VipStatus>>)>) {
        self.daemon.node.engine.vips.post(vips);
    }

    fn publish_shared(&mut self, run: &CheckRun) {
        self.daemon.node.engine.vips.post_shared(run);
    }
}
