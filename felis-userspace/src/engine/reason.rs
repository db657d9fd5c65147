//! Why a VIP is in its state, in words.

use super::{
    cluster_state::Endpoints,
    health::{CheckRun, Health},
    hold::RouteLevel,
    prefix_group::PrefixGroup,
    vip::{StateCause, VipStatus},
};
use crate::{
    config::{FailAction, Family, PerFamily},
    text::one_line,
};

impl VipStatus {
    /// Why the VIP is in its state, as of now.
    pub fn reason(&self) -> String {
        let priority_file = &self.definition.policy.lower_priority_file;
        match (self.cause, &self.drain, priority_file) {
            (StateCause::Stopping, ..) => "felis is stopping".into(),
            (StateCause::Drain, Some(drain), _) => drain.to_string(),
            (StateCause::Drain, None, _) => self.describe_wavering_checks(),
            (StateCause::DefaultRoute, ..) => describe_missing_defaults(self.lacks_default_route),
            (StateCause::Exclusion, ..) => self.exclusion.as_deref().unwrap_or_default().into(),
            (StateCause::Endpoints, ..) => self.describe_endpoints(),
            (StateCause::Proxy, ..) => self.proxy_problem.as_deref().unwrap_or_default().into(),
            (StateCause::Hold, ..) => {
                "held down, because it failed again soon after recovering".into()
            }
            (StateCause::NewPrefixes, ..) => {
                "its prefixes are new, and have yet to earn their route".into()
            }
            (StateCause::LowerPriorityFile, _, Some(path)) => {
                format!("{} exists", one_line(&path.to_string_lossy()))
            }
            _ if self.runs.is_empty() || self.relies_on_sharers => self.describe_endpoints(),
            _ => self.blame_checks(),
        }
    }

    /// A drain or a failure that `reason` does not tell of, because the other comes first.
    pub fn other_trouble(&self) -> Option<String> {
        let drain = self.drain.as_ref()?;
        if self.cause != StateCause::Drain {
            Some(format!("also {drain}"))
        } else if self.lacks_default_route.any() {
            Some(format!(
                "also {}",
                describe_missing_defaults(self.lacks_default_route)
            ))
        } else if self.health == Health::Healthy {
            None
        } else if self.best_endpoints() == Endpoints::None {
            Some(format!("also {}", self.describe_endpoints()))
        } else {
            Some(format!("also {}", self.blame_checks()))
        }
    }

    fn describe_wavering_checks(&self) -> String {
        let wavering = self.runs.iter().filter(|run| run.is_wavering());
        let descriptions: Vec<_> = wavering.map(CheckRun::describe_wavering).collect();
        format!("undrained, but {}", descriptions.join("; "))
    }

    fn describe_endpoints(&self) -> String {
        if let Some(problem) = &self.proxy_problem
            && self.best_endpoints() == Endpoints::Unreachable
        {
            return problem.to_string();
        } else if self.endpoint_state.is_none() && self.best_endpoints() == Endpoints::None {
            return "its Service is gone, or has no address".into();
        }
        let families = self.groups.iter().map(PrefixGroup::family);
        let of_each = families.map(|family| self.describe_endpoints_of(family));
        of_each.collect::<Vec<_>>().join("; ")
    }

    pub fn describe_endpoints_of(&self, family: Family) -> String {
        let is_local = self.endpoint_state.as_ref().is_some_and(|own| own.is_local);
        let place = if is_local { " on this node" } else { "" };
        let endpoint = format!("{} endpoint", family.name());
        match self.endpoints(family) {
            Endpoints::None if self.relies_on_sharers => self.blame_checks(),
            Endpoints::None => format!("no {endpoint}{place} serves"),
            Endpoints::Unreachable => format!("kube-proxy has no path to an {endpoint} yet"),
            Endpoints::Terminating => format!("every {endpoint}{place} is terminating"),
            Endpoints::Ready => format!("an {endpoint}{place} is ready"),
        }
    }

    /// Describes the checks whose health is the VIP's. If a negated check bears on that, it
    /// describes them all.
    fn blame_checks(&self) -> String {
        let unless_negated = |at: usize, negated: bool| {
            if negated {
                None
            } else {
                self.runs[at].streak.verdict(false)
            }
        };
        let negation_matters = Health::of(self.definition.verdict(&unless_negated)) != self.health;

        let mut blamed: Vec<_> = self
            .runs
            .iter()
            .filter(|run| run.streak.health == self.health)
            .collect();
        if negation_matters || blamed.is_empty() {
            blamed = self.runs.iter().collect();
        }
        let descriptions: Vec<_> = blamed.into_iter().map(CheckRun::describe).collect();
        let mut reason = descriptions.join("; ");
        if self.definition.policy.fail_action == FailAction::LowerPriority
            && self.level() == RouteLevel::NoRoute
        {
            reason.push_str("; `withdraw_unless` is not true");
        }
        reason
    }
}

/// A sentence such as `this host has no IPv6 default route to reply by`.
pub fn describe_missing_defaults(families: PerFamily<bool>) -> String {
    let names: Vec<_> = families.selected().map(Family::name).collect();
    format!(
        "this host has no {} default route to reply by",
        names.join(" or ")
    )
}
