//! The prefixes of a VIP that joined it together, and so earn their route together.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;

use super::{
    effect::Effect,
    health::{CheckId, CheckRun, Streak},
    report::Outcome,
};
use crate::config::{Family, Route, Vip};

#[derive(Clone, Debug)]
pub struct PrefixGroup {
    pub prefixes: Arc<[IpNet]>,
    pub route: Option<Arc<Route>>,
    pub dropping: bool,
    /// The checks' results since these prefixes joined, until the route is earned.
    pub(super) probation: Option<BTreeMap<CheckId, Streak>>,
    /// Whether the prefixes came with checks that are still in shadow. Only those checks can earn
    /// them a route.
    pub(super) awaits_switch: bool,
    pub(super) withdrawn_at: Option<Instant>,
}

impl PrefixGroup {
    pub(super) fn new(prefixes: Arc<[IpNet]>, dropping: bool, effects: &mut Vec<Effect>) -> Self {
        let effect = if dropping {
            Effect::Close
        } else {
            Effect::Open
        };
        effects.extend(prefixes.iter().copied().map(effect));
        Self {
            prefixes,
            route: None,
            dropping,
            probation: Some(BTreeMap::new()),
            awaits_switch: true,
            withdrawn_at: None,
        }
    }

    /// The family of the first prefix. A Service's group has no other.
    pub fn family(&self) -> Family {
        self.prefixes.first().map_or(Family::Ipv4, Family::of)
    }

    pub fn has_earned(&self) -> bool {
        self.probation.is_none()
    }

    pub(super) fn count(&mut self, run: &CheckRun, outcome: Outcome) {
        if let Some(streaks) = &mut self.probation {
            streaks
                .entry(run.id)
                .or_default()
                .count(outcome, &run.check);
        }
    }

    pub(super) fn forget(&mut self, check: CheckId) {
        if let Some(streaks) = &mut self.probation {
            streaks.remove(&check);
        }
    }

    /// Ends the probation if the results since it began satisfy the policy by themselves. A check
    /// that is not the VIP's own says nothing of its prefixes, so its earlier results count too.
    pub(super) fn try_to_earn(&mut self, definition: &Vip, runs: &[CheckRun]) {
        if self.awaits_switch {
            return;
        }
        let Some(streaks) = &self.probation else {
            return;
        };
        let verdict = |at: usize, negated| {
            let run = &runs[at];
            let streak = if run.check.has_own_probe() {
                streaks.get(&run.id)?
            } else {
                &run.streak
            };
            streak.verdict(negated)
        };
        if definition.verdict(&verdict) == Some(true) {
            self.probation = None;
        }
    }

    /// Moves to `route`. The filter opens before an announcement and closes after a withdrawal.
    pub(super) fn converge(
        &mut self,
        route: Option<&Arc<Route>>,
        drop_after: Option<Duration>,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        let route = if self.has_earned() { route } else { None };
        if route.is_none() && self.route.is_some() {
            self.withdrawn_at = Some(now);
        }
        let is_due = |delay| self.withdrawn_at.is_none_or(|at| now >= at + delay);
        let dropping = route.is_none() && drop_after.is_some_and(is_due);
        let prefixes = self.prefixes.iter().copied();
        if self.dropping && !dropping {
            effects.extend(prefixes.clone().map(Effect::Open));
        }

        if route != self.route.as_ref() {
            effects.extend(
                prefixes
                    .clone()
                    .map(|prefix| Effect::Route(prefix, route.cloned())),
            );
            self.route = route.cloned();
        }

        if dropping && !self.dropping {
            effects.extend(prefixes.map(Effect::Close));
        }
        self.dropping = dropping;
    }

    /// When the filter is next to close.
    pub(super) fn deadline(&self, drop_after: Option<Duration>) -> Option<Instant> {
        if self.route.is_some() || self.dropping {
            return None;
        }
        Some(self.withdrawn_at? + drop_after?)
    }

    /// Withdraws and forgets the prefixes that `stays` refuses.
    pub(super) fn retain(&mut self, stays: impl Fn(&IpNet) -> bool, effects: &mut Vec<Effect>) {
        let (kept, gone): (Vec<IpNet>, Vec<IpNet>) =
            self.prefixes.iter().partition(|prefix| stays(prefix));
        if self.route.is_some() {
            effects.extend(gone.iter().map(|prefix| Effect::Route(*prefix, None)));
        }
        if !gone.is_empty() {
            self.prefixes = kept.into();
        }
    }
}

/// Folds the groups that are routed into one: from then on nothing tells them apart.
pub(super) fn merge(groups: &mut Vec<PrefixGroup>) {
    groups.dedup_by(|later, earlier| {
        let alike = later.route.is_some() && earlier.route.is_some();
        if alike {
            earlier.prefixes = [&*earlier.prefixes, &*later.prefixes].concat().into();
        }
        alike
    });
}
