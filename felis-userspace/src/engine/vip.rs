//! One VIP: its state, and why it is in it.

use std::{sync::Arc, time::Instant};

use serde::{Deserialize, Serialize};

use super::{
    CheckId, CheckRun, Cohort, Drain, Effect, Health, NodeConditions, Report, Shadow, cohort,
};
use crate::config::{FailAction, Route, Vip};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VipState {
    Withdrawn = 0,
    Announced = 1,
    Pessimized = 2,
}

impl VipState {
    pub const ALL: [Self; 3] = [Self::Withdrawn, Self::Announced, Self::Pessimized];

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Withdrawn => "withdrawn",
            Self::Announced => "announced",
            Self::Pessimized => "pessimized",
        }
    }
}

/// What decides a VIP's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    Stopping,
    Drain,
    Checks,
    NewPrefixes,
    LowerPriorityFile,
}

/// All that the engine knows of a VIP. Readers get clones of it.
#[derive(Clone, Debug)]
pub struct VipStatus {
    /// The definition that governs. Its prefixes may be out of date: the cohorts hold those.
    pub definition: Arc<Vip>,
    /// One for each of the definition's checks, in the same order.
    pub runs: Vec<CheckRun>,
    pub shadow: Option<Box<Shadow>>,
    pub cohorts: Vec<Cohort>,
    pub state: VipState,
    pub health: Health,
    pub drain: Option<Arc<Drain>>,
    pub since: Instant,
    pub transition_reason: Arc<str>,
    /// How often it has entered each of `VipState::ALL`.
    pub transitions: [u64; 3],
    cause: Cause,
}

impl VipStatus {
    /// A VIP with no checks or prefixes yet: `redefine` gives it both.
    pub(super) fn new(definition: Arc<Vip>, now: Instant) -> Self {
        Self {
            definition,
            runs: Vec::new(),
            shadow: None,
            cohorts: Vec::new(),
            state: VipState::Withdrawn,
            health: Health::Unknown,
            drain: None,
            since: now,
            transition_reason: "not yet healthy".into(),
            transitions: [0; 3],
            cause: Cause::Checks,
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

    /// Returns whether the check is still one of this VIP's.
    pub(super) fn record(&mut self, id: CheckId, report: Report, now: Instant) -> bool {
        let shadows = self.shadow.iter_mut().flat_map(|shadow| &mut shadow.runs);
        let Some(run) = self.runs.iter_mut().chain(shadows).find(|run| run.id == id) else {
            return false;
        };
        for cohort in &mut self.cohorts {
            cohort.count(run, report.outcome);
        }
        run.record(report, now);
        true
    }

    /// Brings the routes and the filter into line with all that is known.
    pub(super) fn settle(
        &mut self,
        conditions: &NodeConditions,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        let definition = self.definition.clone();
        let verdict = definition
            .checks_policy
            .evaluate(&|at, negated| self.runs[at].streak.verdict(negated));
        self.health = Health::of(verdict);
        self.drain = conditions.drains.on(&definition.name).cloned();
        if self.health == Health::Healthy {
            for cohort in &mut self.cohorts {
                cohort.try_to_earn(&definition.checks_policy, &self.runs);
            }
        }

        let (state, route, cause) = self.decide(&definition, conditions);
        for cohort in &mut self.cohorts {
            // A daemon that stops keeps passing traffic until the routers have moved it.
            let drop_after = definition
                .policy
                .drop_after
                .filter(|_| !conditions.stopping || cohort.dropping);
            cohort.converge(route, drop_after, now, effects);
        }
        cohort::merge(&mut self.cohorts);

        self.cause = cause;
        if state != self.state {
            let from = std::mem::replace(&mut self.state, state);
            self.transitions[state as usize] += 1;
            self.since = now;
            self.transition_reason = self.reason().into();
            let vip = definition.name.clone();
            let reason = self.transition_reason.clone();
            effects.push(Effect::Transition {
                vip,
                from,
                to: state,
                reason,
            });
        }
    }

    fn decide<'a>(
        &self,
        definition: &'a Vip,
        conditions: &NodeConditions,
    ) -> (VipState, Option<&'a Arc<Route>>, Cause) {
        let policy = &definition.policy;
        let withdrawn = |cause| (VipState::Withdrawn, None, cause);
        let lower = if self.drain.is_some() {
            &policy.drained
        } else {
            &policy.lower
        };
        let pessimized = |cause| (VipState::Pessimized, Some(lower), cause);
        let healthy = self.health == Health::Healthy;
        let earned = self.cohorts.iter().any(Cohort::has_earned);

        if conditions.stopping {
            withdrawn(Cause::Stopping)
        } else if self.drain.as_ref().is_some_and(|drain| drain.withdraw) {
            withdrawn(Cause::Drain)
        } else if !earned {
            withdrawn(if healthy {
                Cause::NewPrefixes
            } else {
                Cause::Checks
            })
        } else if !healthy {
            match policy.fail_action {
                FailAction::Withdraw => withdrawn(Cause::Checks),
                FailAction::LowerPriority => pessimized(Cause::Checks),
            }
        } else if self.drain.is_some() {
            pessimized(Cause::Drain)
        } else if policy
            .lower_priority_file
            .as_ref()
            .is_some_and(|path| conditions.files.contains(path))
        {
            pessimized(Cause::LowerPriorityFile)
        } else {
            (VipState::Announced, Some(&policy.normal), Cause::Checks)
        }
    }

    /// Why the VIP is in its state, as of now.
    pub fn reason(&self) -> String {
        match (
            self.cause,
            &self.drain,
            &self.definition.policy.lower_priority_file,
        ) {
            (Cause::Stopping, ..) => "felis is stopping".into(),
            (Cause::Drain, Some(drain), _) => drain.to_string(),
            (Cause::NewPrefixes, ..) => {
                "its prefixes are new, and have yet to earn their route".into()
            }
            (Cause::LowerPriorityFile, _, Some(path)) => {
                format!("{} exists", crate::text::one_line(&path.to_string_lossy()))
            }
            _ => self.blame_checks(),
        }
    }

    /// The checks that agree with the verdict or, under a negation, all of them.
    fn blame_checks(&self) -> String {
        let agrees = |run: &&CheckRun| run.streak.health == self.health;
        let plain =
            |at: usize, negated: bool| self.runs[at].streak.verdict(false).filter(|_| !negated);
        let is_plain = Health::of(self.definition.checks_policy.evaluate(&plain)) == self.health;
        let blamed: Vec<_> = match self
            .runs
            .iter()
            .filter(agrees)
            .map(CheckRun::describe)
            .collect::<Vec<_>>()
        {
            agreeing if is_plain && !agreeing.is_empty() => agreeing,
            _ => self.runs.iter().map(CheckRun::describe).collect(),
        };
        blamed.join("; ")
    }

    /// When the passing of time alone next changes something.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let closings = self
            .cohorts
            .iter()
            .filter_map(|cohort| cohort.deadline(self.definition.policy.drop_after));
        closings.chain(self.shadow_deadline()).min()
    }
}
