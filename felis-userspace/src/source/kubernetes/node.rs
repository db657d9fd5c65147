//! What felis keeps of its own Node.

use std::net::IpAddr;

use k8s_openapi::api::core::v1;
use kube::{Api, Client};

use super::watch::Summary;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

pub struct Node {
    pub is_cordoned: bool,
    /// Why the node must not be sent any Service's traffic.
    pub exclusion_reason: Option<String>,
    pub addresses: Vec<IpAddr>,
}

impl Summary for Node {
    type Object = v1::Node;

    fn api(client: Client, _name: Option<&str>) -> Api<v1::Node> {
        Api::all(client)
    }

    fn fields(name: Option<&str>) -> Option<String> {
        name.map(|name| format!("metadata.name={name}"))
    }

    fn of(node: v1::Node) -> Option<Self> {
        let status = node.status.unwrap_or_default();
        let mut conditions = status.conditions.iter().flatten();
        let lacks_network = conditions
            .any(|condition| condition.type_ == "NetworkUnavailable" && condition.status == "True");
        let labels = node.metadata.labels.unwrap_or_default();
        let exclusion_reason = if lacks_network {
            Some("the node's condition is NetworkUnavailable".into())
        } else {
            labels
                .contains_key(EXCLUDED)
                .then(|| format!("the node has the label {EXCLUDED}"))
        };

        let addresses = status.addresses.iter().flatten();
        let internal = addresses.filter(|address| address.type_ == "InternalIP");
        Some(Self {
            is_cordoned: node.spec.and_then(|spec| spec.unschedulable) == Some(true),
            exclusion_reason,
            addresses: internal
                .filter_map(|address| address.address.parse().ok())
                .collect(),
        })
    }
}
