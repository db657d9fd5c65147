//! Redefining a VIP, make before break: new checks run in shadow while the old definition governs.

use std::{collections::HashSet, mem, sync::Arc, time::Instant};

use ipnet::IpNet;

use super::{
    cohort::Cohort,
    effect::{Effect, Notice},
    health::{CheckId, CheckRun, Health},
    vip::{Shadow, VipStatus},
};
use crate::config::{Check, Vip};

impl VipStatus {
    /// Withdraws and forgets every prefix but `kept`.
    pub(super) fn trim(&mut self, kept: &[IpNet], effects: &mut Vec<Effect>) {
        let kept: HashSet<_> = kept.iter().collect();
        for cohort in &mut self.cohorts {
            cohort.retain(|prefix| kept.contains(prefix), effects);
        }
        self.cohorts.retain(|cohort| !cohort.prefixes.is_empty());
    }

    /// Takes a definition from the file. It is compared with the one that governs, and supersedes
    /// any in shadow.
    pub(super) fn redefine(
        &mut self,
        new: Arc<Vip>,
        last_check: &mut CheckId,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        self.trim(&new.prefixes, effects);
        self.add_prefixes(&new, effects);

        let mut superseded = self
            .shadow
            .take()
            .map(|shadow| shadow.runs)
            .unwrap_or_default();
        let mut runs = Vec::new();
        for check in &new.checks {
            if self.runs.iter().any(|run| run.check == *check) {
                continue;
            }
            if let Some(run) = take_run(&mut superseded, check) {
                runs.push(run);
                continue;
            }
            last_check.0 += 1;
            effects.push(Effect::Start {
                id: *last_check,
                vip: self.name.clone(),
                check: check.clone(),
            });
            runs.push(CheckRun::new(*last_check, check.clone(), now));
        }
        self.stop_runs(superseded, effects);

        let shadow = Shadow {
            definition: new,
            runs,
        };
        if shadow.runs.is_empty() || self.runs.is_empty() {
            self.switch_to(shadow, effects);
        } else {
            self.shadow = Some(Box::new(shadow));
        }
    }

    /// The prefixes that are new to the VIP become a cohort, which has yet to earn its route.
    fn add_prefixes(&mut self, new: &Vip, effects: &mut Vec<Effect>) {
        let known: HashSet<_> = self
            .cohorts
            .iter()
            .flat_map(|cohort| cohort.prefixes.iter())
            .collect();
        let joining: Arc<[IpNet]> = new
            .prefixes
            .iter()
            .filter(|prefix| !known.contains(prefix))
            .copied()
            .collect();
        if !joining.is_empty() {
            // Nearly every VIP only ever has one.
            self.cohorts.reserve_exact(1);
            let starts_closed = new.policy.drop_after.is_some();
            self.cohorts
                .push(Cohort::new(joining, starts_closed, effects));
        }
    }

    /// Switches to the definition in shadow if its checks have their verdicts. Returns the one that
    /// it replaces.
    pub(super) fn promote(&mut self, now: Instant, effects: &mut Vec<Effect>) -> Option<Arc<Vip>> {
        let mut shadow = self.shadow.take()?;
        for run in &mut shadow.runs {
            if run.deadline().is_some_and(|deadline| now >= deadline) {
                run.give_up();
            }
        }

        let verdict = shadow.definition.checks_policy.evaluate(&|at, negated| {
            let check = &shadow.definition.checks[at];
            let mut runs = self.runs.iter().chain(&shadow.runs);
            runs.find(|run| run.check == *check)?
                .streak
                .verdict(negated)
        });
        let has = |health| shadow.runs.iter().any(|run| run.streak.health == health);
        // A failure that no other check can outweigh does not wait for them.
        let has_failed = verdict == Some(false) && has(Health::Unhealthy);
        if has(Health::Unknown) && !has_failed {
            self.shadow = Some(shadow);
            return None;
        }

        effects.push(Effect::Notice(Notice::Switched {
            vip: self.name.clone(),
            health: Health::of(verdict),
        }));
        let replaced = self.definition.clone();
        self.switch_to(*shadow, effects);
        Some(replaced)
    }

    fn switch_to(&mut self, shadow: Shadow, effects: &mut Vec<Effect>) {
        let Shadow {
            definition,
            mut runs,
        } = shadow;
        runs.append(&mut self.runs);
        self.runs = definition
            .checks
            .iter()
            .filter_map(|check| take_run(&mut runs, check))
            .collect();
        self.runs.shrink_to_fit();
        self.stop_runs(runs, effects);
        for cohort in &mut self.cohorts {
            cohort.awaits_switch = false;
        }
        self.definition = definition;
    }

    /// Stops every check, in shadow or not.
    pub(super) fn stop_all(&mut self, effects: &mut Vec<Effect>) {
        let mut runs = mem::take(&mut self.runs);
        if let Some(shadow) = self.shadow.take() {
            runs.extend(shadow.runs);
        }
        self.stop_runs(runs, effects);
    }

    fn stop_runs(&mut self, runs: Vec<CheckRun>, effects: &mut Vec<Effect>) {
        for run in runs {
            for cohort in &mut self.cohorts {
                cohort.forget(run.id);
            }
            effects.push(Effect::Stop(run.id));
        }
    }
}

fn take_run(runs: &mut Vec<CheckRun>, check: &Arc<Check>) -> Option<CheckRun> {
    runs.iter()
        .position(|run| run.check == *check)
        .map(|at| runs.swap_remove(at))
}
