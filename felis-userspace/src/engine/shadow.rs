//! Redefining a VIP, make before break: new checks run in shadow while the old definition governs.

use std::{collections::HashSet, mem, sync::Arc, time::Instant};

use ipnet::IpNet;

use super::{CheckId, Cohort, Health, Output, Run, VipStatus};
use crate::config::{Check, Vip};

/// A definition that waits for its checks' verdicts.
#[derive(Clone, Debug)]
pub struct Shadow {
    pub definition: Arc<Vip>,
    /// Only the checks that the governing definition lacks.
    pub runs: Vec<Run>,
}

impl VipStatus {
    /// Withdraws and forgets every prefix but `kept`.
    pub(super) fn trim(&mut self, kept: &[IpNet], outputs: &mut Vec<Output>) {
        let kept: HashSet<_> = kept.iter().collect();
        for cohort in &mut self.cohorts {
            cohort.retain(|prefix| kept.contains(prefix), outputs);
        }
        self.cohorts.retain(|cohort| !cohort.prefixes.is_empty());
    }

    /// Takes a definition from the file. It is compared with the one that governs, and supersedes any in shadow.
    pub(super) fn redefine(
        &mut self,
        new: Arc<Vip>,
        ids: &mut CheckId,
        now: Instant,
        outputs: &mut Vec<Output>,
    ) {
        self.trim(&new.prefixes, outputs);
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
                outputs,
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
                outputs.push(Output::Start {
                    id: *ids,
                    vip: new.name.clone(),
                    check: check.clone(),
                });
                Run::new(*ids, check.clone(), now)
            })
        });
        let shadow = Shadow {
            runs: runs.collect(),
            definition: new,
        };
        self.stop_runs(superseded, outputs);
        if shadow.runs.is_empty() || self.runs.is_empty() {
            self.switch_to(shadow, outputs);
        } else {
            self.shadow = Some(Box::new(shadow));
        }
    }

    /// Switches to the definition in shadow if its checks have spoken.
    pub(super) fn promote(&mut self, now: Instant, outputs: &mut Vec<Output>) {
        let Some(mut shadow) = self.shadow.take() else {
            return;
        };
        let is_overdue = |run: &&mut Run| run.deadline().is_some_and(|deadline| now >= deadline);
        shadow
            .runs
            .iter_mut()
            .filter(is_overdue)
            .for_each(Run::give_up);

        let verdict = shadow.definition.checks_policy.evaluate(&|at, negated| {
            let check = &shadow.definition.checks[at];
            self.runs
                .iter()
                .chain(&shadow.runs)
                .find(|run| run.check == *check)?
                .tally
                .verdict(negated)
        });
        let has = |health| shadow.runs.iter().any(|run| run.tally.health == health);
        // A failure that no other check can outweigh does not wait for them.
        if !has(Health::Unknown) || verdict == Some(false) && has(Health::Unhealthy) {
            outputs.push(Output::Switched {
                vip: self.definition.name.clone(),
                health: Health::of(verdict),
            });
            self.switch_to(*shadow, outputs);
        } else {
            self.shadow = Some(shadow);
        }
    }

    pub(super) fn shadow_deadline(&self) -> Option<Instant> {
        self.shadow_runs().iter().filter_map(Run::deadline).min()
    }

    fn switch_to(
        &mut self,
        Shadow {
            definition,
            mut runs,
        }: Shadow,
        outputs: &mut Vec<Output>,
    ) {
        runs.append(&mut self.runs);
        self.runs = definition
            .checks
            .iter()
            .filter_map(|check| take_run(&mut runs, check))
            .collect();
        self.runs.shrink_to_fit();
        self.stop_runs(runs, outputs);
        for cohort in &mut self.cohorts {
            cohort.awaits_switch = false;
        }
        self.definition = definition;
    }

    /// Stops every check, in shadow or not.
    pub(super) fn stop_all(&mut self, outputs: &mut Vec<Output>) {
        let mut runs = mem::take(&mut self.runs);
        runs.extend(
            self.shadow
                .take()
                .into_iter()
                .flat_map(|shadow| shadow.runs),
        );
        self.stop_runs(runs, outputs);
    }

    fn stop_runs(&mut self, runs: Vec<Run>, outputs: &mut Vec<Output>) {
        for run in runs {
            for cohort in &mut self.cohorts {
                cohort.forget(run.id);
            }
            outputs.push(Output::Stop(run.id));
        }
    }
}

fn take_run(runs: &mut Vec<Run>, check: &Arc<Check>) -> Option<Run> {
    runs.iter()
        .position(|run| run.check == *check)
        .map(|at| runs.swap_remove(at))
}
