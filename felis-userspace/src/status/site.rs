//! The site's other nodes, as readers see them.

use std::collections::BTreeMap;

use felis_ebpf::encap;

use super::{store::StatusStore, view};
use crate::{dataplane::site::RemoteNodeStatus, text::some_of};

/// The size of the packets that clients commonly send.
const FULL_SIZE: u64 = 1500;

impl StatusStore {
    /// The site's status. `None` without a site.
    pub fn site(&self) -> Option<view::Site> {
        let status = self.inputs.site.as_ref()?.status.borrow().clone();
        let must_relay = self
            .inputs
            .vips
            .read(|vips| vips.values().any(|vip| vip.latest().keeps_connections));
        Some(view::Site {
            address: status.own,
            port: status.port,
            problem: status.problem,
            left_out: status.left_out,
            mtu_notice: if must_relay {
                mtu_notice(&status.nodes)
            } else {
                None
            },
            nodes: status
                .nodes
                .into_iter()
                .map(|node| node_view(node, must_relay))
                .collect(),
        })
    }

    pub(super) fn site_warnings(&self) -> Vec<String> {
        let Some(site) = self.site() else {
            return Vec::new();
        };
        let mut warnings = Vec::from_iter(site.problem);
        warnings.extend(site.left_out);
        for view::SiteNode {
            address, problem, ..
        } in site.nodes
        {
            if let Some(problem) = problem {
                warnings.push(format!("node {address}: {problem}"));
            }
        }
        warnings
    }

    /// Records an event whenever a node comes up or goes down, for ever.
    pub async fn record_site_events(&self) {
        let Some(mut changes) = self.inputs.site.as_ref().map(|site| site.status.clone()) else {
            return;
        };
        let mut known = BTreeMap::new();
        while changes.changed().await.is_ok() {
            for node in self.site().into_iter().flat_map(|site| site.nodes) {
                let before = known.insert(node.address, node.problem.clone()).flatten();
                if before != node.problem && (node.up || node.problem.is_some()) {
                    let message = match node.problem {
                        None => "up".into(),
                        Some(problem) if node.up => format!("up, but {problem}"),
                        Some(problem) => format!("down: {problem}"),
                    };
                    self.events.record(
                        view::EventKind::Site,
                        Some(node.address.to_string().into()),
                        message,
                    );
                }
            }
        }
    }
}

fn node_view(node: RemoteNodeStatus, must_relay: bool) -> view::SiteNode {
    let relay_problem = if must_relay {
        relay_problem(&node)
    } else {
        None
    };
    view::SiteNode {
        address: node.address,
        up: node.answers && (node.mtu.is_some() || !must_relay),
        relaying: node.mtu.is_some(),
        mtu: node.mtu,
        problem: node.greeting_problem.or(relay_problem),
    }
}

fn relay_problem(node: &RemoteNodeStatus) -> Option<String> {
    if node.dead_uplinks.is_empty() {
        return node.relay_problem.map(Into::into);
    }
    Some(format!(
        "it cannot be reached by {}, so connections that come in there cannot be relayed to it; \
             give the routers a path to each other",
        some_of(&node.dead_uplinks)
    ))
}

fn mtu_notice(nodes: &[RemoteNodeStatus]) -> Option<String> {
    let overhead = encap::overhead(nodes.first()?.address.is_ipv6()) as u64;
    let needed = FULL_SIZE + overhead;
    let mtu = nodes
        .iter()
        .filter_map(|node| node.mtu)
        .min()
        .filter(|mtu| *mtu < needed)?;
    let narrow = nodes.iter().filter(|node| node.mtu == Some(mtu));
    Some(format!(
        "the MTU to {} is {mtu}, so the client of a moved connection is told to send at most {} \
         bytes, and larger packets are relayed in fragments, which is slow; an MTU of {needed} \
         would spare both",
        some_of(narrow.map(|node| node.address.to_string())),
        mtu - overhead
    ))
}
