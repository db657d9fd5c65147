//! What a view of the site points out.

use std::collections::BTreeMap;

use super::{
    json::{Node, State, Vip, VipOnNode},
    report::RATE_WINDOW,
};
use crate::text::{count, some_of};

/// How many packets a node must be due within the window before their absence means anything.
const MIN_DUE_PACKETS: f64 = 20.0;

/// How far a node's traffic may be from its due: by this part of it, or by as many standard
/// deviations of a count of random packets.
const MAX_DEVIATION: f64 = 0.25;
const MAX_SIGMAS: f64 = 4.0;

pub(super) fn of_nodes(nodes: &[Node]) -> Vec<String> {
    let mut warnings = Vec::new();
    let unknown = some_of(
        nodes
            .iter()
            .filter(|node| node.ready.is_none())
            .map(Node::label),
    );
    if !unknown.is_empty() {
        warnings.push(format!(
            "there is no report from {unknown}, so the counts and shares leave that out"
        ));
    }

    let mut by_digest = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        if let Some(digest) = &node.config_digest {
            by_digest.entry(digest).or_default().push(node.label());
        }
    }
    if by_digest.len() > 1 {
        let mut groups = Vec::from_iter(by_digest);
        groups.sort_by_key(|(_, labels)| labels.len());
        let groups = groups
            .iter()
            .map(|(digest, labels)| format!("{digest} ({})", some_of(labels)));
        warnings.push(format!(
            "the files differ by more than each node's own values: {}",
            some_of(groups)
        ));
    }
    warnings
}

pub(super) fn too_few(vip: &Vip, min_serving: usize) -> Option<String> {
    let has_unknown = vip
        .nodes
        .iter()
        .any(|node| node.state_name == State::Unknown);
    let known = if has_unknown {
        ", of those that have reported"
    } else {
        ""
    };
    match vip.serving {
        0 => Some(format!("no node serves it{known}")),
        serving if serving < min_serving => Some(format!(
            "it is served by {}{known}, and site.min_serving is {min_serving}",
            count(serving, "node")
        )),
        _ => None,
    }
}

/// The warnings of a VIP for which routers choose among the nodes.
pub(super) fn of_balanced(vip: &Vip, nodes: &[Node], min_serving: usize) -> Vec<String> {
    let mut warnings = Vec::from_iter(too_few(vip, min_serving));
    let all = || vip.nodes.iter().zip(nodes);
    let with_vip = all()
        .filter(|(on, _)| on.state_name != State::Absent)
        .count();
    if warnings.is_empty() && vip.serving == 1 && with_vip > 1 {
        warnings.push(format!("only one of {with_vip} nodes is known to serve it"));
    }

    // Only a 0.2.0 node has a version and no report, and it cannot send a weight.
    let unweighted = all().filter(|(on, node)| {
        on.priority.is_some() && on.weight.is_none()
            || node.ready.is_none() && node.version.is_some()
    });
    let unweighted = some_of(unweighted.map(|(_, node)| node.label()));
    let has_weights = all().any(|(on, _)| on.weight.is_some());
    if has_weights && !unweighted.is_empty() {
        warnings.push(format!(
            "no weight is sent by {unweighted}, so routers ignore those of the others"
        ));
    }

    let best = all().filter_map(|(on, _)| on.priority).min();
    let preferred = all()
        .filter(|(on, _)| on.priority.is_some() && on.priority == best && on.routed_pps.is_some());
    let shares = Share::of(preferred.collect(), has_weights && unweighted.is_empty());
    let idle = shares
        .iter()
        .filter(|share| share.packets == 0.0 && share.due >= MIN_DUE_PACKETS);
    let idle = some_of(idle.map(|share| share.node.label()));
    if !idle.is_empty() {
        warnings.push(format!(
            "it is announced by {idle}, and only other nodes get its traffic"
        ));
    } else if let Some(far) = far_from_weights(&shares) {
        warnings.push(format!(
            "its shares are far from the weights, as when a router ignores them: {far}"
        ));
    }
    warnings
}

/// What one of the nodes that routers prefer has got within the window, and what it was due.
struct Share<'a> {
    node: &'a Node,
    weight: f64,
    packets: f64,
    due: f64,
}

impl<'a> Share<'a> {
    fn of(preferred: Vec<(&VipOnNode, &'a Node)>, is_weighted: bool) -> Vec<Self> {
        let shares = preferred.into_iter().map(|(on, node)| Self {
            node,
            weight: if is_weighted {
                on.weight.unwrap_or(0.0)
            } else {
                1.0
            },
            packets: on.routed_pps.unwrap_or(0) as f64 * RATE_WINDOW.as_secs_f64(),
            due: 0.0,
        });
        let mut shares: Vec<_> = shares.collect();
        let weights: f64 = shares.iter().map(|share| share.weight).sum();
        let packets: f64 = shares.iter().map(|share| share.packets).sum();
        for share in &mut shares {
            share.due = packets * share.weight / weights;
        }
        shares
    }

    fn is_far(&self) -> bool {
        let allowed = (MAX_DEVIATION * self.due).max(MAX_SIGMAS * self.due.max(1.0).sqrt());
        (self.packets - self.due).abs() > allowed
    }
}

/// The nodes whose shares are far from their weights. Among equal weights that is only the luck of
/// the routers' hash.
fn far_from_weights(shares: &[Share]) -> Option<String> {
    let are_equal = shares.is_sorted_by(|a, b| a.weight.total_cmp(&b.weight).is_eq());
    let total: f64 = shares.iter().map(|share| share.packets).sum();
    let far = some_of(shares.iter().filter(|share| share.is_far()).map(|share| {
        let [got, due] = [share.packets, share.due].map(|packets| 100.0 * packets / total);
        format!("{} gets {got:.0}% and is due {due:.0}%", share.node.label())
    }));
    (!are_equal && !far.is_empty()).then_some(far)
}
