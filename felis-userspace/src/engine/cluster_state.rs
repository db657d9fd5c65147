//! What Kubernetes says of this node and its Services. It bounds what their checks can earn.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::drain::Drain;
use crate::config::{Name, PerFamily, ProbeTargets, Vip};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ClusterState {
    /// The node's cordon, which acts as a drain of the node does.
    pub cordon: Option<Arc<Drain>>,
    /// Why no Service may have a route from this node.
    #[serde(rename = "embargo")]
    pub exclusion: Option<Arc<str>>,
    /// Why kube-proxy is not ready. The rules that it has written still work, but may be stale.
    pub proxy_problem: Option<Arc<str>>,
    #[serde(rename = "backings")]
    pub endpoint_states: BTreeMap<Name, EndpointState>,
}

/// The state of one Service's endpoints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EndpointState {
    /// Whether only this node's endpoints count.
    pub is_local: bool,
    /// Whether the Service allows its addresses to be shared, and so may bear on another's VIP.
    #[serde(default)]
    pub may_share: bool,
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

impl ClusterState {
    /// The best endpoints of the other Services that have a VIP's addresses.
    pub(super) fn endpoints_of_sharers(&self, vip: &Vip) -> PerFamily<Endpoints> {
        let mut best = PerFamily::<Endpoints>::default();
        for (family, name) in &vip.shared_with {
            if let Some(state) = self.endpoint_states.get(name) {
                best[*family] = best[*family].max(state.endpoints[*family]);
            }
        }
        best
    }
}

impl Endpoints {
    /// Whether a packet that this node is sent would reach one.
    pub fn serve(self) -> bool {
        self >= Self::Terminating
    }
}
