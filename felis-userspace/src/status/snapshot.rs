//! `/status` and `/api/v1/traffic`, made from the board.

use std::sync::Arc;

use serde::Deserialize;

use super::{NeighborFeed, StatusStore, view};
use crate::{
    clock::wall,
    config::Name,
    dataplane::xdp::TrafficReading,
    engine::{CheckRun, VipState, VipStatus},
    routing::bgp::{Family, Negotiated, PerFamily},
    sync::lock,
};

/// Lets the page stay quick however many VIPs there are.
#[derive(Debug, Default, Deserialize)]
pub struct Selection {
    /// Part of a name or a prefix.
    q: Option<String>,
    state: Option<VipState>,
    /// With a limit, the VIPs that are not announced come first.
    limit: Option<usize>,
}

impl Selection {
    fn matcher(&self) -> impl Fn(&&Arc<VipStatus>) -> bool {
        let text = self
            .q
            .as_deref()
            .map(str::to_lowercase)
            .filter(|text| !text.is_empty());
        move |vip| {
            let vip_has = |text: &String| {
                vip.latest().name.to_lowercase().contains(text)
                    || vip
                        .latest()
                        .prefixes
                        .iter()
                        .any(|p| p.to_string().contains(text))
            };
            self.state.is_none_or(|state| state == vip.state) && text.as_ref().is_none_or(vip_has)
        }
    }
}

pub fn status(store: &StatusStore, selection: &Selection) -> view::Status {
    let all = store.vips();
    let reading = store.traffic();
    let mut selected: Vec<_> = all.iter().filter(selection.matcher()).collect();
    let matched = selected.len();
    if let Some(limit) = selection.limit {
        selected.sort_by_key(|vip| vip.state == VipState::Announced);
        selected.truncate(limit);
    }
    let sessions = store
        .neighbors
        .iter()
        .filter_map(|feed| Some((feed.neighbor.name.clone(), feed.bgp.borrow().negotiated?)));
    let obstructed: Vec<_> = sessions
        .filter(|(_, session)| session.obstacles != PerFamily::default())
        .collect();
    let count = |state| all.iter().filter(|vip| vip.state == state).count();
    let pending = all
        .iter()
        .filter(|vip| vip.shadow.is_some())
        .map(|vip| vip.definition.name.clone());
    let config = lock(&store.config).clone();
    let drains = lock(&store.drains).clone();
    let interfaces = lock(&store.interfaces).clone();
    view::Status {
        version: crate::VERSION.into(),
        commit: crate::COMMIT.into(),
        hostname: hostname(),
        asn: store.router.asn.0,
        router_id: store.router.id,
        started_at: wall(store.started),
        not_ready: store.not_ready(),
        drains,
        totals: view::Totals {
            announced: count(VipState::Announced),
            pessimized: count(VipState::Pessimized),
            withdrawn: count(VipState::Withdrawn),
            matched,
            traffic: reading.as_ref().map(|reading| reading.grand_total().into()),
        },
        vips: selected
            .iter()
            .map(|status| vip(status, reading.as_ref(), &obstructed))
            .collect(),
        peers: store.neighbors.iter().map(peer).collect(),
        interfaces,
        config: view::Config {
            pending_vips: pending.collect(),
            ..config
        },
    }
}

pub fn hostname() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

pub fn traffic(store: &StatusStore) -> view::TrafficSample {
    let vips = store.vips();
    let reading = store.traffic().unwrap_or_default();
    let uptime_seconds = store.started.elapsed().as_secs_f64();
    let vips = vips.iter().map(|vip| view::VipTraffic {
        name: vip.definition.name.clone(),
        state_name: vip.state,
        traffic: reading.total(vip.latest().prefixes.iter()).into(),
    });
    view::TrafficSample {
        uptime_seconds,
        counting: store.is_counting(),
        vips: vips.collect(),
    }
}

pub fn vip(
    status: &VipStatus,
    reading: Option<&TrafficReading>,
    sessions: &[(Name, Negotiated)],
) -> view::Vip {
    let prefixes = &status.latest().prefixes;
    let closed = status
        .cohorts
        .iter()
        .filter(|cohort| cohort.dropping)
        .flat_map(|cohort| cohort.prefixes.iter());
    let checks = status
        .runs
        .iter()
        .map(|run| check(run, false))
        .chain(status.shadow_runs().iter().map(|run| check(run, true)));
    view::Vip {
        name: status.definition.name.clone(),
        prefix: prefixes.first().copied(),
        prefixes: prefixes.to_vec(),
        state_name: status.state,
        health_name: status.health,
        reason: status.reason(),
        last_transition_at: wall(status.since),
        last_transition_reason: status.transition_reason.clone(),
        pending: status.shadow.is_some(),
        dropping: reading
            .is_some_and(|reading| closed.clone().any(|prefix| !reading.never_drops(prefix))),
        drain: status.drain.clone(),
        notes: notes(status, sessions),
        checks: checks.collect(),
        traffic: reading.map(|reading| reading.total(prefixes.iter()).into()),
    }
}

fn notes(status: &VipStatus, sessions: &[(Name, Negotiated)]) -> Vec<String> {
    let mut notes = Vec::new();
    for (neighbor, session) in sessions
        .iter()
        .filter(|(name, _)| status.definition.policy.normal.is_for(name))
    {
        let is_used = |family: &Family| {
            status
                .latest()
                .prefixes
                .iter()
                .any(|prefix| Family::of(prefix) == *family)
        };
        let obstacles = Family::BOTH
            .into_iter()
            .filter(is_used)
            .filter_map(|family| session.obstacles[family]);
        notes.extend(obstacles.map(|obstacle| format!("cannot be sent to {neighbor}: {obstacle}")));
    }
    for cohort in status
        .cohorts
        .iter()
        .filter(|cohort| status.state != VipState::Withdrawn && !cohort.has_earned())
    {
        let prefixes = crate::text::some_of(cohort.prefixes.iter().map(ToString::to_string));
        notes.push(format!("new, and yet to earn a route: {prefixes}"));
    }
    notes
}

fn check(run: &CheckRun, shadow: bool) -> view::Check {
    let report = run.last.as_ref().map(|(_, report)| report);
    view::Check {
        name: run.check.name.clone(),
        r#type: run.check.spec.kind().as_str().into(),
        health_name: run.streak.health,
        shadow,
        consecutive_passes: run.streak.passes,
        consecutive_failures: run.streak.failures,
        last_check_at: run.last.as_ref().map(|(at, _)| wall(*at)),
        last_result: report.map(|report| report.outcome.as_str().into()),
        last_detail: report.map(|report| report.detail.to_string()),
        last_duration_seconds: report.map(|report| report.took.as_secs_f64()),
    }
}

fn peer(feed: &NeighborFeed) -> view::Peer {
    let status = feed.bgp.borrow().clone();
    let bfd = feed.bfd.as_ref().map(|bfd| *bfd.borrow());
    view::Peer {
        name: feed.neighbor.name.clone(),
        address: feed.neighbor.address.to_string(),
        peer_asn: feed.neighbor.asn.0,
        required: feed.neighbor.required,
        session_state: status.state,
        since: wall(status.since),
        flaps: status.flaps,
        routes_advertised: status.routes,
        negotiated: status.negotiated.map(|session| view::Negotiated {
            router_id: session.router_id,
            local_address: session.local_address,
            hold_time_seconds: session.hold.as_secs(),
            keepalive_time_seconds: session.keepalive.as_secs_f64(),
            families: Family::BOTH
                .iter()
                .filter(|family| session.families[**family])
                .map(|f| f.as_str().into())
                .collect(),
            capabilities: session
                .capabilities
                .iter()
                .filter(|(_, agreed)| *agreed)
                .map(|(name, _)| (*name).into())
                .collect(),
        }),
        last_error: status.last_failure.map(|failure| failure.to_string()),
        hint: status.hint.map(Into::into),
        bfd: bfd.map(|bfd| view::Bfd {
            state: bfd.state,
            transmit_interval_seconds: bfd.transmit_interval.as_secs_f64(),
            detection_time_seconds: bfd.detection_time.map(|time| time.as_secs_f64()),
            last_error: bfd.last_failure.map(Into::into),
        }),
    }
}
