//! The engine itself: all the VIPs, and what bears on more than one of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    mem,
    path::PathBuf,
    sync::Arc,
    time::Instant,
};

use ipnet::IpNet;

use super::{
    actuators::{self, Actuators},
    claim::Claim,
    claim_holders::ClaimHolders,
    cluster_state::{ClusterState, EndpointState},
    command::{Command, Edit},
    drain::{Drain, Drains},
    effect::{Effect, Notice},
    health::{CheckId, CheckRun, Health},
    hooks::HookQueue,
    job::{Job, JobId},
    quorum::{self, Counts},
    report::Report,
    running_checks::RunningChecks,
    state::VipState,
    vip::{NodeConditions, VipStatus},
};
use crate::config::{Name, Vip};

/// The state machine of all the VIPs, without I/O or a clock.
///
/// Its driver repeats these steps:
///
/// 1. Give it commands with `handle`: check results first, so that a result from before an edit
///    does not count as one from after it.
/// 2. Give it `Command::Timeout` if the time from `next_timeout` has come.
/// 3. Call `carry_out`, which is when anything happens outside.
/// 4. Wait for a command, or until `next_timeout`.
#[derive(Default)]
pub struct Engine {
    pub(super) vips: BTreeMap<Name, VipStatus>,
    pub(super) conditions: NodeConditions,
    pub(super) claims: ClaimHolders,
    pub(super) running_checks: RunningChecks,
    pub(super) hooks: HookQueue,
    /// The VIPs that the command in hand has yet to update.
    stale: BTreeSet<Name>,
    /// The prefixes of the reload under way that are being served, until their VIPs are put.
    served: HashSet<IpNet>,
    /// Each VIP's next deadline, if it has one.
    pub(super) timers: BTreeSet<(Instant, Name)>,
    /// When to look whether each check's verdict has been renewed. A result does not move its
    /// entry.
    pub(super) expiries: BTreeSet<(Instant, CheckId)>,
    pub(super) effects: Vec<Effect>,
}

impl Engine {
    pub fn new(drains: Drains) -> Self {
        Self {
            conditions: NodeConditions {
                drains,
                ..NodeConditions::default()
            },
            ..Self::default()
        }
    }

    pub fn vip(&self, name: &str) -> Option<&VipStatus> {
        self.vips.get(name)
    }

    pub fn vips(&self) -> impl Iterator<Item = &VipStatus> {
        self.vips.values()
    }

    pub fn cluster(&self) -> &ClusterState {
        &self.conditions.cluster
    }

    /// The VIP that a running check belongs to, unless it is shared.
    pub fn owner_of(&self, check: CheckId) -> Option<&Name> {
        self.running_checks.owner_of(check)
    }

    pub fn run_of(&self, check: CheckId) -> Option<&CheckRun> {
        match self.owner_of(check) {
            Some(name) => self.vip(name)?.all_runs().find(|run| run.id == check),
            None => self.running_checks.shared_run(check),
        }
    }

    /// When to give `Command::Timeout`.
    pub fn next_timeout(&self) -> Option<Instant> {
        let of_vips = self.timers.first().map(|(at, _)| *at);
        let of_checks = self.expiries.first().map(|(at, _)| *at);
        of_vips.into_iter().chain(of_checks).min()
    }

    /// Decides. Nothing happens outside until `carry_out`, which can serve several commands at
    /// once.
    pub fn handle(&mut self, command: Command, now: Instant) {
        let earlier_effects = self.effects.len();
        match command {
            Command::Report { .. } | Command::Edit(_) if self.conditions.stopping => {}
            Command::Report { check, report } => self.record(check, report, now),
            Command::Edit(Edit::Inherit {
                prefix,
                cover,
                owner,
            }) => self.inherit(prefix, &cover, &owner),
            Command::Edit(Edit::Remove(name)) => self.remove(&name, now),
            Command::Edit(Edit::Rename { from, to }) => self.rename(&from, &to),
            Command::Edit(Edit::Trim(vip)) => self.trim(&vip, now),
            Command::Edit(Edit::Put {
                vip,
                priority_file_exists,
            }) => self.put(vip, priority_file_exists, now),
            Command::Drain { vip, drain } => self.set_drain(vip, drain),
            Command::Weight { vip, percent } => {
                self.conditions.drains.weights.set(vip.as_ref(), percent);
                self.stale.extend(self.one_or_all(vip));
            }
            Command::EndpointState {
                vip,
                endpoint_state,
            } => self.set_endpoint_state(vip, endpoint_state),
            Command::Cordon(cordon) => {
                self.conditions.cluster.cordon = cordon;
                self.stale.extend(self.vips.keys().cloned());
            }
            Command::Exclusion(reason) => {
                self.conditions.cluster.exclusion = reason;
                self.mark_services_stale();
            }
            Command::ProxyProblem(problem) => {
                self.conditions.cluster.proxy_problem = problem;
                self.mark_services_stale();
            }
            Command::PriorityFile { path, exists } => self.set_priority_file(path, exists),
            Command::MissingDefaultRoutes(families) => {
                if mem::replace(&mut self.conditions.lacks_default_route, families) != families {
                    self.stale.extend(self.vips.keys().cloned());
                }
            }
            Command::HasSession(has_session) => self.set_has_session(has_session, now),
            Command::HookEnded { job, error } => self.end_hook(job, error),
            Command::Timeout => self.fire_timers(now),
            Command::Stop => self.stop(now),
        }

        self.refresh_stale(now);
        self.hooks.dispatch(&mut self.effects);

        for effect in &self.effects[earlier_effects..] {
            match effect {
                Effect::Release(Claim::File(path)) => {
                    self.conditions.priority_files.remove(path);
                }
                Effect::Start { id, .. } => {
                    self.expiries
                        .insert((now + CheckRun::MIN_VERDICT_LIFETIME, *id));
                }
                _ => {}
            }
        }
    }

    pub fn carry_out(&mut self, actuators: &mut impl Actuators) {
        let effects = self.take_effects();
        actuators::carry_out(
            effects,
            |name| self.vips.get(name),
            &self.running_checks,
            actuators,
        );
    }

    pub(super) fn take_effects(&mut self) -> Vec<Effect> {
        mem::take(&mut self.effects)
    }

    fn record(&mut self, check: CheckId, report: Report, now: Instant) {
        if let Some(name) = self.running_checks.owner_of(check).cloned() {
            self.update(&name, now, |status, _, _| status.record(check, report, now));
        } else {
            let users = self
                .running_checks
                .record_shared(check, report, now, &mut self.effects);
            self.stale.extend(users);
        }
    }

    /// Updates the stale VIPs, and then those whose `vips` checks count them. Each is updated once,
    /// after all that it counts, so none passes through a state that does not last.
    fn refresh_stale(&mut self, now: Instant) {
        if self.stale.is_empty() {
            return;
        }
        for name in quorum::in_order_of_counting(&self.stale, &self.running_checks) {
            if self.stale.contains(&name)
                && let Some(status) = self.vips.get(&name)
            {
                let counts = Counts::of(status.all_runs().map(|run| &run.check), &self.vips, now);
                self.update(&name, now, |status, _, _| counts.apply_to(status));
            }
        }
        self.stale.clear();
    }

    fn end_hook(&mut self, id: JobId, error: Option<Arc<str>>) {
        let Some(Job { vip, .. }) = self.hooks.end(id) else {
            return;
        };
        if let Some(error) = error.clone() {
            self.effects.push(Effect::Notice(Notice::HookFailed {
                vip: vip.clone(),
                error,
            }));
        }
        if let Some(status) = self.vips.get_mut(&vip) {
            status.hook_record.get_or_insert_default().count(error);
            self.effects.push(Effect::Touched(vip));
        }
    }

    fn inherit(&mut self, prefix: IpNet, cover: &IpNet, owner: &Name) {
        if self.vips.get(owner).is_some_and(|vip| vip.serves(cover)) {
            self.served.insert(prefix);
            self.effects.push(Effect::Open(prefix));
        }
    }

    pub(super) fn put(&mut self, vip: Arc<Vip>, priority_file_exists: bool, now: Instant) {
        let name = vip.name.clone();
        // Until the update has shown which definitions stay, the VIP holds the old claims and the
        // new.
        let mut held = self
            .vips
            .get(&name)
            .map(VipStatus::claims)
            .unwrap_or_default();
        for claim in Claim::of(&vip) {
            if let Claim::File(path) = &claim
                && priority_file_exists
                && !self.claims.is_held(&claim)
            {
                self.conditions.priority_files.insert(path.clone());
            }
            self.claims.take(&claim, &name, &mut self.effects);
            held.insert(claim);
        }

        self.stale
            .extend(self.running_checks.counters_of(&name).cloned());
        let counts = Counts::of(vip.checks.iter(), &self.vips, now);
        let served = vip
            .prefixes
            .iter()
            .filter_map(|prefix| self.served.take(prefix))
            .collect();
        self.vips
            .entry(name.clone())
            .or_insert_with(|| VipStatus::new(vip.clone(), now));
        self.update(&name, now, |status, running_checks, effects| {
            status.redefine(vip, &served, running_checks, now, effects);
            counts.apply_to(status);
        });
        self.release_unneeded(&name, &held);
    }

    fn trim(&mut self, vip: &Vip, now: Instant) {
        self.update(&vip.name, now, |status, _, effects| {
            status.trim(&vip.prefixes, effects);
        });
    }

    fn rename(&mut self, from: &Name, to: &Name) {
        let Some(mut status) = self.vips.remove(from) else {
            return;
        };
        status.name = to.clone();
        self.conditions.drains.rename(from, to);
        if let Some(at) = status.deadline() {
            self.timers.remove(&(at, from.clone()));
            self.timers.insert((at, to.clone()));
        }
        for claim in &status.claims() {
            self.claims.take(claim, to, &mut self.effects);
            self.claims.release(claim, from, &mut self.effects);
        }
        for run in status.all_runs() {
            self.running_checks.rename(run.id, from, to);
        }
        self.hooks.rename(from, to);
        self.stale
            .extend(self.running_checks.counters_of(to).cloned());

        self.effects.push(Effect::Touched(from.clone()));
        self.vips.insert(to.clone(), status);
        self.stale.insert(to.clone());
    }

    pub(super) fn remove(&mut self, name: &Name, now: Instant) {
        let Some(mut status) = self.vips.remove(name) else {
            return;
        };
        let held = status.claims();
        if let Some(at) = status.deadline() {
            self.timers.remove(&(at, name.clone()));
        }
        status.trim(&[], &mut self.effects);
        status.stop_all(&mut self.running_checks, &mut self.effects);

        let from = status.state;
        if from != VipState::Withdrawn {
            let reason = if status.definition.is_service {
                "its Service is gone, or refused"
            } else {
                "removed from the file"
            };
            status.enter(VipState::Withdrawn, reason.into(), now, &mut self.effects);
            self.hooks.follow(&mut status, from, &mut self.effects);
        }
        self.release_unneeded(name, &held);
        self.effects.push(Effect::Touched(name.clone()));
    }

    fn one_or_all(&self, vip: Option<Name>) -> Vec<Name> {
        vip.map_or_else(|| self.vips.keys().cloned().collect(), |vip| vec![vip])
    }

    fn set_has_session(&mut self, has_session: bool, now: Instant) {
        let since = &mut self.conditions.has_session_since;
        *since = has_session.then(|| since.unwrap_or(now));
        let ramping = self.vips.values().filter(|vip| vip.ramp_step.is_some());
        self.stale.extend(ramping.map(|vip| vip.name.clone()));
    }

    fn set_drain(&mut self, vip: Option<Name>, drain: Option<Arc<Drain>>) {
        let is_lifted = drain.is_none();
        self.conditions.drains.set(vip.as_ref(), drain);
        for name in self.one_or_all(vip) {
            if let Some(hold) = self
                .vips
                .get_mut(&name)
                .and_then(|status| status.hold.as_mut())
            {
                hold.is_released |= is_lifted;
            }
            self.stale.insert(name);
        }
    }

    fn mark_services_stale(&mut self) {
        let services = self.conditions.cluster.endpoint_states.keys();
        self.stale.extend(services.cloned());
    }

    fn set_endpoint_state(&mut self, vip: Name, endpoint_state: Option<EndpointState>) {
        let endpoint_states = &mut self.conditions.cluster.endpoint_states;
        let may_share = |state: Option<&EndpointState>| state.is_some_and(|state| state.may_share);
        if may_share(endpoint_state.as_ref()) || may_share(endpoint_states.get(&vip)) {
            let shares = |status: &&VipStatus| {
                let mut sharers = status.latest().shared_with.iter();
                sharers.any(|(_, name)| *name == vip)
            };
            let sharing = self.vips.values().filter(shares);
            self.stale.extend(sharing.map(|status| status.name.clone()));
        }
        match endpoint_state {
            Some(endpoint_state) => endpoint_states.insert(vip.clone(), endpoint_state),
            None => endpoint_states.remove(&vip),
        };
        self.stale.insert(vip);
    }

    fn set_priority_file(&mut self, path: PathBuf, exists: bool) {
        let holders = self.claims.holders(&Claim::File(path.clone()));
        if holders.is_empty() {
            return;
        }
        let files = &mut self.conditions.priority_files;
        let is_news = if exists {
            files.insert(path)
        } else {
            files.remove(&path)
        };
        if is_news {
            self.stale.extend(holders);
        }
    }

    /// Ends the verdicts that no probe has renewed in time, whatever has kept the probes away.
    fn expire_verdicts(&mut self, now: Instant) {
        let mut expired = BTreeSet::new();
        while let Some(&(at, id)) = self.expiries.first()
            && at <= now
        {
            self.expiries.pop_first();
            let Some(run) = self.run_of(id) else { continue };
            let mut next_look = run.expires_at();
            if next_look <= now {
                if run.streak.health != Health::Unknown {
                    expired.insert((next_look, id, run.why_unrenewed()));
                }
                next_look = now + run.lifetime();
            }
            self.expiries.insert((next_look, id));
        }
        for (_, id, detail) in expired {
            self.record(id, Report::unmade(detail, now), now);
            self.refresh_stale(now);
        }
    }

    fn fire_timers(&mut self, now: Instant) {
        let due = self.timers.iter().take_while(|(at, _)| *at <= now);
        self.stale.extend(due.map(|(_, name)| name.clone()));
        self.refresh_stale(now);
        self.expire_verdicts(now);
    }

    fn stop(&mut self, now: Instant) {
        self.conditions.stopping = true;
        self.stale.extend(self.vips.keys().cloned());
        self.refresh_stale(now);
        self.running_checks.stop_every_probe(&mut self.effects);
        self.timers.clear();
        self.expiries.clear();
    }

    /// Applies `change` to a VIP, and then draws the consequences.
    fn update(
        &mut self,
        name: &Name,
        now: Instant,
        change: impl FnOnce(&mut VipStatus, &mut RunningChecks, &mut Vec<Effect>),
    ) {
        let Some(status) = self.vips.get_mut(name) else {
            return;
        };
        let old_deadline = status.deadline();
        let old_state = status.state;
        let old_verdict = status.counts_as_healthy();
        change(status, &mut self.running_checks, &mut self.effects);
        status.follow_endpoints(&self.conditions.cluster, now, &mut self.effects);
        for run in status.all_runs_mut().filter(|run| run.check.is_shared) {
            if let Some(original) = self.running_checks.shared_run(run.id) {
                run.catch_up_with(original);
            }
            run.give_up_if_overdue(now);
        }
        let replaced = status.promote(&mut self.running_checks, now, &mut self.effects);
        status.settle(&self.conditions, now, &mut self.effects);

        if status.state != old_state {
            self.hooks.follow(status, old_state, &mut self.effects);
        }
        if status.counts_as_healthy() != old_verdict {
            self.stale
                .extend(self.running_checks.counters_of(name).cloned());
        }

        let new_deadline = if self.conditions.stopping {
            None
        } else {
            status.deadline()
        };
        if new_deadline != old_deadline {
            if let Some(at) = old_deadline {
                self.timers.remove(&(at, name.clone()));
            }
            if let Some(at) = new_deadline {
                self.timers.insert((at, name.clone()));
            }
        }
        if let Some(replaced) = replaced {
            self.release_unneeded(name, &Claim::of(&replaced).into_iter().collect());
        }
        self.effects.push(Effect::Touched(name.clone()));
    }

    fn release_unneeded(&mut self, name: &Name, held: &BTreeSet<Claim>) {
        let needed = self
            .vips
            .get(name)
            .map(VipStatus::claims)
            .unwrap_or_default();
        for claim in held.difference(&needed) {
            self.claims.release(claim, name, &mut self.effects);
        }
    }
}
