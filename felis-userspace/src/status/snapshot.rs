//! `/status`, made from the store.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::atomic::Ordering,
    time::Instant,
};

use ipnet::IpNet;

use super::{
    categories::{CategorizedVip, SessionsAndTraffic},
    cluster::ClusterFeed,
    counters::VipCounters,
    selection::Selection,
    store::StatusStore,
    unheld::holders,
    view::{self, VipCategory},
};
use crate::{
    clock::wall,
    config::{Percent, Weight},
    dataplane::xdp::{Counters, TrafficReading},
    engine::{CheckRun, Endpoints, VipState, VipStatus},
    routing::{
        EstablishedSession, NeighborFeed,
        bgp::{Family, Negotiated},
    },
    sync::lock,
    text,
};

pub fn status(store: &StatusStore, selection: &Selection) -> view::Status {
    let all = store.inputs.vips.all();
    let mut observed = SessionsAndTraffic::of(store);
    let read_at = Instant::now();
    let routes_version = store.inputs.routes.wanted().borrow().version;

    let categorized: Vec<_> = all.iter().map(|vip| observed.categorize(vip)).collect();
    let selected = selection.choose(&categorized, observed.rates.as_ref());

    let reading = observed.reading.as_deref();
    let counts = reading.map(|reading| reading.sum(reading.prefixes()));
    let categories = count_categories(&categorized);
    let count = |state| all.iter().filter(|vip| vip.state == state).count();
    let totals = view::Totals {
        announced: count(VipState::Announced),
        pessimized: count(VipState::Pessimized),
        withdrawn: count(VipState::Withdrawn),
        pending: all.iter().filter(|vip| vip.shadow.is_some()).count(),
        unheld: categories
            .get(&VipCategory::NoRouter)
            .map_or(0, |members| members.count),
        categories,
        matched: selected.matched,
        hidden: selected.hidden,
        counted: reading.map(fingerprint),
        blind_spot: store.blind_spot(),
        traffic: counts.map(|counts| Counters::from(counts).into()),
        diverted: counts.and_then(view::FilteredAndRelayed::of),
    };
    let drains = store.inputs.drains.borrow().clone();
    let mut config = lock(&store.config).clone();
    config.pending_vips = all
        .iter()
        .filter(|vip| vip.shadow.is_some())
        .map(|vip| vip.name.clone())
        .collect();

    view::Status {
        version: crate::VERSION.into(),
        commit: crate::COMMIT.into(),
        hostname: hostname(),
        asn: store.router.asn.0,
        router_id: store.router.id,
        started_at: wall(store.started),
        now: Some(wall(read_at)),
        uptime_seconds: Some((read_at - store.started).as_secs_f64()),
        take_overs: store.take_overs.load(Ordering::Relaxed),
        not_ready: store.not_ready(),
        warnings: store.warnings(),
        drains,
        blocks: store.inputs.blocks.borrow().len(),
        totals,
        vips: selected
            .page
            .iter()
            .map(|categorized| vip(store, categorized, &mut observed))
            .collect(),
        peers: store
            .neighbors()
            .map(|feed| peer(feed, routes_version, store))
            .collect(),
        interfaces: store.interfaces(),
        default_routes: store.inputs.defaults.borrow().clone(),
        site: store.site(),
        kubernetes: store.inputs.cluster.as_ref().map(ClusterFeed::view),
        watchers: store.watchers(),
        config,
    }
}

fn count_categories(categorized: &[CategorizedVip]) -> BTreeMap<VipCategory, view::CategoryCount> {
    const NAMED: usize = 3;
    let mut all = BTreeMap::<_, view::CategoryCount>::new();
    for CategorizedVip { vip, categories } in categorized {
        for category in categories {
            let members = all.entry(*category).or_default();
            members.count += 1;
            if members.count <= NAMED {
                members.names.push(vip.name.clone());
            }
        }
    }
    all
}

fn fingerprint(reading: &TrafficReading) -> String {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let each = reading.prefixes().map(|prefix| hasher.hash_one(prefix));
    format!("{:x}", each.fold(0, u64::wrapping_add))
}

pub fn hostname() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

pub(super) fn vip(
    store: &StatusStore,
    categorized: &CategorizedVip,
    observed: &mut SessionsAndTraffic,
) -> view::Vip {
    let CategorizedVip {
        vip: status,
        categories,
    } = categorized;
    let (reading, recipients) = (observed.reading.as_deref(), &mut observed.recipients);
    let prefixes = &status.latest().prefixes;
    let counts = reading.map(|reading| reading.sum(prefixes.iter()));
    let closed = status.groups.iter().filter(|group| group.dropping);
    let mut closed = closed.flat_map(|group| group.prefixes.iter());
    let governing = status.runs.iter().map(|run| check(run, false));
    let in_shadow = status.shadow_runs().iter().map(|run| check(run, true));

    let mut notes = notes(status, &recipients.sessions);
    let mut unheld_since = None;
    if categories.contains(&VipCategory::NoRouter) {
        notes.push("no router holds its route".into());
        unheld_since = Some(wall(lock(&store.unheld).since(status)));
    }
    let filter = status.latest().filter.as_deref();
    if filter.is_some() {
        notes.extend(status.latest().filtered_checks());
        let baselines = lock(&store.filter_baselines);
        notes.extend(reading.and_then(|reading| baselines.describe_loss(status.latest(), reading)));
        notes.extend(why_unfiltered(prefixes, reading));
    }
    view::Vip {
        filter: filter.map(Into::into),
        name: status.name.clone(),
        prefix: prefixes.first().copied(),
        prefixes: prefixes.to_vec(),
        state_name: status.state,
        health_name: status.health,
        priority: status.priority(),
        reason: status.reason(),
        last_transition_at: wall(status.since),
        last_transition_reason: status.transition_reason.clone(),
        pending: status.shadow.is_some(),
        dropping: reading.is_some_and(|reading| closed.any(|prefix| reading.drops(prefix))),
        drain: status.drain.clone(),
        shared_with: status.latest().sharers().into_iter().cloned().collect(),
        held_until: status.held_until().map(wall),
        on_change: status.hook_record(),
        neighbors: holders(status, recipients),
        unheld_since,
        categories: categories.clone(),
        weight: status.weight().map(Weight::number),
        notes,
        checks: governing.chain(in_shadow).collect(),
        traffic: counts.map(|counts| Counters::from(counts).into()),
        diverted: counts.and_then(view::FilteredAndRelayed::of),
        counters: reading
            .map(|reading| VipCounters::of(reading, prefixes))
            .unwrap_or_default(),
    }
}

fn why_unfiltered(prefixes: &[IpNet], reading: Option<&TrafficReading>) -> Option<String> {
    let Some(reading) = reading else {
        return Some("its `filter` has no effect, since felis runs without XDP".into());
    };
    let spared = prefixes.iter().filter(|prefix| reading.never_drops(prefix));
    let spared = text::some_of(spared.map(IpNet::to_string));
    (!spared.is_empty()).then(|| {
        format!("its `filter` spares {spared}, which is in xdp.exempt or has a BGP session")
    })
}

fn notes(status: &VipStatus, sessions: &[EstablishedSession]) -> Vec<String> {
    let mut notes = Vec::from_iter(status.other_trouble());
    notes.extend(policy_notes(status));
    notes.extend(weight_notes(status));
    notes.extend(unsent_notes(status, sessions));

    for group in &status.groups {
        // One family may be worse off than the VIP.
        if status.state == VipState::Announced
            && status.endpoints(group.family()) != Endpoints::Ready
        {
            notes.push(status.describe_endpoints_of(group.family()));
        }
        if status.state != VipState::Withdrawn && !group.has_earned() {
            let prefixes = text::some_of(group.prefixes.iter().map(ToString::to_string));
            notes.push(format!("new, and yet to earn a route: {prefixes}"));
        }
    }
    notes
}

/// Why the VIP's weight is less than the file's.
pub(super) fn weight_notes(status: &VipStatus) -> Vec<String> {
    let mut notes = Vec::new();
    if status.weight().is_some() {
        if status.weight_scale < Percent::FULL {
            notes.push(format!(
                "`felis weight` keeps it at {}",
                status.weight_scale
            ));
        }
        notes.extend(
            status
                .ramp_step
                .map(|step| format!("ramping up, now at {}", step.percent())),
        );
    }
    notes
}

/// Why a router lacks a family of the VIP's routes on all its sessions.
fn unsent_notes(status: &VipStatus, sessions: &[EstablishedSession]) -> Vec<String> {
    let routes = &status.definition.policy.routes;
    let sessions = || {
        sessions
            .iter()
            .filter(|session| routes.are_for(&session.neighbor))
    };
    let mut notes = Vec::new();
    for session in sessions() {
        for family in session.wanted.selected() {
            if let Some(reason) = session.obstacles[family]
                && status
                    .latest()
                    .prefixes
                    .iter()
                    .any(|prefix| Family::of(prefix) == family)
                && !sessions().any(|other| other.router == session.router && other.carries(family))
            {
                notes.push(format!("cannot be sent to {}: {reason}", session.neighbor));
            }
        }
    }
    notes
}

/// What a hold, failures short of `fall`, and `on_change` have to say.
fn policy_notes(status: &VipStatus) -> Vec<String> {
    let now = Instant::now();
    let mut notes = Vec::new();
    let sharers = text::some_of(status.latest().sharers());
    if !sharers.is_empty() {
        notes.push(format!("its address is shared with {sharers}"));
    }
    if let Some(until) = status.held_until() {
        notes.push(format!(
            "held until {:.0} ({} more), or `felis undrain`",
            wall(until),
            text::age(until.saturating_duration_since(now))
        ));
    }

    // A check that is failing just now shows that by itself.
    for run in status.runs.iter().filter(|run| run.streak.failures == 0) {
        if let Some(last) = run.recent_failures(now).last() {
            let count = run.recent_failures(now).count();
            let at_least = if count == CheckRun::MAX_NEAR_MISSES {
                "at least "
            } else {
                ""
            };
            notes.push(format!(
                "check {} had {at_least}{} short of `fall`, the last {} ago: {}",
                run.check.name,
                text::count(count, "recent failure"),
                text::age(now - last.at),
                last.detail
            ));
        }
    }

    if let Some(error) = status.hook_record().and_then(|record| record.last_error) {
        notes.push(format!("on_change failed: {error}"));
    }
    notes
}

fn check(run: &CheckRun, shadow: bool) -> view::Check {
    let failures = run
        .recent_failures(Instant::now())
        .map(|failure| view::Failure {
            at: wall(failure.at),
            detail: failure.detail.clone(),
        });
    let last = run.last.as_ref();
    view::Check {
        name: run.check.name.clone(),
        r#type: run.check.spec.kind().as_str().into(),
        health_name: run.streak.health,
        shadow,
        shared: run.check.is_shared,
        recent_failures: failures.collect(),
        consecutive_passes: run.streak.passes,
        consecutive_failures: run.streak.failures,
        last_check_at: last.map(|report| wall(report.finished_at)),
        last_result: last.map(|report| report.outcome.as_str().into()),
        last_detail: last.map(|report| report.detail.to_string()),
        last_duration_seconds: last.map(|report| report.took.as_secs_f64()),
    }
}

fn peer(feed: &NeighborFeed, routes_version: u64, store: &StatusStore) -> view::Peer {
    let status = feed.bgp.borrow().clone();
    let bfd = feed.bfd.as_ref().map(|bfd| *bfd.borrow());
    let locator = &feed.neighbor.address;
    let asn = status
        .negotiated
        .map(|session| session.asn)
        .or(feed.neighbor.asn.exactly());
    view::Peer {
        name: feed.neighbor.name.clone(),
        address: store.inputs.network.read(|network| {
            network
                .locate(locator)
                .map_or(locator.to_string(), ToString::to_string)
        }),
        interface: locator.interface().map(ToString::to_string),
        peer_asn: asn.map_or(0, |asn| asn.0),
        refused_capabilities: status
            .refused_capabilities
            .iter()
            .map(|name| (*name).into())
            .collect(),
        required: feed.neighbor.required,
        session_state: status.state,
        since: wall(status.since),
        flaps: status.flaps,
        routes_advertised: status.routes,
        up_to_date: Some(status.written_version >= Some(routes_version)),
        negotiated: status.negotiated.as_ref().map(negotiated),
        last_error: status.last_failure.map(|failure| failure.to_string()),
        hint: status.hint.map(Into::into),
        bfd: bfd.map(|bfd| view::Bfd {
            state: bfd.state,
            transmit_interval_seconds: bfd.transmit_interval.as_secs_f64(),
            detection_time_seconds: bfd.detection_time.map(|time| time.as_secs_f64()),
            last_error: bfd.last_failure.map(|reason| reason.to_string()),
            hint: bfd.hint.map(Into::into),
        }),
    }
}

fn negotiated(session: &Negotiated) -> view::Negotiated {
    let families = session.families.selected();
    let capabilities = session
        .capabilities
        .iter()
        .filter(|(_, is_agreed)| *is_agreed);
    view::Negotiated {
        router_id: session.router_id,
        local_address: session.local_address,
        hold_time_seconds: session.hold.as_secs(),
        keepalive_time_seconds: session.keepalive.as_secs_f64(),
        families: families.map(|family| family.as_str().into()).collect(),
        capabilities: capabilities.map(|(name, _)| (*name).into()).collect(),
    }
}
