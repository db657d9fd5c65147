//! `/api/v1/routes`: what each session has written, beside what it might have.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

use super::{store::StatusStore, view};
use crate::{
    config::{Family, Name, Weight},
    engine::{PrefixGroup, VipState, VipStatus},
    routing::{
        EstablishedSession,
        bgp::{AdjRibOut, NextHop, SentRoute},
    },
};

/// A neighbor, and what it has been sent if its session is up.
pub struct Advertised {
    pub neighbor: Name,
    pub routes: Option<AdjRibOut>,
}

pub fn list(store: &StatusStore, neighbors: Vec<Advertised>) -> view::RouteList {
    let vips = store.inputs.vips.all();
    let mut owners = BTreeMap::new();
    for vip in &vips {
        for group in &vip.groups {
            owners.extend(group.prefixes.iter().map(|prefix| (*prefix, (vip, group))));
        }
    }

    let recipients = store.inputs.neighbors.recipients();
    let mut list = view::RouteList {
        routes: Vec::new(),
        not_sent: Vec::new(),
        default_routes: store.inputs.defaults.borrow().clone(),
    };
    for Advertised { neighbor, routes } in neighbors {
        let sent: BTreeMap<_, _> = routes
            .iter()
            .flat_map(AdjRibOut::sent)
            .map(|route| (route.prefix, route))
            .collect();
        let session = recipients
            .sessions
            .iter()
            .find(|session| session.neighbor == neighbor);
        for (prefix, (vip, group)) in owners
            .iter()
            .filter(|(prefix, _)| !sent.contains_key(prefix))
        {
            list.not_sent.push(view::UnsentRoute {
                neighbor: neighbor.clone(),
                prefix: *prefix,
                vip: vip.name.clone(),
                reason: why_not(prefix, vip, group, &neighbor, session),
            });
        }
        for (prefix, route) in sent {
            let vip = owners.get(&prefix).map(|(vip, _)| vip.name.clone());
            list.routes.push(sent_route(neighbor.clone(), vip, route));
        }
    }
    list
}

/// The routes of one VIP, and how many lines there was no room for.
pub(super) fn of_vip(
    store: &StatusStore,
    vip: &VipStatus,
    neighbors: &[Advertised],
) -> (view::RouteList, usize) {
    const MAX_LINES: usize = 1024;
    let recipients = store.inputs.neighbors.recipients();
    let mut list = view::RouteList::default();
    let groups = vip.groups.iter();
    let prefixes =
        groups.flat_map(|group| group.prefixes.iter().map(move |prefix| (*prefix, group)));
    let all = prefixes.clone().count() * neighbors.len();
    let lines =
        prefixes.flat_map(|(prefix, group)| neighbors.iter().map(move |to| (prefix, group, to)));

    for (prefix, group, Advertised { neighbor, routes }) in lines.take(MAX_LINES) {
        if let Some(route) = routes.as_ref().and_then(|routes| routes.sent_for(prefix)) {
            list.routes
                .push(sent_route(neighbor.clone(), Some(vip.name.clone()), route));
            continue;
        }
        let session = recipients
            .sessions
            .iter()
            .find(|session| session.neighbor == *neighbor);
        list.not_sent.push(view::UnsentRoute {
            neighbor: neighbor.clone(),
            prefix,
            vip: vip.name.clone(),
            reason: why_not(&prefix, vip, group, neighbor, session),
        });
    }
    (list, all.saturating_sub(MAX_LINES))
}

/// Why a route is not sent. `session` is `None` while the session is down.
fn why_not(
    prefix: &IpNet,
    vip: &VipStatus,
    group: &PrefixGroup,
    neighbor: &str,
    session: Option<&EstablishedSession>,
) -> String {
    if !vip.definition.policy.routes.are_for(neighbor) {
        "the neighbor is not among the VIP's `neighbors`".into()
    } else if vip.state == VipState::Withdrawn {
        format!("withdrawn: {}", vip.reason())
    } else if !group.has_earned() {
        "new, and yet to earn a route".into()
    } else if vip.definition.is_service && group.route.is_none() {
        vip.describe_endpoints_of(group.family())
    } else if session.is_some_and(|session| !session.wanted[Family::of(prefix)]) {
        "its family is not among the neighbor's `families`".into()
    } else if let Some(session) = session {
        session.obstacles[Family::of(prefix)]
            .unwrap_or("the router has yet to take it")
            .into()
    } else {
        "the session is not established".into()
    }
}

fn sent_route(neighbor: Name, vip: Option<Name>, route: SentRoute) -> view::SentRoute {
    let (next_hop, next_hop_link_local) = match route.next_hop {
        NextHop::Ipv4(address) => (address.into(), None),
        NextHop::Ipv6 { global, link_local } => (global.into(), link_local.map(IpAddr::from)),
    };
    view::SentRoute {
        neighbor,
        prefix: route.prefix,
        vip,
        next_hop,
        next_hop_link_local,
        origin: route.origin,
        as_path: route.as_path,
        communities: route.communities.iter().map(ToString::to_string).collect(),
        med: route.med,
        local_pref: route.local_pref,
        weight: route.weight.map(Weight::number),
    }
}
