//! The rules of the manual, written again as plainly as possible: it keeps every result and works
//! all out afresh.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use felis::{
    config::{
        Check, DropAfter, Expression, FailAction, Family, Name, PerFamily, Priority, Route, Vip,
        Vips,
    },
    engine::{CheckId, Claim, Edit, Outcome, VipState},
};
use ipnet::IpNet;

use crate::{
    evidence::{Count, RunningCheck},
    node::StartedCheck,
    policy::{Changes, Level, Levels},
};

/// What should be so.
#[derive(Default)]
pub struct Expected {
    pub routes: BTreeMap<IpNet, Arc<Route>>,
    pub dropping: BTreeMap<IpNet, bool>,
    pub checks: usize,
    pub claims: BTreeSet<Claim>,
    pub names: BTreeSet<Name>,
    /// From and to, for each `on_change` command that runs.
    pub jobs: Vec<[VipState; 2]>,
}

#[derive(Default)]
pub struct Oracle {
    running: BTreeMap<CheckId, RunningCheck>,
    /// Whether each lock withdraws. `None` is the node's.
    drains: BTreeMap<Option<Name>, bool>,
    vips: BTreeMap<Name, ModelVip>,
    pub changes: Changes,
    /// Definitions from different files count each other for the moment. The manual does not say
    /// what follows from that.
    pub has_met_circle: bool,
    priority_file_was_seen: bool,
    pub lacks_default_route: PerFamily<bool>,
    /// The prefixes of the new file whose packets were being answered as the reload began.
    served: BTreeSet<IpNet>,
    /// The prefixes that the reload under way must leave where they are.
    staying: BTreeSet<IpNet>,
    /// Counts conclusions, to tell what came before what.
    moment: usize,
}

struct ModelVip {
    governing: Arc<Vip>,
    latest: Arc<Vip>,
    prefixes: BTreeMap<IpNet, ModelPrefix>,
    counts: Vec<Count>,
    levels: Levels,
    /// The VIP's health as a `vips` check sees it.
    verdict: Option<bool>,
    state: VipState,
    /// The drain that its route goes by, which may have been lifted: whether it withdraws.
    drain: Option<bool>,
}

struct ModelPrefix {
    joined: usize,
    has_earned: bool,
    /// Whether the prefix came with a definition that is still in shadow.
    awaits_switch: bool,
    /// Whether it was being served before it joined, and has had no verdict since.
    awaits_verdict: bool,
    withdrawn_at: Option<Instant>,
    route: Option<Arc<Route>>,
}

impl Oracle {
    pub fn running_checks(&self) -> Vec<CheckId> {
        self.running.keys().copied().collect()
    }

    pub fn governing(&self) -> Vips {
        let definitions = self
            .vips
            .iter()
            .map(|(name, vip)| (name.clone(), vip.governing.clone()));
        definitions.collect()
    }

    pub fn start(&mut self, StartedCheck { id, vip, check }: StartedCheck, now: Instant) {
        self.running.insert(id, RunningCheck::new(vip, check, now));
    }

    pub fn stop(&mut self, id: CheckId) {
        self.running.remove(&id);
    }

    pub fn hear(&mut self, id: CheckId, outcome: Outcome, now: Instant) {
        let Some(run) = self.running.get_mut(&id) else {
            return;
        };
        run.hear(outcome, self.moment, now);
    }

    /// Expires the stale verdicts one at a time, oldest first. Returns how many there were.
    pub fn expire_verdicts(&mut self, now: Instant) -> usize {
        self.conclude(now);
        let with_verdict = self
            .running
            .iter()
            .filter(|(_, run)| run.health().is_some());
        let mut expired: BTreeSet<_> = with_verdict
            .map(|(id, run)| (run.expires_at(), *id))
            .collect();
        expired.retain(|(at, _)| *at <= now);
        for (_, id) in &expired {
            self.hear(*id, Outcome::Unmade, now);
            self.conclude(now);
        }
        expired.len()
    }

    pub fn drain(&mut self, vip: Option<Name>, withdraw: Option<bool>) {
        for (name, model) in &mut self.vips {
            if withdraw.is_none() && vip.as_ref().is_none_or(|vip| vip == name) {
                model.levels = Levels::default();
            }
        }
        match withdraw {
            Some(withdraw) => self.drains.insert(vip, withdraw),
            None => self.drains.remove(&vip),
        };
    }

    pub fn see_priority_file(&mut self, exists: bool) {
        self.priority_file_was_seen = exists;
    }

    /// A prefix stays if its VIP keeps it: under the same name, or under a new one with all the
    /// same prefixes.
    pub fn expect_reload(&mut self, old: &Vips, new: &Vips) {
        self.staying.clear();
        self.served.clear();
        for before in old.values() {
            for after in new.values() {
                let is_rename = !new.contains_key(&before.name)
                    && !old.contains_key(&after.name)
                    && before.prefixes == after.prefixes;
                if before.name == after.name || is_rename {
                    self.staying
                        .extend(&before.prefixes.to_set() & &after.prefixes.to_set());
                }
            }
        }
    }

    pub fn has_loaded(&self, file: &Vips) -> bool {
        let loaded = self.vips.iter().map(|(name, vip)| (name, &vip.latest));
        loaded.eq(file)
    }

    /// Follows one edit, and fails if a reload should not make it.
    pub fn follow(&mut self, edit: &Edit) -> Result<(), String> {
        match edit {
            Edit::Inherit { prefix, .. } => self.inherit(prefix),
            Edit::Remove(name) => {
                self.trim(name, &[])?;
                let mut model = self.vips.remove(name).unwrap();
                model.enter(VipState::Withdrawn, name, &mut self.changes);
            }
            Edit::Rename { from, to } => self.rename(from, to),
            Edit::Trim(vip) => self.trim(&vip.name, &vip.prefixes)?,
            Edit::Put {
                vip,
                priority_file_exists,
            } => self.put(vip, *priority_file_exists)?,
        }
        Ok(())
    }

    /// The longest prefix that contains a new one has had its packets until now.
    fn inherit(&mut self, prefix: &IpNet) {
        let all = self.vips.values().flat_map(|vip| &vip.prefixes);
        let covers = all.filter(|(cover, _)| cover.contains(prefix));
        let cover = covers.max_by_key(|(cover, _)| cover.prefix_len());
        if cover.is_some_and(|(_, state)| state.route.is_some() || state.awaits_verdict) {
            self.served.insert(*prefix);
        }
    }

    fn trim(&mut self, name: &Name, kept: &[IpNet]) -> Result<(), String> {
        let prefixes = &mut self.vips.get_mut(name).unwrap().prefixes;
        if let Some(prefix) = prefixes
            .keys()
            .find(|prefix| !kept.contains(prefix) && self.staying.contains(prefix))
        {
            return Err(format!("a reload took {prefix} from a VIP that keeps it"));
        }
        prefixes.retain(|prefix, _| kept.contains(prefix));
        Ok(())
    }

    fn rename(&mut self, from: &Name, to: &Name) {
        let vip = self.vips.remove(from).unwrap();
        self.vips.insert(to.clone(), vip);
        for run in self
            .running
            .values_mut()
            .filter(|run| run.vip.as_ref() == Some(from))
        {
            run.vip = Some(to.clone());
        }
        self.changes.rename(from, to);
        if let Some(withdraws) = self.drains.remove(&Some(from.clone())) {
            *self.drains.entry(Some(to.clone())).or_default() |= withdraws;
        }
    }

    fn put(&mut self, vip: &Arc<Vip>, priority_file_exists: bool) -> Result<(), String> {
        let has_file = |vip: &Vip| vip.policy.lower_priority_file.is_some();
        if !self
            .vips
            .values()
            .any(|vip| has_file(&vip.governing) || has_file(&vip.latest))
        {
            self.priority_file_was_seen = priority_file_exists;
        }
        let mut others = self.vips.iter().filter(|(name, _)| **name != vip.name);
        if others.any(|(_, other)| {
            vip.prefixes
                .iter()
                .any(|prefix| other.prefixes.contains_key(prefix))
        }) {
            return Err(format!(
                "VIP {} took a prefix that another still has",
                vip.name
            ));
        }

        let model = self
            .vips
            .entry(vip.name.clone())
            .or_insert_with(|| ModelVip {
                governing: vip.clone(),
                latest: vip.clone(),
                prefixes: BTreeMap::new(),
                counts: Vec::new(),
                levels: Levels::default(),
                verdict: None,
                state: VipState::Withdrawn,
                drain: None,
            });
        model.latest = vip.clone();
        model.levels = Levels::default();
        for prefix in vip.prefixes.iter() {
            let new = ModelPrefix {
                joined: self.moment,
                has_earned: false,
                awaits_switch: true,
                awaits_verdict: self.served.remove(prefix),
                withdrawn_at: None,
                route: None,
            };
            model.prefixes.entry(*prefix).or_insert(new);
        }
        self.trim(&vip.name, &vip.prefixes)
    }

    /// Draws the consequences of all that it has been told.
    pub fn conclude(&mut self, now: Instant) -> Expected {
        self.moment += 1;
        let mut expected = Expected::default();
        for name in self.counted_first() {
            let mut model = self.vips.remove(&name).unwrap();
            model.count(|counted| Some(self.vips.get(counted)?.verdict), now);
            self.conclude_for(&name, &mut model, now, &mut expected);
            self.vips.insert(name, model);
        }

        let mut shared = Vec::new();
        for check in self.vips.values().flat_map(ModelVip::checks) {
            if check.has_own_probe() {
                expected.checks += 1;
            } else if check.is_shared && !shared.contains(&check) {
                shared.push(check);
            }
        }
        expected.checks += shared.len();
        for run in self.running.values_mut() {
            run.is_abandoned |= run.check.is_shared && !shared.contains(&run.check);
        }
        expected.jobs = self.changes.running();
        expected
    }

    /// Every VIP, after those that it counts.
    fn counted_first(&mut self) -> Vec<Name> {
        let mut order = Vec::new();
        while order.len() < self.vips.len() {
            let is_next = |(name, model): &(&Name, &ModelVip)| {
                let checks = model.checks();
                let mut counted = checks.iter().flat_map(|check| check.counted_vips());
                !order.contains(*name)
                    && counted.all(|other| order.contains(other) || !self.vips.contains_key(other))
            };
            let Some((name, _)) = self.vips.iter().find(is_next) else {
                self.has_met_circle = true;
                break;
            };
            order.push(name.clone());
        }
        order
    }

    fn conclude_for(
        &mut self,
        name: &Name,
        model: &mut ModelVip,
        now: Instant,
        expected: &mut Expected,
    ) {
        let is_its = |run: &&mut RunningCheck| {
            !run.is_abandoned && run.vip.as_ref().is_none_or(|vip| vip == name)
        };
        let mut runs: Vec<_> = self.running.values_mut().filter(is_its).collect();
        model.switch_if_due(&mut runs, self.moment, now);
        let vip = model.governing.clone();
        let healths = model.healths(&vip, &runs, None);
        let level = model.level(&healths, now);

        let drain = self
            .drains
            .get(&None)
            .max(self.drains.get(&Some(name.clone())));
        let is_healthy = verdict(&vip, &healths) == Some(true);
        if drain.is_some() || !is_healthy || model.has_settled(&healths, &runs) {
            model.drain = drain.copied();
        }
        let is_lowered = self.priority_file_was_seen && vip.policy.lower_priority_file.is_some();
        let withdraws = model.drain == Some(true);
        let mut priorities = Vec::new();
        for prefix in model.prefixes.keys().copied().collect::<Vec<_>>() {
            let own_healths = model.healths(&vip, &runs, Some(model.prefixes[&prefix].joined));
            let state = model.prefixes.get_mut(&prefix).unwrap();
            state.has_earned |= !state.awaits_switch && earns_route(&vip, &healths, &own_healths);
            let has_failed = !state.awaits_switch && verdict(&vip, &healths) == Some(false);
            if state.awaits_verdict && (state.has_earned || has_failed || withdraws) {
                state.awaits_verdict = false;
                state.withdrawn_at = Some(now);
            }

            let can_reply = !self.lacks_default_route[Family::of(&prefix)];
            let priority = priority(level, can_reply, model.drain, is_lowered);
            priorities.push(priority);
            let route = match priority {
                Some(priority) if state.has_earned => Some(vip.policy.routes[priority].clone()),
                _ => None,
            };
            expected
                .routes
                .extend(route.clone().map(|route| (prefix, route)));
            state.set_route(route, now);
            let is_dropped = state.is_dropped(vip.policy.drop_after, withdraws && is_healthy, now);
            expected.dropping.insert(prefix, is_dropped);
        }

        let state = if model.prefixes.values().all(|prefix| prefix.route.is_none()) {
            VipState::Withdrawn
        } else if priorities
            .iter()
            .all(|priority| *priority == Some(Priority::Normal))
        {
            VipState::Announced
        } else {
            VipState::Pessimized
        };
        model.enter(state, name, &mut self.changes);
        expected.claims.extend(Claim::of(&vip));
        expected.claims.extend(Claim::of(&model.latest));
        expected.names.insert(name.clone());
    }
}

/// A VIP's verdict, from the `healths` of its checks. `withdraw_unless` is always the first of
/// them.
fn verdict(vip: &Vip, healths: &[Option<bool>]) -> Option<bool> {
    let combine = |decisive, healths: &[Option<bool>]| {
        if healths.contains(&Some(decisive)) {
            Some(decisive)
        } else if healths.contains(&None) {
            None
        } else {
            Some(!decisive)
        }
    };
    let policy = combine(matches!(vip.checks_policy, Expression::Any(_)), healths);
    combine(false, &[policy, withdraw_unless(vip, healths)])
}

fn withdraw_unless(vip: &Vip, healths: &[Option<bool>]) -> Option<bool> {
    vip.policy
        .withdraw_unless
        .as_ref()
        .map_or(Some(true), |_| healths[0])
}

/// Whether a prefix earns its first route. `own_healths` go by the results since it joined.
fn earns_route(vip: &Vip, healths: &[Option<bool>], own_healths: &[Option<bool>]) -> bool {
    match verdict(vip, healths) {
        None => false,
        Some(true) => verdict(vip, own_healths) == Some(true),
        Some(false) => {
            vip.policy.fail_action == FailAction::LowerPriority
                && vip.policy.withdraw_unless.is_some()
                && withdraw_unless(vip, own_healths) == Some(true)
                && !own_healths.contains(&None)
        }
    }
}

/// A route's priority. `drain` is whether the lock withdraws, if there is one.
fn priority(
    level: Level,
    can_reply: bool,
    drain: Option<bool>,
    is_lowered: bool,
) -> Option<Priority> {
    let serves = level == Level::Normal && can_reply;
    match drain {
        _ if level == Level::None => None,
        Some(true) => None,
        Some(false) if serves => Some(Priority::Drained),
        Some(false) => Some(Priority::FailedAndDrained),
        None if !serves => Some(Priority::Failed),
        None if is_lowered => Some(Priority::Lower),
        None => Some(Priority::Normal),
    }
}

impl ModelPrefix {
    fn set_route(&mut self, route: Option<Arc<Route>>, now: Instant) {
        if self.route.is_some() && route.is_none() {
            self.withdrawn_at = Some(now);
        }
        self.route = route;
    }

    fn is_dropped(&self, drop_after: DropAfter, is_planned: bool, now: Instant) -> bool {
        let delay = match drop_after {
            DropAfter::Never => return false,
            DropAfter::Delay(delay) => delay,
            DropAfter::Auto => Duration::from_secs(if is_planned { 3 } else { 0 }),
        };
        self.route.is_none()
            && !self.awaits_verdict
            && self.withdrawn_at.is_none_or(|at| now >= at + delay)
    }
}

impl ModelVip {
    fn new_checks(&self) -> Vec<Arc<Check>> {
        let checks = self.latest.checks.iter();
        checks
            .filter(|check| !self.governing.checks.contains(check))
            .cloned()
            .collect()
    }

    fn checks(&self) -> Vec<Arc<Check>> {
        [self.governing.checks.clone(), self.new_checks()].concat()
    }

    fn count(&mut self, verdict: impl Fn(&Name) -> Option<Option<bool>>, now: Instant) {
        let checks = self.checks();
        self.counts.retain(|count| checks.contains(&count.check));
        for check in checks
            .into_iter()
            .filter(|check| !check.counted_vips().is_empty())
        {
            if self.counts.iter().all(|count| count.check != check) {
                self.counts.push(Count {
                    check,
                    started: now,
                    health: None,
                });
            }
        }
        for count in &mut self.counts {
            count.update(&verdict);
        }
    }

    /// The health of each check. With a moment, the VIP's own checks go only by their results since
    /// then.
    fn healths(
        &self,
        vip: &Vip,
        runs: &[&mut RunningCheck],
        since: Option<usize>,
    ) -> Vec<Option<bool>> {
        let health = |check: &Arc<Check>| {
            if let Some(count) = self.counts.iter().find(|count| count.check == *check) {
                return count.health;
            }
            let run = runs.iter().find(|run| run.check == *check)?;
            match since {
                Some(moment) if !check.is_shared => run.health_since(moment),
                _ => run.health(),
            }
        };
        vip.checks.iter().map(health).collect()
    }

    /// Whether the VIP would be healthy even if each check with a recent failure had fallen.
    fn has_settled(&self, healths: &[Option<bool>], runs: &[&mut RunningCheck]) -> bool {
        let at_worst = self
            .governing
            .checks
            .iter()
            .zip(healths)
            .map(|(check, health)| {
                let run = runs.iter().find(|run| run.check == *check);
                health.map(|is_healthy| is_healthy && run.is_none_or(|run| run.has_just_risen()))
            });
        verdict(&self.governing, &at_worst.collect::<Vec<_>>()) == Some(true)
    }

    fn level(&mut self, healths: &[Option<bool>], now: Instant) -> Level {
        let vip = &self.governing;
        self.verdict = verdict(vip, healths);
        let allowed = if self.verdict == Some(true) {
            Level::Normal
        } else if vip.policy.fail_action == FailAction::Withdraw
            || withdraw_unless(vip, healths) != Some(true)
        {
            Level::None
        } else {
            Level::Lower
        };

        let Some(rule) = &vip.policy.hold_down else {
            self.levels = Levels::default();
            return allowed;
        };
        let level = self.levels.follow(allowed, rule, now);
        if self.levels.is_held(rule, now) {
            self.verdict = Some(false);
        }
        level
    }

    fn enter(&mut self, state: VipState, name: &Name, changes: &mut Changes) {
        if state != self.state && self.governing.policy.on_change.is_some() {
            changes.push(name, [self.state, state]);
        }
        self.state = state;
    }

    /// Lets the latest definition govern if its new checks have their verdicts.
    fn switch_if_due(&mut self, runs: &mut [&mut RunningCheck], moment: usize, now: Instant) {
        let new_checks = self.new_checks();
        for run in runs.iter_mut() {
            if (run.check.is_shared || new_checks.contains(&run.check)) && run.is_overdue(now) {
                run.give_up(moment, now);
            }
        }
        for count in &mut self.counts {
            if new_checks.contains(&count.check) && now >= count.started + Duration::from_mins(5) {
                count.health.get_or_insert(false);
            }
        }

        let healths = self.healths(&self.latest, runs, None);
        let has = |health| {
            let mut pairs = self.latest.checks.iter().zip(&healths);
            pairs.any(|(check, its)| new_checks.contains(check) && *its == health)
        };
        let has_failed = has(Some(false))
            && verdict(&self.latest, &healths) == Some(false)
            && withdraw_unless(&self.latest, &healths).is_some();
        if has_failed || !has(None) {
            self.governing = self.latest.clone();
            for prefix in self.prefixes.values_mut() {
                prefix.awaits_switch = false;
            }
        }
    }
}
