//! The order in which routers are to prefer the nodes, and the route that stands for each place in
//! it.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Index,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    route::{Attributes, Community, Origin, Route},
    weight::Weight,
};

/// A route's priority, the best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    Normal,
    /// The VIP serves, and would rather not: its `lower_priority_file` exists, its endpoints are
    /// terminating, or kube-proxy is not ready.
    Lower,
    Drained,
    Failed,
    FailedAndDrained,
}

impl Priority {
    /// Whether traffic that follows such a route is answered.
    pub fn is_healthy(self) -> bool {
        self <= Self::Drained
    }
}

/// A VIP's route for each priority.
#[derive(Debug, PartialEq)]
pub struct PriorityRoutes([Arc<Route>; 5]);

impl PriorityRoutes {
    /// Derives the worse routes from `lower`. Each has 65535:0, or a router that acts on that
    /// community would prefer a failed node to a drained one. ORIGIN orders them for every router.
    pub fn new(normal: &Route, lower: Attributes) -> Self {
        let drained = Attributes {
            origin: Origin::Egp,
            communities: &lower.communities | &[Community::GRACEFUL_SHUTDOWN].into(),
            ..lower
        };
        let failed = Attributes {
            origin: Origin::Incomplete,
            ..drained.clone()
        };
        // ORIGIN has no fourth value. eBGP goes by the longer path, and iBGP by the higher MED.
        let failed_and_drained = Attributes {
            prepend: Attributes::MAX_PREPEND.min(failed.prepend + 1),
            med: Some(failed.med.unwrap_or(0).saturating_add(1)),
            ..failed.clone()
        };
        let all = [
            (*normal.attributes).clone(),
            lower,
            drained,
            failed,
            failed_and_drained,
        ];
        Self(all.map(|attributes| Arc::new(normal.with(attributes))))
    }

    /// Whether the routes go to this neighbor.
    pub fn are_for(&self, neighbor: &str) -> bool {
        self[Priority::Normal].is_for(neighbor)
    }

    /// Whether the file keeps the routes from every neighbor.
    pub fn are_for_nobody(&self) -> bool {
        self[Priority::Normal]
            .neighbors
            .as_ref()
            .is_some_and(BTreeSet::is_empty)
    }

    /// The weight that the file gives.
    pub fn weight(&self) -> Option<Weight> {
        self[Priority::Normal].attributes.weight
    }
}

impl Index<Priority> for PriorityRoutes {
    type Output = Arc<Route>;

    fn index(&self, priority: Priority) -> &Arc<Route> {
        &self.0[priority as usize]
    }
}

/// The distinct routes. Thousands of VIPs tend to have the same few, and share one copy of each.
#[derive(Default)]
pub(super) struct SharedRoutes(HashMap<(Route, Attributes), Arc<PriorityRoutes>>);

impl SharedRoutes {
    pub fn share(&mut self, normal: Route, lower: Attributes) -> Arc<PriorityRoutes> {
        let entry = self.0.entry((normal, lower));
        let routes = entry.or_insert_with_key(|(normal, lower)| {
            Arc::new(PriorityRoutes::new(normal, lower.clone()))
        });
        routes.clone()
    }
}
