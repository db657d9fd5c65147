//! One VIP: its state, and why it is in it.

use std::{
    collections::{BTreeSet, HashSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;

use super::{
    claim::Claim,
    cluster_state::{ClusterState, EndpointState, Endpoints},
    drain::{Drain, Drains},
    effect::{Effect, Notice},
    health::{CheckId, CheckRun, Health},
    hold::{Hold, RouteLevel},
    job::HookRecord,
    prefix_group::{self, PrefixGroup},
    report::Report,
    state::VipState,
    weight::RampStep,
};
use crate::config::{FailAction, Family, Name, PerFamily, Percent, Priority, Route, Vip, Weight};

/// What bears on every VIP.
#[derive(Default)]
pub(super) struct NodeConditions {
    pub drains: Drains,
    /// The lower-priority files that exist.
    pub priority_files: HashSet<PathBuf>,
    pub cluster: ClusterState,
    /// The families that the host cannot reply in. None, unless `bgp.install_default` is set.
    pub lacks_default_route: PerFamily<bool>,
    /// Since when some BGP session has always been established.
    pub has_session_since: Option<Instant>,
    pub stopping: bool,
}

/// What decides a VIP's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StateCause {
    Stopping,
    Drain,
    Exclusion,
    Endpoints,
    Proxy,
    Checks,
    Hold,
    NewPrefixes,
    DefaultRoute,
    LowerPriorityFile,
}

/// A definition that waits for its checks' verdicts.
#[derive(Clone, Debug)]
pub struct Shadow {
    pub definition: Arc<Vip>,
    /// The runs of the checks that the governing definition lacks.
    pub runs: Vec<CheckRun>,
}

/// All that the engine knows of a VIP. Readers get clones of it.
#[derive(Clone, Debug)]
pub struct VipStatus {
    pub name: Name,
    /// The definition that governs. Its name and its prefixes may be out of date: `groups` hold the
    /// prefixes.
    pub definition: Arc<Vip>,
    /// A run for each of the definition's checks, in the same order.
    pub runs: Vec<CheckRun>,
    pub shadow: Option<Box<Shadow>>,
    pub groups: Vec<PrefixGroup>,
    pub state: VipState,
    pub health: Health,
    pub drain: Option<Arc<Drain>>,
    /// A drain that was lifted while the checks wavered. It keeps the route as it was until they
    /// have settled.
    pub(super) lifted_drain: Option<Arc<Drain>>,
    /// What `felis weight` leaves of its weight.
    pub weight_scale: Percent,
    /// Where it is in its `ramp_up`.
    pub ramp_step: Option<RampStep>,
    has_session_since: Option<Instant>,
    /// The families of its prefixes that the host cannot reply in.
    pub lacks_default_route: PerFamily<bool>,
    /// The priority of each family's prefixes, once they have earned a route.
    priorities: PerFamily<Option<Priority>>,
    /// The state of its endpoints, if it is a Service's.
    pub endpoint_state: Option<EndpointState>,
    /// The best endpoints of the Services that share its addresses.
    sharers_endpoints: PerFamily<Endpoints>,
    /// Whether only those count, because its checks have no verdict, as while its own pods are
    /// replaced. With `Local` they are the same pods, so the sharers wait for the checks too.
    pub(super) relies_on_sharers: bool,
    pub exclusion: Option<Arc<str>>,
    pub(super) proxy_problem: Option<Arc<str>>,
    pub since: Instant,
    pub transition_reason: Arc<str>,
    /// How often the VIP has entered each of `VipState::ALL`.
    pub transitions: [u64; 3],
    /// How its `on_change` commands have ended. `None` until one has had a turn.
    pub(super) hook_record: Option<Box<HookRecord>>,
    /// The hold-down's state. `None` without `hold_down`.
    pub(super) hold: Option<Box<Hold>>,
    pub(super) cause: StateCause,
}

impl VipStatus {
    /// A VIP with no checks or prefixes yet: `redefine` gives it both.
    pub(super) fn new(definition: Arc<Vip>, now: Instant) -> Self {
        Self {
            name: definition.name.clone(),
            definition,
            runs: Vec::new(),
            shadow: None,
            groups: Vec::new(),
            state: VipState::Withdrawn,
            health: Health::Unknown,
            drain: None,
            lifted_drain: None,
            weight_scale: Percent::FULL,
            ramp_step: None,
            has_session_since: None,
            lacks_default_route: PerFamily::default(),
            priorities: PerFamily::default(),
            endpoint_state: None,
            sharers_endpoints: PerFamily::default(),
            relies_on_sharers: false,
            exclusion: None,
            proxy_problem: None,
            since: now,
            transition_reason: "not yet healthy".into(),
            transitions: [0; 3],
            hook_record: None,
            hold: None,
            cause: StateCause::Checks,
        }
    }

    /// The definition in the file.
    pub fn latest(&self) -> &Arc<Vip> {
        self.shadow
            .as_ref()
            .map_or(&self.definition, |shadow| &shadow.definition)
    }

    /// The checks that run in shadow.
    pub fn shadow_runs(&self) -> &[CheckRun] {
        self.shadow.as_ref().map_or(&[], |shadow| &shadow.runs)
    }

    pub fn all_runs(&self) -> impl Iterator<Item = &CheckRun> {
        self.runs.iter().chain(self.shadow_runs())
    }

    pub fn all_runs_mut(&mut self) -> impl Iterator<Item = &mut CheckRun> {
        let shadow_runs = self.shadow.iter_mut().flat_map(|shadow| &mut shadow.runs);
        self.runs.iter_mut().chain(shadow_runs)
    }

    /// One of its routes, which all go to the same neighbors, and the families that have one.
    pub fn routed(&self) -> Option<(&Arc<Route>, PerFamily<bool>)> {
        let route = self.groups.iter().find_map(|group| group.route.as_ref())?;
        let routed = self.groups.iter().filter(|group| group.route.is_some());
        let prefixes = routed.flat_map(|group| group.prefixes.iter());
        let has = |family| prefixes.clone().any(|prefix| Family::of(prefix) == family);
        Some((route, PerFamily::from_fn(has)))
    }

    /// The priority of a group's route. `None` if it has no route.
    pub fn priority_of(&self, group: &PrefixGroup) -> Option<Priority> {
        group.route.as_ref().and(self.priorities[group.family()])
    }

    /// The priority of its worst route. `None` while it is withdrawn.
    pub fn priority(&self) -> Option<Priority> {
        self.groups
            .iter()
            .filter_map(|group| self.priority_of(group))
            .max()
    }

    /// The weight that its routes carry. `None` without a weight, or without a route.
    pub fn weight(&self) -> Option<Weight> {
        self.groups
            .iter()
            .find_map(|group| group.route.as_ref()?.attributes.weight)
    }

    /// Whether the VIP is being served at this prefix of its own.
    pub(super) fn serves(&self, prefix: &IpNet) -> bool {
        let family = Family::of(prefix);
        let groups: Vec<_> = self
            .groups
            .iter()
            .filter(|group| group.family() == family)
            .collect();
        // A lone group need not be searched, and may have thousands of prefixes.
        groups.iter().any(|group| {
            group.is_served() && (groups.len() == 1 || group.prefixes.contains(prefix))
        })
    }

    /// How its `on_change` commands have ended. `None` if it has no such command.
    pub fn hook_record(&self) -> Option<HookRecord> {
        self.definition.policy.on_change.as_ref()?;
        Some(self.hook_record.as_deref().cloned().unwrap_or_default())
    }

    pub fn held_until(&self) -> Option<Instant> {
        self.hold.as_ref()?.until
    }

    /// The VIP's health as others rely on it. A VIP that is held down is not yet trusted.
    pub fn counts_as_healthy(&self) -> Option<bool> {
        match self.health {
            _ if self.held_until().is_some() => Some(false),
            Health::Unknown => None,
            health => Some(health == Health::Healthy),
        }
    }

    /// The governing definition keeps its claims while another is in shadow, since its checks may
    /// depend on them.
    pub(super) fn claims(&self) -> BTreeSet<Claim> {
        let mut claims = BTreeSet::from_iter(Claim::of(&self.definition));
        if let Some(shadow) = &self.shadow {
            claims.extend(Claim::of(&shadow.definition));
        }
        claims
    }

    pub(super) fn record(&mut self, id: CheckId, report: Report, now: Instant) {
        let shadow_runs = self.shadow.iter_mut().flat_map(|shadow| &mut shadow.runs);
        let Some(run) = self
            .runs
            .iter_mut()
            .chain(shadow_runs)
            .find(|run| run.id == id && !run.lacks_targets())
        else {
            return;
        };
        for group in &mut self.groups {
            group.count(run, report.outcome);
        }
        run.record(report, now);
    }

    /// Points the checks that follow a Service's endpoints at the present ones.
    pub(super) fn follow_endpoints(
        &mut self,
        cluster: &ClusterState,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        let name = self.name.clone();
        for run in self
            .all_runs_mut()
            .filter(|run| run.check.follows_endpoints)
        {
            let targets = cluster
                .endpoint_states
                .get(&name)
                .and_then(|endpoint_state| endpoint_state.targets.as_ref());
            if run.targets.as_ref() != targets {
                run.set_targets(targets.cloned(), now);
                effects.push(Effect::Retarget {
                    id: run.id,
                    check: run.check.clone(),
                    targets: run.targets.clone(),
                });
            }
        }
    }

    fn verdicts(&self) -> impl Fn(usize, bool) -> Option<bool> {
        |at, negated| self.runs[at].streak.verdict(negated)
    }

    /// The best route that the checks alone allow.
    pub(super) fn level(&self) -> RouteLevel {
        let keeps_route = self.definition.policy.fail_action == FailAction::LowerPriority
            && self.definition.may_have_route(&self.verdicts()) == Some(true);
        if self.health == Health::Healthy {
            RouteLevel::Full
        } else if keeps_route {
            RouteLevel::LowerPriority
        } else {
            RouteLevel::NoRoute
        }
    }

    /// The best route that the checks and the hold-down allow.
    fn held_level(&self) -> RouteLevel {
        self.hold
            .as_ref()
            .map_or_else(|| self.level(), |hold| hold.level)
    }

    /// Whether the VIP is healthy only because a check has yet to reach `fall` or `rise`.
    fn is_wavering(&self) -> bool {
        let at_worst = |at: usize, negated| {
            let run = &self.runs[at];
            if run.is_wavering() {
                Some(negated)
            } else {
                run.streak.verdict(negated)
            }
        };
        self.health == Health::Healthy && self.definition.verdict(&at_worst) != Some(true)
    }

    /// The drain that bears on the route, lifted or not.
    fn effective_drain(&self) -> Option<&Arc<Drain>> {
        self.drain.as_ref().or(self.lifted_drain.as_ref())
    }

    fn apply_hold_down(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        let Some(rule) = &self.definition.policy.hold_down else {
            self.hold = None;
            return;
        };
        let found = self.level();
        let hold = self.hold.get_or_insert_default();
        let before = hold.until;
        hold.update(found, rule, now);
        if hold.until > before {
            effects.push(Effect::Notice(Notice::HeldDown {
                vip: self.name.clone(),
                length: hold.length,
            }));
        }
    }

    fn assess(&mut self, conditions: &NodeConditions) {
        let verdict = self.definition.verdict(&self.verdicts());
        let cluster = &conditions.cluster;

        if self.definition.is_service {
            self.endpoint_state = cluster.endpoint_states.get(&self.name).cloned();
            self.sharers_endpoints = cluster.endpoints_of_sharers(self.latest());
            self.exclusion.clone_from(&cluster.exclusion);
            self.proxy_problem.clone_from(&cluster.proxy_problem);
        } else {
            (self.endpoint_state, self.exclusion, self.proxy_problem) = (None, None, None);
        }
        self.relies_on_sharers = verdict.is_none()
            && Family::BOTH
                .into_iter()
                .any(|family| self.sharers_endpoints[family].serve())
            && (self.endpoint_state.as_ref()).is_none_or(|own| !own.is_local);
        self.health = match self.best_endpoints() {
            Endpoints::None => Health::Unhealthy,
            _ if self.relies_on_sharers => Health::Healthy,
            _ => Health::of(verdict),
        };

        // A node's own address must not wait for a shadow to be safe from a drain.
        let follows_node = self.latest().policy.node_drain;
        let cordon = if follows_node {
            cluster.cordon.as_ref()
        } else {
            None
        };
        let previous = self.drain.take().or(self.lifted_drain.take());
        self.drain = conditions
            .drains
            .on(&self.name, follows_node)
            .or(cordon)
            .cloned();
        if previous.is_some() && self.drain.is_none() && self.is_wavering() {
            self.lifted_drain = previous;
        }

        self.weight_scale = conditions.drains.weights.on(&self.name);
        self.has_session_since = conditions.has_session_since;
        self.lacks_default_route = PerFamily::from_fn(|family| {
            conditions.lacks_default_route[family]
                && self.groups.iter().any(|group| group.family() == family)
        });
    }

    /// The state of one family's endpoints. A VIP from a file needs none, and counts as ready.
    pub fn endpoints(&self, family: Family) -> Endpoints {
        let own = match &self.endpoint_state {
            _ if self.relies_on_sharers => Endpoints::None,
            Some(endpoint_state) => endpoint_state.endpoints[family],
            None if self.definition.is_service => Endpoints::None,
            None => Endpoints::Ready,
        };
        own.max(self.sharers_endpoints[family])
    }

    pub(super) fn best_endpoints(&self) -> Endpoints {
        let of_each = self
            .groups
            .iter()
            .map(|group| self.endpoints(group.family()));
        of_each.max().unwrap_or(Endpoints::Ready)
    }

    /// Works out again what a saved state leaves out. Returns the routes of the state that it is in.
    pub(super) fn recall(&mut self, conditions: &NodeConditions) -> PerFamily<Option<Arc<Route>>> {
        self.assess(conditions);
        (_, self.cause) = self.decide(conditions);
        self.choose_routes(self.state, conditions)
    }

    /// Brings the routes and the filter into line with all that is known.
    pub(super) fn settle(
        &mut self,
        conditions: &NodeConditions,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        self.assess(conditions);
        self.apply_hold_down(now, effects);
        for group in &mut self.groups {
            if self.relies_on_sharers && self.sharers_endpoints[group.family()].serve() {
                group.probation = None;
            }
            group.try_to_earn(&self.definition, &self.runs, self.health);
        }

        let state;
        (state, self.cause) = self.decide(conditions);
        self.advance_ramp(state, now);
        let routes = self.choose_routes(state, conditions);
        let drop_delay = self.drop_delay();
        let is_ordered_out = state == VipState::Withdrawn && self.is_planned();
        for group in &mut self.groups {
            if is_ordered_out || (self.health == Health::Unhealthy && !group.awaits_switch) {
                group.stop_awaiting_verdict(now);
            }
            // A daemon that stops keeps passing traffic until the routers have moved it.
            let may_drop = !conditions.stopping || group.dropping;
            let drop_delay = if may_drop { drop_delay } else { None };
            group.converge(routes[group.family()].as_ref(), drop_delay, now, effects);
        }
        prefix_group::merge(&mut self.groups);

        if state != self.state {
            self.enter(state, self.reason().into(), now, effects);
        }
    }

    /// Starts, advances or ends the ramp of a VIP that is about to be in `state`.
    fn advance_ramp(&mut self, state: VipState, now: Instant) {
        let length = self.definition.policy.ramp_up;
        self.ramp_step = if state != VipState::Announced {
            None
        } else if state != self.state {
            RampStep::at(Duration::ZERO, length)
        } else {
            let elapsed = self
                .ramp_start()
                .map_or(Duration::ZERO, |start| now - start);
            self.ramp_step.and(RampStep::at(elapsed, length))
        };
    }

    /// What a ramp is timed from. `None` without a session, since no traffic warms the cache then.
    fn ramp_start(&self) -> Option<Instant> {
        Some(self.has_session_since?.max(self.since))
    }

    /// Whether an operator has chosen the VIP's state, and no failure.
    fn is_planned(&self) -> bool {
        matches!(self.cause, StateCause::Drain | StateCause::Exclusion)
    }

    /// How long after a withdrawal packets are dropped. `None` is never.
    fn drop_delay(&self) -> Option<Duration> {
        let still_serves = self.is_planned() && self.health == Health::Healthy;
        self.definition.policy.drop_after.delay(still_serves)
    }

    fn has_priority_file(&self, conditions: &NodeConditions) -> bool {
        let file = self.definition.policy.lower_priority_file.as_ref();
        file.is_some_and(|path| conditions.priority_files.contains(path))
    }

    fn decide(&self, conditions: &NodeConditions) -> (VipState, StateCause) {
        let is_healthy = self.health == Health::Healthy;
        let endpoints = self.best_endpoints();
        let drain = self.effective_drain();
        let level = self.held_level();

        if conditions.stopping {
            (VipState::Withdrawn, StateCause::Stopping)
        } else if drain.is_some_and(|drain| drain.withdraw) {
            (VipState::Withdrawn, StateCause::Drain)
        } else if self.exclusion.is_some() {
            (VipState::Withdrawn, StateCause::Exclusion)
        } else if !endpoints.serve() {
            (VipState::Withdrawn, StateCause::Endpoints)
        } else if !self.groups.iter().any(PrefixGroup::has_earned) {
            let cause = if is_healthy {
                StateCause::NewPrefixes
            } else {
                StateCause::Checks
            };
            (VipState::Withdrawn, cause)
        } else if level < RouteLevel::Full {
            let cause = if level < self.level() {
                StateCause::Hold
            } else {
                StateCause::Checks
            };
            match level {
                RouteLevel::NoRoute => (VipState::Withdrawn, cause),
                _ => (VipState::Pessimized, cause),
            }
        } else if drain.is_some() {
            (VipState::Pessimized, StateCause::Drain)
        } else if self.lacks_default_route.any() {
            (VipState::Pessimized, StateCause::DefaultRoute)
        } else if self.proxy_problem.is_some() {
            (VipState::Pessimized, StateCause::Proxy)
        } else if endpoints == Endpoints::Terminating {
            (VipState::Pessimized, StateCause::Endpoints)
        } else if self.has_priority_file(conditions) {
            (VipState::Pessimized, StateCause::LowerPriorityFile)
        } else {
            (VipState::Announced, StateCause::Checks)
        }
    }

    fn choose_routes(
        &mut self,
        state: VipState,
        conditions: &NodeConditions,
    ) -> PerFamily<Option<Arc<Route>>> {
        self.priorities = PerFamily::from_fn(|family| {
            let has_route = state != VipState::Withdrawn && self.endpoints(family).serve();
            has_route.then(|| self.choose_priority(family, conditions))
        });
        let routes = &self.definition.policy.routes;
        let ramp = self.ramp_step.map_or(Percent::FULL, RampStep::percent);
        PerFamily::from_fn(|family| {
            Some(
                routes[self.priorities[family]?]
                    .scaled(self.weight_scale)
                    .scaled(ramp),
            )
        })
    }

    fn choose_priority(&self, family: Family, conditions: &NodeConditions) -> Priority {
        let has_failed = self.held_level() < RouteLevel::Full || self.lacks_default_route[family];
        let is_lowered = self.endpoints(family) == Endpoints::Terminating
            || self.proxy_problem.is_some()
            || self.has_priority_file(conditions);
        match self.effective_drain() {
            Some(_) if has_failed => Priority::FailedAndDrained,
            None if has_failed => Priority::Failed,
            Some(_) => Priority::Drained,
            None if is_lowered => Priority::Lower,
            None => Priority::Normal,
        }
    }

    pub(super) fn enter(
        &mut self,
        state: VipState,
        reason: Arc<str>,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        let from = std::mem::replace(&mut self.state, state);
        self.transitions[state as usize] += 1;
        self.since = now;
        self.transition_reason = reason;
        effects.push(Effect::Notice(Notice::Transition {
            vip: self.name.clone(),
            from,
            to: state,
            reason: self.transition_reason.clone(),
        }));
    }

    /// When the passing of time alone next changes something.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let drop_delay = self.drop_delay();
        let closings = self
            .groups
            .iter()
            .filter_map(|group| group.deadline(drop_delay));
        let shared = self.runs.iter().filter(|run| run.check.is_shared);
        let verdicts = self
            .shadow_runs()
            .iter()
            .chain(shared)
            .filter_map(CheckRun::deadline);
        let ramp = self
            .ramp_step
            .zip(self.ramp_start())
            .map(|(step, start)| start + step.end(self.definition.policy.ramp_up));
        closings
            .chain(verdicts)
            .chain(self.held_until())
            .chain(ramp)
            .min()
    }
}
