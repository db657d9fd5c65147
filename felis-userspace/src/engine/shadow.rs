//! Redefining a VIP, make before break: new checks run in shadow while the old definition governs.

use std::{collections::HashSet, mem, sync::Arc, time::Instant};

use ipnet::IpNet;

use super::{CheckId, CheckRun, Cohort, Effect, Health, VipStatus};
use crate::config::{Check, Vip};

/// A definition that waits for its checks' verdicts.
#[derive(Clone, Debug)]
pub struct Shadow {
    pub definition: Arc<Vip>,
    /// Only the checks that the governing definition lacks.
    pub runs: Vec<CheckRun>,
}

impl VipStatus {
    /// Withdraws and forgets every prefix but `kept`.
    pub(super) fn trim(&mut self, kept: &[IpNet], effects: &mut Vec<Effect>) {
        let kept: HashSet<_> = kept.iter().collect();
        for cohort in &mut self.cohorts {
            cohort.retain(|prefix| kept.contains(prefix), effects);
        }
        self.cohorts.retain(|cohort| !cohort.prefixes.is_empty());
    }

    /// Takes a definition from the file. It is compared with the one that governs, and supersedes any in shadow.
    pub(super) fn redefine(
        &mut self,
        new: Arc<Vip>,
        ids: &mut CheckId,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        self.trim(&new.prefixes, effects);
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
            self.cohorts.push(Cohort::new(
                joining,
                new.policy.drop_after.is_some(),
                effects,
            ));
        }

        let mut superseded = self
            .shadow
            .take()
            .map(|shadow| shadow.runs)
            .unwrap_or_default();
        let unproven = new
            .checks
            .iter()
            .filter(|check| self.runs.iter().all(|run| run.check != **check));
        let runs = unproven.map(|check| {
            take_run(&mut superseded, check).unwrap_or_else(|| {
                ids.0 += 1;
                effects.push(Effect::Start {
                    id: *ids,
                    vip: new.name.clone(),
                    check: check.clone(),
                });
                CheckRun::new(*ids, check.clone(), now)
            })
        });
        let shadow = Shadow {
            runs: runs.collect(),
            definition: new,
        };
        self.stop_runs(superseded, effects);
        if shadow.runs.is_empty() || self.runs.is_empty() {
            self.switch_to(shadow, effects);
        } else {
            self.shadow = Some(Box::new(shadow));
        }
    }

    /// Switches to the definition in shadow if its checks have spoken.
    pub(super) fn promote(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        let Some(mut shadow) = self.shadow.take() else {
            return;
        };
        let is_overdue =
            |run: &&mut CheckRun| run.deadline().is_some_and(|deadline| now >= deadline);
        shadow
            .runs
            .iter_mut()
            .filter(is_overdue)
            .for_each(CheckRun::give_up);

        let verdict = shadow.definition.checks_policy.evaluate(&|at, negated| {
            let check = &shadow.definition.checks[at];
            self.runs
                .iter()
                .chain(&shadow.runs)
                .find(|run| run.check == *check)?
                .streak
                .verdict(negated)
        });
        let has = |health| shadow.runs.iter().any(|run| run.streak.health == health);
        // A failure that no other check can outweigh does not wait for them.
        if !has(Health::Unknown) || verdict == Some(false) && has(Health::Unhealthy) {
            effects.push(Effect::Switched {
                vip: self.definition.name.clone(),
                health: Health::of(verdict),
            });
            self.switch_to(*shadow, effects);
        } else {
            self.shadow = Some(shadow);
        }
    }

    pub(super) fn shadow_deadline(&self) -> Option<Instant> {
        self.shadow_runs()
            .iter()
            .filter_map(CheckRun::deadline)
            .min()
    }

    fn switch_to(
        &mut self,
        Shadow {
            definition,
            mut runs,
        }: Shadow,
        effects: &mut Vec<Effect>,
    ) {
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
        runs.extend(
            self.shadow
                .take()
                .into_iter()
                .flat_map(|shadow| shadow.runs),
        );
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
