//! What Kubernetes says of this node and its Services. It bounds what their checks can earn.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::drain::Drain;
use crate::config::{Family, Name, PerFamily, ProbeTargets};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ClusterState {
    /// The node's cordon, which acts as a drain of the node does.
    pub cordon: Option<Arc<Drain>>,
    /// Why no Service may have a route from this node.
    #[serde(rename = "embargo")]
    pub exclusion: Option<Arc<str>>,
    #[serde(rename = "backings")]
    pub endpoint_states: BTreeMap<Name, EndpointState>,
}

/// The state of one Service's endpoints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EndpointState {
    /// Whether only this node's endpoints count.
    pub is_local: bool,
    pub endpoints: PerFamily<Endpoints>,
    /// Where the Service's checks go. `None` if nowhere. A take-over hands these on with the
    /// Service.
    #[serde(skip)]
    pub targets: Option<ProbeTargets>,
}

/// The best endpoints of one family. Worst first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Endpoints {
    #[default]
    None,
    /// There are endpoints, but kube-proxy may have no path to them yet.
    Unreachable,
    /// The endpoints are terminating, and still serve.
    Terminating,
    Ready,
}

impl EndpointState {
    pub fn describe(&self, family: Family) -> String {
        let place = if self.is_local { " on this node" } else { "" };
        let endpoint = format!("{} endpoint", family.name());
        match self.endpoints[family] {
            Endpoints::None => format!("no {endpoint}{place} serves"),
            Endpoints::Unreachable => format!("kube-proxy has no path to an {endpoint} yet"),
            Endpoints::Terminating => format!("every {endpoint}{place} is terminating"),
            Endpoints::Ready => format!("an {endpoint}{place} is ready"),
        }
    }
}
