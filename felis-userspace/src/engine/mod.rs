//! Decides, and does no I/O: events and the time go in, changes of wanted state come out.
//!
//! An event costs what it touches. Only draining the whole node and stopping visit every VIP.

mod claim;
mod cohort;
mod drain;
mod health;
mod plan;
mod shadow;
#[cfg(test)]
mod tests;
mod vip;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use ipnet::IpNet;

use self::claim::ClaimHolders;
pub use self::{
    claim::Claim,
    cohort::Cohort,
    drain::{Drain, Drains},
    health::{CheckId, CheckRun, Health, Latency, Measurements, Outcome, Report},
    plan::{Edit, Plan},
    shadow::Shadow,
    vip::{VipState, VipStatus},
};
use crate::config::{Check, Name, Route, Vip};

/// A change of wanted state. They must be carried out in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Pass this prefix's packets.
    Open(IpNet),
    /// Announce the prefix so or, with `None`, withdraw it.
    Route(IpNet, Option<Arc<Route>>),
    /// Drop this prefix's packets.
    Close(IpNet),
    Start {
        id: CheckId,
        vip: Name,
        check: Arc<Check>,
    },
    Stop(CheckId),
    Claim(Claim),
    Release(Claim),
    Transition {
        vip: Name,
        from: VipState,
        to: VipState,
        reason: Arc<str>,
    },
    /// A definition has come out of shadow.
    Switched {
        vip: Name,
        health: Health,
    },
    /// The VIP's status is new, or the VIP is gone.
    Touched(Name),
}

/// What bears on every VIP.
#[derive(Default)]
struct NodeConditions {
    drains: Drains,
    /// The lower-priority files that exist.
    files: HashSet<PathBuf>,
    stopping: bool,
}

pub struct Engine {
    vips: BTreeMap<Name, VipStatus>,
    conditions: NodeConditions,
    claims: ClaimHolders,
    timers: BTreeSet<(Instant, Name)>,
    last_id: CheckId,
    effects: Vec<Effect>,
}

impl Engine {
    pub fn new(drains: Drains) -> Self {
        Self {
            vips: BTreeMap::new(),
            conditions: NodeConditions {
                drains,
                ..NodeConditions::default()
            },
            claims: ClaimHolders::default(),
            timers: BTreeSet::new(),
            last_id: CheckId(0),
            effects: Vec::new(),
        }
    }

    pub fn vip(&self, name: &str) -> Option<&VipStatus> {
        self.vips.get(name)
    }

    /// Takes what has come out since the last call.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub fn handle_report(&mut self, vip: &Name, id: CheckId, report: Report, now: Instant) {
        if !self.conditions.stopping {
            self.update(vip, now, |status, _, _| status.record(id, report, now));
        }
    }

    pub fn handle_edit(&mut self, edit: Edit, now: Instant) {
        match edit {
            _ if self.conditions.stopping => {}
            Edit::Remove(name) => self.remove(&name),
            Edit::Trim(vip) => self.update(&vip.name, now, |status, _, effects| {
                status.trim(&vip.prefixes, effects);
                true
            }),
            Edit::Put(vip) => self.put(vip, now),
        }
    }

    /// Sets or lifts a VIP's lock or, without one, the node's.
    pub fn handle_drain(&mut self, vip: Option<&Name>, drain: Option<Arc<Drain>>, now: Instant) {
        self.conditions.drains.set(vip, drain);
        self.revisit(
            vip.map_or_else(
                || self.vips.keys().cloned().collect(),
                |vip| vec![vip.clone()],
            ),
            now,
        );
    }

    /// A lower-priority file is there, or is not. It may be reported before any VIP claims it.
    pub fn handle_file(&mut self, path: &Path, exists: bool, now: Instant) {
        let files = &mut self.conditions.files;
        let is_news = if exists {
            files.insert(path.to_owned())
        } else {
            files.remove(path)
        };
        if is_news {
            self.revisit(self.claims.holders(&Claim::File(path.to_owned())), now);
        }
    }

    /// Withdraws everything for good, and closes no more of the filter.
    pub fn handle_stop(&mut self, now: Instant) {
        self.conditions.stopping = true;
        self.revisit(self.vips.keys().cloned().collect(), now);
        let runs = self
            .vips
            .values()
            .flat_map(|vip| vip.runs.iter().chain(vip.shadow_runs()));
        self.effects.extend(runs.map(|run| Effect::Stop(run.id)));
        self.timers.clear();
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        let due = self.timers.iter().take_while(|(at, _)| *at <= now);
        self.revisit(due.map(|(_, name)| name.clone()).collect(), now);
    }

    fn revisit(&mut self, names: Vec<Name>, now: Instant) {
        for name in names {
            self.update(&name, now, |_, _, _| true);
        }
    }

    fn put(&mut self, vip: Arc<Vip>, now: Instant) {
        let name = vip.name.clone();
        let old = self.vips.get(&name).map(Claim::held_by).unwrap_or_default();
        // Until `update` has seen what is still needed, the VIP holds both the old claims and the new.
        let both = old.iter().cloned().chain(Claim::of(&vip)).collect();
        self.claims.exchange(&name, &old, &both, &mut self.effects);
        self.vips
            .entry(name.clone())
            .or_insert_with(|| VipStatus::new(vip.clone(), now));
        self.update(&name, now, |status, ids, effects| {
            status.redefine(vip, ids, now, effects);
            true
        });
        self.release_unneeded(&name, &both);
    }

    fn remove(&mut self, name: &Name) {
        let Some(mut status) = self.vips.remove(name) else {
            return;
        };
        let held = Claim::held_by(&status);
        if let Some(at) = status.deadline() {
            self.timers.remove(&(at, name.clone()));
        }
        status.trim(&[], &mut self.effects);
        status.stop_all(&mut self.effects);
        if status.state != VipState::Withdrawn {
            let reason = "removed from the file".into();
            self.effects.push(Effect::Transition {
                vip: name.clone(),
                from: status.state,
                to: VipState::Withdrawn,
                reason,
            });
        }
        self.release_unneeded(name, &held);
        self.effects.push(Effect::Touched(name.clone()));
    }

    fn release_unneeded(&mut self, name: &Name, held: &BTreeSet<Claim>) {
        let needed = self.vips.get(name).map(Claim::held_by).unwrap_or_default();
        self.claims.exchange(name, held, &needed, &mut self.effects);
    }

    /// Lets `change` at a VIP and then, unless it says that nothing changed, draws the consequences.
    fn update(
        &mut self,
        name: &Name,
        now: Instant,
        change: impl FnOnce(&mut VipStatus, &mut CheckId, &mut Vec<Effect>) -> bool,
    ) {
        let Some(status) = self.vips.get_mut(name) else {
            return;
        };
        let timer = status.deadline();
        if !change(status, &mut self.last_id, &mut self.effects) {
            return;
        }
        let in_shadow = status
            .shadow
            .as_ref()
            .map(|shadow| [status.definition.clone(), shadow.definition.clone()]);
        status.promote(now, &mut self.effects);
        status.settle(&self.conditions, now, &mut self.effects);

        let next = status.deadline().filter(|_| !self.conditions.stopping);
        let switched = status.shadow.is_none();
        if next != timer {
            if let Some(at) = timer {
                self.timers.remove(&(at, name.clone()));
            }
            self.timers.extend(next.map(|at| (at, name.clone())));
        }
        if let Some(definitions) = in_shadow.filter(|_| switched) {
            self.release_unneeded(
                name,
                &definitions.iter().flat_map(|vip| Claim::of(vip)).collect(),
            );
        }
        self.effects.push(Effect::Touched(name.clone()));
    }
}
