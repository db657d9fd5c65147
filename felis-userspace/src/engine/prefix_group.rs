//! The prefixes of one family that joined a VIP together, and so earn their route together.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;

use super::{
    effect::Effect,
    health::{CheckId, CheckRun, Health, Streak},
    report::Outcome,
};
use crate::config::{DropAfter, FailAction, Family, Route, Vip};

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
    /// Whether the prefixes were being served before they joined, and have had no verdict since.
    /// Their packets pass meanwhile.
    pub(super) awaits_verdict: bool,
    pub(super) withdrawn_at: Option<Instant>,
}

impl PrefixGroup {
    pub(super) fn new(
        prefixes: Arc<[IpNet]>,
        is_served: bool,
        drop_after: DropAfter,
        effects: &mut Vec<Effect>,
    ) -> Self {
        let dropping = !is_served && drop_after != DropAfter::Never;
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
            awaits_verdict: is_served,
            withdrawn_at: None,
        }
    }

    pub fn family(&self) -> Family {
        self.prefixes.first().map_or(Family::Ipv4, Family::of)
    }

    pub fn has_earned(&self) -> bool {
        self.probation.is_none()
    }

    pub(super) fn is_served(&self) -> bool {
        self.route.is_some() || self.awaits_verdict
    }

    /// From now on, the filter treats the prefixes as withdrawn unless they have a route.
    pub(super) fn stop_awaiting_verdict(&mut self, now: Instant) {
        if std::mem::take(&mut self.awaits_verdict) {
            self.withdrawn_at = Some(now);
        }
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

    /// Ends the probation if the results since it began satisfy the policy by themselves, or if they
    /// are all in and satisfy `withdraw_unless`. A check that is not the VIP's own says nothing of
    /// its prefixes, so its earlier results count too.
    pub(super) fn try_to_earn(&mut self, definition: &Vip, runs: &[CheckRun], health: Health) {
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
        let policy = &definition.policy;
        let has_earned = match health {
            Health::Unknown => false,
            Health::Healthy => definition.verdict(&verdict) == Some(true),
            Health::Unhealthy => {
                policy.fail_action == FailAction::LowerPriority
                    && policy.withdraw_unless.is_some()
                    && definition.may_have_route(&verdict) == Some(true)
                    && (0..runs.len()).all(|at| verdict(at, false).is_some())
            }
        };
        if has_earned {
            self.probation = None;
        }
    }

    /// Moves to `route`. The filter opens before an announcement and closes after a withdrawal.
    pub(super) fn converge(
        &mut self,
        route: Option<&Arc<Route>>,
        drop_delay: Option<Duration>,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        let route = if self.has_earned() { route } else { None };
        if self.has_earned() {
            self.stop_awaiting_verdict(now);
        }
        if route.is_none() && self.route.is_some() {
            self.withdrawn_at = Some(now);
        }
        let is_due = |delay| self.withdrawn_at.is_none_or(|at| now >= at + delay);
        let dropping = route.is_none() && !self.awaits_verdict && drop_delay.is_some_and(is_due);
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
    pub(super) fn deadline(&self, drop_delay: Option<Duration>) -> Option<Instant> {
        if self.is_served() || self.dropping {
            return None;
        }
        Some(self.withdrawn_at? + drop_delay?)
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

/// Folds a family's routed groups into one: from then on nothing tells them apart.
pub(super) fn merge(groups: &mut Vec<PrefixGroup>) {
    groups.sort_by_key(PrefixGroup::family);
    groups.dedup_by(|later, earlier| {
        let alike =
            later.route.is_some() && earlier.route.is_some() && later.family() == earlier.family();
        if alike {
            earlier.prefixes = [&*earlier.prefixes, &*later.prefixes].concat().into();
        }
        alike
    });
}
