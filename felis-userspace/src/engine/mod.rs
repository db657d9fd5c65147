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

use self::claim::Claims;
pub use self::{
    claim::Claim,
    cohort::Cohort,
    drain::{Drain, Drains},
    health::{CheckId, Facts, Health, Latency, Outcome, Report, Run},
    plan::{Edit, Plan},
    shadow::Shadow,
    vip::{State, VipStatus},
};
use crate::config::{Check, Name, Route, Vip};

/// A change of wanted state. They must be carried out in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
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
        from: State,
        to: State,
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
struct Surroundings {
    drains: Drains,
    /// The lower-priority files that exist.
    files: HashSet<PathBuf>,
    stopping: bool,
}

pub struct Engine {
    vips: BTreeMap<Name, VipStatus>,
    around: Surroundings,
    claims: Claims,
    timers: BTreeSet<(Instant, Name)>,
    last_id: CheckId,
    outputs: Vec<Output>,
}

impl Engine {
    pub fn new(drains: Drains) -> Self {
        Self {
            vips: BTreeMap::new(),
            around: Surroundings {
                drains,
                ..Surroundings::default()
            },
            claims: Claims::default(),
            timers: BTreeSet::new(),
            last_id: CheckId(0),
            outputs: Vec::new(),
        }
    }

    pub fn vip(&self, name: &str) -> Option<&VipStatus> {
        self.vips.get(name)
    }

    /// Takes what has come out since the last call.
    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    pub fn handle_report(&mut self, vip: &Name, id: CheckId, report: Report, now: Instant) {
        if !self.around.stopping {
            self.update(vip, now, |status, _, _| status.record(id, report, now));
        }
    }

    pub fn handle_edit(&mut self, edit: Edit, now: Instant) {
        match edit {
            _ if self.around.stopping => {}
            Edit::Remove(name) => self.remove(&name),
            Edit::Trim(vip) => self.update(&vip.name, now, |status, _, outputs| {
                status.trim(&vip.prefixes, outputs);
                true
            }),
            Edit::Put(vip) => self.put(vip, now),
        }
    }

    /// Sets or lifts a VIP's lock or, without one, the node's.
    pub fn handle_drain(&mut self, vip: Option<&Name>, drain: Option<Arc<Drain>>, now: Instant) {
        self.around.drains.set(vip, drain);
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
        let files = &mut self.around.files;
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
        self.around.stopping = true;
        self.revisit(self.vips.keys().cloned().collect(), now);
        let runs = self
            .vips
            .values()
            .flat_map(|vip| vip.runs.iter().chain(vip.shadow_runs()));
        self.outputs.extend(runs.map(|run| Output::Stop(run.id)));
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
        self.claims.exchange(&name, &old, &both, &mut self.outputs);
        self.vips
            .entry(name.clone())
            .or_insert_with(|| VipStatus::new(vip.clone(), now));
        self.update(&name, now, |status, ids, outputs| {
            status.redefine(vip, ids, now, outputs);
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
        status.trim(&[], &mut self.outputs);
        status.stop_all(&mut self.outputs);
        if status.state != State::Withdrawn {
            let reason = "removed from the file".into();
            self.outputs.push(Output::Transition {
                vip: name.clone(),
                from: status.state,
                to: State::Withdrawn,
                reason,
            });
        }
        self.release_unneeded(name, &held);
        self.outputs.push(Output::Touched(name.clone()));
    }

    fn release_unneeded(&mut self, name: &Name, held: &BTreeSet<Claim>) {
        let needed = self.vips.get(name).map(Claim::held_by).unwrap_or_default();
        self.claims.exchange(name, held, &needed, &mut self.outputs);
    }

    /// Lets `change` at a VIP and then, unless it says that nothing changed, draws the consequences.
    fn update(
        &mut self,
        name: &Name,
        now: Instant,
        change: impl FnOnce(&mut VipStatus, &mut CheckId, &mut Vec<Output>) -> bool,
    ) {
        let Some(status) = self.vips.get_mut(name) else {
            return;
        };
        let timer = status.deadline();
        if !change(status, &mut self.last_id, &mut self.outputs) {
            return;
        }
        let in_shadow = status
            .shadow
            .as_ref()
            .map(|shadow| [status.definition.clone(), shadow.definition.clone()]);
        status.promote(now, &mut self.outputs);
        status.settle(&self.around, now, &mut self.outputs);

        let next = status.deadline().filter(|_| !self.around.stopping);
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
        self.outputs.push(Output::Touched(name.clone()));
    }
}
