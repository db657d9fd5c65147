//! Redefining a VIP, make before break: new checks run in shadow while the old definition governs.

use std::{collections::HashSet, mem, sync::Arc, time::Instant};

use ipnet::IpNet;

use super::{
    effect::{Effect, Notice},
    health::{CheckRun, Health},
    prefix_group::PrefixGroup,
    running_checks::RunningChecks,
    vip::{Shadow, VipStatus},
};
use crate::config::{Check, Family, Vip};

impl VipStatus {
    /// Withdraws and forgets every prefix but `kept`.
    pub(super) fn trim(&mut self, kept: &[IpNet], effects: &mut Vec<Effect>) {
        let kept: HashSet<_> = kept.iter().collect();
        for group in &mut self.groups {
            group.retain(|prefix| kept.contains(prefix), effects);
        }
        self.groups.retain(|group| !group.prefixes.is_empty());
    }

    /// Takes a definition from the file. It is compared with the one that governs, and supersedes
    /// any in shadow. `served` are the new prefixes that have had traffic answered until now.
    pub(super) fn redefine(
        &mut self,
        new: Arc<Vip>,
        served: &HashSet<IpNet>,
        running_checks: &mut RunningChecks,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        let is_first = Arc::ptr_eq(&self.definition, &new) && self.runs.is_empty();
        self.hold = None;
        self.trim(&new.prefixes, effects);
        self.add_prefixes(&new, served, effects);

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
            let run = take_run(&mut superseded, check);
            runs.push(run.unwrap_or_else(|| running_checks.start(&self.name, check, now, effects)));
        }
        self.stop_runs(superseded, running_checks, effects);

        let shadow = Shadow {
            definition: new,
            runs,
        };
        if shadow.runs.is_empty() || is_first {
            self.switch_to(shadow, running_checks, effects);
        } else {
            self.shadow = Some(Box::new(shadow));
        }
    }

    /// The prefixes that are new to the VIP become groups, which have yet to earn their routes.
    fn add_prefixes(&mut self, new: &Vip, served: &HashSet<IpNet>, effects: &mut Vec<Effect>) {
        let known: HashSet<_> = self
            .groups
            .iter()
            .flat_map(|group| group.prefixes.iter())
            .collect();
        let mut joining: Vec<IpNet> = new
            .prefixes
            .iter()
            .filter(|prefix| !known.contains(prefix))
            .copied()
            .collect();
        let kind = |prefix: &IpNet| (Family::of(prefix), served.contains(prefix));
        joining.sort_by_key(kind);
        for prefixes in joining.chunk_by(|a, b| kind(a) == kind(b)) {
            let (_, is_served) = kind(&prefixes[0]);
            let group =
                PrefixGroup::new(prefixes.into(), is_served, new.policy.drop_after, effects);
            // Nearly every VIP only ever has one group.
            self.groups.reserve_exact(1);
            self.groups.push(group);
        }
    }

    /// Switches to the definition in shadow if its checks have their verdicts. Returns the one that
    /// it replaces.
    pub(super) fn promote(
        &mut self,
        running_checks: &mut RunningChecks,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) -> Option<Arc<Vip>> {
        let mut shadow = self.shadow.take()?;
        for run in &mut shadow.runs {
            run.give_up_if_overdue(now);
        }

        let of_check = |at: usize, negated| {
            let check = &shadow.definition.checks[at];
            let mut runs = self.runs.iter().chain(&shadow.runs);
            runs.find(|run| run.check == *check)?
                .streak
                .verdict(negated)
        };
        let verdict = shadow.definition.verdict(&of_check);
        let has = |health| shadow.runs.iter().any(|run| run.streak.health == health);
        // A failure that no other check can outweigh does not wait for them.
        let has_failed = verdict == Some(false)
            && has(Health::Unhealthy)
            && shadow.definition.may_have_route(&of_check).is_some();
        if has(Health::Unknown) && !has_failed {
            self.shadow = Some(shadow);
            return None;
        }

        effects.push(Effect::Notice(Notice::Switched {
            vip: self.name.clone(),
            health: Health::of(verdict),
        }));
        let replaced = self.definition.clone();
        self.switch_to(*shadow, running_checks, effects);
        Some(replaced)
    }

    fn switch_to(
        &mut self,
        shadow: Shadow,
        running_checks: &mut RunningChecks,
        effects: &mut Vec<Effect>,
    ) {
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
        self.stop_runs(runs, running_checks, effects);
        for group in &mut self.groups {
            group.awaits_switch = false;
        }
        self.definition = definition;
    }

    /// Stops every check, in shadow or not.
    pub(super) fn stop_all(
        &mut self,
        running_checks: &mut RunningChecks,
        effects: &mut Vec<Effect>,
    ) {
        let mut runs = mem::take(&mut self.runs);
        if let Some(shadow) = self.shadow.take() {
            runs.extend(shadow.runs);
        }
        self.stop_runs(runs, running_checks, effects);
    }

    fn stop_runs(
        &mut self,
        runs: Vec<CheckRun>,
        running_checks: &mut RunningChecks,
        effects: &mut Vec<Effect>,
    ) {
        for run in runs {
            for group in &mut self.groups {
                group.forget(run.id);
            }
            running_checks.stop(&self.name, &run, effects);
        }
    }
}

fn take_run(runs: &mut Vec<CheckRun>, check: &Arc<Check>) -> Option<CheckRun> {
    runs.iter()
        .position(|run| run.check == *check)
        .map(|at| runs.swap_remove(at))
}
