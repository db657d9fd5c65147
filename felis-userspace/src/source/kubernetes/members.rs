//! The site that `site.node_selector` makes of the Nodes.

use std::{collections::BTreeMap, net::IpAddr};

use felis_ebpf::site::NODES;
use k8s_openapi::{api::core::v1, jiff::Timestamp};
use kube::{Api, Client};

use super::{node::internal_addresses, watch::Summary};
use crate::{
    config::{Family, Name, is_routable},
    host::SiteMembers,
    text::some_of,
};

/// A Node that the selector picks.
pub struct SelectedNode {
    created: Timestamp,
    addresses: Vec<IpAddr>,
}

impl Summary for SelectedNode {
    type Object = v1::Node;

    fn api(client: Client, _selector: Option<&str>) -> Api<v1::Node> {
        Api::all(client)
    }

    fn labels(selector: Option<&str>) -> Option<String> {
        selector.map(Into::into)
    }

    fn of(node: v1::Node) -> Option<Self> {
        let mut addresses = internal_addresses(&node.status.unwrap_or_default());
        addresses.retain(|address| is_routable(*address));
        Some(Self {
            created: node.metadata.creation_timestamp?.0,
            addresses,
        })
    }
}

impl SelectedNode {
    fn address(&self, family: Family) -> Option<IpAddr> {
        let mut addresses = self.addresses.iter().copied();
        addresses.find(|address| Family::of_address(*address) == family)
    }
}

/// The site as the node named `own` sees it. Past the limit, every node picks the same ones, and a
/// new one displaces none.
pub fn choose(selected: &BTreeMap<Name, SelectedNode>, own: &str) -> SiteMembers {
    let Some(this_node) = selected.get(own) else {
        return SiteMembers::outside("site.node_selector does not pick this Node");
    };
    let mut families = Family::BOTH.into_iter();
    let Some(family) = families.find(|family| this_node.address(*family).is_some()) else {
        return SiteMembers::outside("this Node has no InternalIP");
    };

    let mut by_age: Vec<_> = selected.iter().collect();
    by_age.sort_by_key(|(_, node)| node.created);
    let (mut nodes, mut unreachable, mut excess) = (Vec::new(), Vec::new(), Vec::new());
    for (name, node) in by_age {
        match node.address(family) {
            None => unreachable.push(&**name),
            Some(address) if nodes.contains(&address) => {}
            Some(_) if nodes.len() == NODES => excess.push(&**name),
            Some(address) => nodes.push(address),
        }
    }
    nodes.sort();

    let mut members = SiteMembers::of(nodes);
    let too_many = format!(
        "site.node_selector picks {} Nodes, and a site has only the oldest {NODES}",
        selected.len()
    );
    if excess.contains(&own) {
        return SiteMembers::outside(&too_many);
    } else if !excess.is_empty() {
        let left_out = some_of(excess);
        members.warnings.push(format!(
            "{too_many}; connections that move to or from {left_out} break"
        ));
    }
    if !unreachable.is_empty() {
        members.warnings.push(format!(
            "the site lacks {}, for want of an {} InternalIP",
            some_of(unreachable),
            family.name()
        ));
    }
    members
}
