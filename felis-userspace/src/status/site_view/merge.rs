//! From the nodes' reports to one view.

use std::{collections::BTreeSet, net::IpAddr, time::Instant};

use super::{
    json::{Node, Rates, SiteView, State, Vip, VipOnNode},
    report::{Report, VipReport},
    warnings,
};
use crate::{
    clock,
    config::{Name, Priority},
    status::node_request::NodeRequestError,
};

type NodeReport = (IpAddr, Result<Report, NodeRequestError>);

pub(super) fn merge(
    reports: &[NodeReport],
    own: IpAddr,
    limit: usize,
    min_serving: usize,
) -> SiteView {
    let known = || {
        reports
            .iter()
            .filter_map(|(_, report)| report.as_ref().ok())
    };
    let total = known()
        .filter_map(|report| report.rates.routed_pps)
        .fold(0, u64::saturating_add);
    let nodes: Vec<_> = reports.iter().map(|report| node(report, total)).collect();

    // Each node has sent its first names, so the first of them all are on no node's next page.
    let names: BTreeSet<_> = known()
        .flat_map(|report| &report.vips)
        .map(|vip| &vip.name)
        .collect();
    let vips: Vec<_> = names
        .iter()
        .take(limit)
        .map(|name| vip(name, reports, &nodes, min_serving))
        .collect();
    let last = vips.last().map(|vip| vip.name.clone());
    SiteView {
        now: clock::wall(Instant::now()),
        address: own,
        min_serving,
        warnings: warnings::of_nodes(&nodes),
        next: if names.len() > limit { last } else { None },
        nodes,
        vips,
    }
}

fn share(part: Option<u64>, total: u64) -> Option<f64> {
    let ratio = part? as f64 / total as f64;
    (total > 0).then(|| (ratio * 1e4).round() / 1e4)
}

fn node((address, report): &NodeReport, total: u64) -> Node {
    let known = report.as_ref().ok();
    let rates = known.map_or_else(Rates::default, |report| report.rates);
    Node {
        address: *address,
        up: !matches!(report, Err(NodeRequestError::Silent(_))),
        problem: match report {
            Ok(report) => report.not_ready.clone().or(report.blind_spot.clone()),
            Err(unknown) => Some(unknown.to_string()),
        },
        hostname: known.map(|report| report.hostname.clone()),
        version: match report {
            Ok(report) => Some(report.version.clone()),
            Err(NodeRequestError::Outdated) => Some("0.2.0".into()),
            Err(_) => None,
        },
        config_digest: known.map(|report| report.config_digest.clone()),
        ready: known.map(|report| report.not_ready.is_none()),
        drain: known.and_then(|report| report.drain.clone()),
        weight_percent: known.and_then(|report| report.weight_percent),
        announced: known.map(|report| report.announced),
        vips: known.map(|report| report.all_vips),
        rates,
        share: share(rates.routed_pps, total),
    }
}

fn vip(name: &Name, reports: &[NodeReport], nodes: &[Node], min_serving: usize) -> Vip {
    let found: Vec<_> = reports
        .iter()
        .map(|(_, report)| report.as_ref().ok()?.vip(name))
        .collect();
    let known = || found.iter().flatten();
    let total = known()
        .filter_map(|vip| vip.routed_pps)
        .fold(0, u64::saturating_add);

    let on_nodes = reports.iter().zip(&found).map(|((address, report), &vip)| {
        let (state_name, reason) = match (vip, report) {
            (Some(vip), _) => (vip.state.into(), vip.reason.clone()),
            (None, Ok(_)) => (State::Absent, "the node has no such VIP".into()),
            (None, Err(unknown)) => (State::Unknown, unknown.to_string()),
        };
        let routed_pps = vip.and_then(|vip| vip.routed_pps);
        VipOnNode {
            address: *address,
            state_name,
            reason,
            priority: vip.and_then(|vip| vip.priority),
            drain: vip.and_then(|vip| vip.drain.clone()),
            weight: vip.and_then(|vip| vip.weight),
            passed_pps: vip.and_then(|vip| vip.passed_pps),
            routed_pps,
            share: share(routed_pps, total),
        }
    });
    let is_serving = |vip: &&&VipReport| {
        vip.priority
            .is_some_and(|priority| priority < Priority::Drained)
    };
    let mut vip = Vip {
        name: name.clone(),
        serving: known().filter(is_serving).count(),
        warnings: Vec::new(),
        nodes: on_nodes.collect(),
    };
    vip.warnings = if known().any(|vip| vip.is_balanced) {
        warnings::of_balanced(&vip, nodes, min_serving)
    } else {
        Vec::from_iter(warnings::too_few(&vip, 1))
    };
    vip
}
