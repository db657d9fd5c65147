//! Which checks run, and for which VIPs.
//!
//! A top-level check has one run here, and each VIP that uses it has a copy. A result that only
//! repeats its verdict is left out of the copies, so it costs the same however many there are.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use super::{
    effect::Effect,
    health::{CheckId, CheckRun, Health},
    report::Report,
};
use crate::config::{Check, Name};

#[derive(Default)]
pub(super) struct RunningChecks {
    pub last_id: CheckId,
    /// The VIP of each check that is not shared.
    owners: HashMap<CheckId, Name>,
    shared: HashMap<CheckId, SharedRun>,
    /// The runs of each top-level check. A name has several while a new definition is in shadow.
    shared_by_name: HashMap<Name, Vec<CheckId>>,
    /// For each VIP's name, the `vips` checks that count it.
    counters: HashMap<Name, BTreeSet<CheckId>>,
}

struct SharedRun {
    run: CheckRun,
    users: BTreeSet<Name>,
}

impl RunningChecks {
    pub fn next_id(&mut self) -> CheckId {
        self.last_id.0 += 1;
        self.last_id
    }

    /// Starts a check for a VIP, unless it is a shared one that runs already.
    pub fn start(
        &mut self,
        vip: &Name,
        check: &Arc<Check>,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) -> CheckRun {
        let namesakes = self.shared_by_name.get(&check.name).into_iter().flatten();
        let mut running = namesakes.filter_map(|id| Some(&self.shared.get(id)?.run));
        let run = running
            .find(|run| run.check == *check)
            .cloned()
            .unwrap_or_else(|| CheckRun::new(self.next_id(), check.clone(), now));
        self.add(vip, &run, effects);
        run
    }

    /// Like `start`, for a run that has its state already.
    pub fn add(&mut self, vip: &Name, run: &CheckRun, effects: &mut Vec<Effect>) {
        if let Some(shared) = self.shared.get_mut(&run.id) {
            shared.users.insert(vip.clone());
            return;
        }
        if run.check.is_shared {
            let shared = SharedRun {
                run: run.clone(),
                users: BTreeSet::from([vip.clone()]),
            };
            self.shared.insert(run.id, shared);
            self.shared_by_name
                .entry(run.check.name.clone())
                .or_default()
                .push(run.id);
        } else {
            self.owners.insert(run.id, vip.clone());
        }

        let counted = run.check.counted_vips();
        for name in counted {
            self.counters
                .entry(name.clone())
                .or_default()
                .insert(run.id);
        }
        if counted.is_empty() {
            effects.push(Effect::Start {
                id: run.id,
                vip: vip.clone(),
                check: run.check.clone(),
            });
        }
    }

    /// Stops a VIP's check, unless another VIP shares it.
    pub fn stop(&mut self, vip: &Name, run: &CheckRun, effects: &mut Vec<Effect>) {
        if let Some(shared) = self.shared.get_mut(&run.id) {
            shared.users.remove(vip);
            if !shared.users.is_empty() {
                return;
            }
            self.shared.remove(&run.id);
            if let Some(ids) = self.shared_by_name.get_mut(&run.check.name) {
                ids.retain(|id| *id != run.id);
                if ids.is_empty() {
                    self.shared_by_name.remove(&run.check.name);
                }
            }
        }
        self.owners.remove(&run.id);

        let counted = run.check.counted_vips();
        for name in counted {
            if let Some(ids) = self.counters.get_mut(name) {
                ids.remove(&run.id);
                if ids.is_empty() {
                    self.counters.remove(name);
                }
            }
        }
        if counted.is_empty() {
            effects.push(Effect::Stop(run.id));
        }
    }

    pub fn stop_every_probe(&self, effects: &mut Vec<Effect>) {
        let ids = self.owners.keys().chain(self.shared.keys());
        effects.extend(ids.copied().map(Effect::Stop));
    }

    pub fn rename(&mut self, id: CheckId, from: &Name, to: &Name) {
        if let Some(shared) = self.shared.get_mut(&id) {
            shared.users.remove(from);
            shared.users.insert(to.clone());
        } else {
            self.owners.insert(id, to.clone());
        }
    }

    /// The VIP that a check belongs to. `None` for a shared check.
    pub fn owner_of(&self, id: CheckId) -> Option<&Name> {
        self.owners.get(&id)
    }

    pub fn shared_run(&self, id: CheckId) -> Option<&CheckRun> {
        Some(&self.shared.get(&id)?.run)
    }

    /// Counts a shared check's result. Returns the VIPs to which that may be news.
    pub fn record_shared(
        &mut self,
        id: CheckId,
        report: Report,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) -> Vec<Name> {
        let Some(SharedRun { run, users }) = self.shared.get_mut(&id) else {
            return Vec::new();
        };
        let verdicts = |run: &CheckRun| {
            let values = [false, true].map(|negated| run.streak.verdict(negated));
            (values, run.is_wavering())
        };
        let before = verdicts(run);
        run.record(report, now);
        effects.push(Effect::Probed(id));

        // While there is no verdict, each turn bears on a shadow's deadline.
        if verdicts(run) != before || run.streak.health == Health::Unknown {
            users.iter().cloned().collect()
        } else {
            Vec::new()
        }
    }

    /// The VIPs with a `vips` check that counts this one.
    pub fn counters_of(&self, vip: &str) -> impl Iterator<Item = &Name> {
        let ids = self.counters.get(vip).into_iter().flatten();
        ids.filter_map(|id| self.owners.get(id))
    }
}
