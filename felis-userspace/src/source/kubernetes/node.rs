//! What felis keeps of its own Node.

use std::net::IpAddr;

use k8s_openapi::api::core::v1;
use kube::{Api, Client};

use super::watch::Summary;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

pub struct Node {
    pub is_cordoned: bool,
    lacks_network: bool,
    is_excluded: bool,
    pub addresses: Vec<IpAddr>,
}

impl Node {
    /// Why the node must not be sent any Service's traffic.
    pub fn exclusion_reason(&self, ignores_label: bool) -> Option<String> {
        if self.lacks_network {
            Some("the node's condition is NetworkUnavailable".into())
        } else if self.is_excluded && !ignores_label {
            Some(format!(
                "the node has the label {EXCLUDED}; see kubernetes.ignore_exclude_label"
            ))
        } else {
            None
        }
    }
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
        let is_false = |value: &String| ["false", "f", "0"].contains(&&*value.to_lowercase());
        Some(Self {
            is_cordoned: node.spec.and_then(|spec| spec.unschedulable) == Some(true),
            lacks_network,
            is_excluded: labels.get(EXCLUDED).is_some_and(|value| !is_false(value)),
            addresses: internal_addresses(&status),
        })
    }
}

pub fn internal_addresses(status: &v1::NodeStatus) -> Vec<IpAddr> {
    let addresses = status.addresses.iter().flatten();
    let internal = addresses.filter(|address| address.type_ == "InternalIP");
    internal
        .filter_map(|address| address.address.parse().ok())
        .collect()
}
