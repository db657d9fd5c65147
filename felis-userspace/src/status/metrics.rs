//! `/metrics`. Every series is made afresh from a snapshot, so a VIP that is gone leaves none
//! behind.

use std::sync::{Arc, atomic::Ordering};

use std::time::Instant;

use prometheus::{core::Collector, process_collector::ProcessCollector, proto::MetricType};

use super::{
    counters,
    exposition::{Exposition, MetricFamily, MetricKind, MetricSink, TextFormat},
    store::StatusStore,
    unheld,
    view::ReloadOutcome,
};
use crate::{
    config::Weight,
    dataplane::xdp::{Counter, Counters, TrafficReading},
    engine::{CheckRun, Health, Measurements, Outcome, VipState, VipStatus},
    host::Network,
    routing::{NeighborFeed, bfd},
    sync::lock,
};

type Vips<'a> = &'a [Arc<VipStatus>];

/// The page, in Prometheus's text format.
pub fn render(store: &StatusStore) -> String {
    let mut text = TextFormat::default();
    write(store, &mut text);
    text.0
}

pub fn write(store: &StatusStore, sink: &mut dyn MetricSink) {
    let vips = store.inputs.vips.all();
    let mut page = Exposition(sink);
    let build = [("version", crate::VERSION), ("commit", crate::COMMIT)];
    page.gauge("build_info", "The version that runs.")
        .add(&build, 1);
    write_vips(&mut page, &vips, store);
    write_policies(&mut page, &vips);
    if let Some(reading) = store.traffic() {
        write_traffic(&mut page, &vips, &reading);
        write_vip_counters(&mut page, &vips, &reading);
        write_watchers(&mut page, store);
    }
    page.gauge("blocks", "The source prefixes that `felis block` drops.")
        .add(&[], store.inputs.blocks.borrow().len() as f64);
    write_checks(&mut page, &vips, store);
    write_check_details(&mut page, &vips);
    write_neighbors(&mut page, store);
    write_interfaces(&mut page, store);
    write_site(&mut page, store);
    if let Some(cluster) = &store.inputs.cluster {
        cluster.write_metrics(&mut page, store.started);
    }
    store.telemetry.write_metrics(&mut page);
    write_config(&mut page, &vips, store);

    write_process(sink, store.process_started);
}

fn write_process(sink: &mut dyn MetricSink, started: Instant) {
    for family in ProcessCollector::for_self().collect() {
        for metric in family.get_metric() {
            let (kind, value) = match family.get_field_type() {
                MetricType::COUNTER => (MetricKind::Counter, metric.get_counter().get_value()),
                _ => (MetricKind::Gauge, metric.get_gauge().get_value()),
            };
            sink.begin(kind, family.name(), family.help());
            sink.value(family.name(), &[], value, Some(started));
        }
    }
}

fn write_vips(page: &mut Exposition, vips: Vips, store: &StatusStore) {
    let mut family = page.gauge("vips", "The number of VIPs in each state.");
    for state in VipState::ALL {
        let count = vips.iter().filter(|vip| vip.state == state).count();
        family.add(&[("state", state.as_str())], count as f64);
    }

    let family = page.gauge("vip_state", "0 withdrawn, 1 announced, 2 pessimized.");
    per_vip(family, vips, |vip| vip.state as u8);
    let mut recipients = store.inputs.neighbors.recipients();
    let mut family = page.gauge("vip_neighbors", "How many neighbors hold the VIP's route.");
    for vip in vips {
        if let Some(count) = unheld::holders(vip, &mut recipients) {
            family.add(&[("vip", &vip.name)], count as f64);
        }
    }
    let mut family = page.gauge(
        "vip_weight",
        "The weight that the VIP's routes carry; 0 while it has no route.",
    );
    for vip in vips
        .iter()
        .filter(|vip| vip.definition.policy.routes.weight().is_some())
    {
        family.add(
            &[("vip", &vip.name)],
            vip.weight().map_or(0.0, Weight::number),
        );
    }
    let mut family = page.gauge(
        "vip_weight_ratio",
        "What `felis weight` leaves of the VIP's weight.",
    );
    for vip in vips
        .iter()
        .filter(|vip| vip.definition.policy.routes.weight().is_some())
    {
        family.add(&[("vip", &vip.name)], vip.weight_scale.ratio());
    }
    let family = page.gauge("vip_drained", "Whether a maintenance lock holds the VIP.");
    per_vip(family, vips, |vip| vip.drain.is_some());
    let family = page.gauge(
        "vip_local_address_assigned",
        "Whether this host has the VIP's addresses.",
    );
    per_vip(family, vips, |vip| {
        store
            .inputs
            .network
            .read(|network| has_addresses(vip, network))
    });

    let mut family = page.counter(
        "vip_transitions_total",
        "Changes of state, by the state entered.",
    );
    for vip in vips {
        for (state, count) in VipState::ALL.into_iter().zip(vip.transitions) {
            family.add(&[("vip", &vip.name), ("to", state.as_str())], count as f64);
        }
    }
}

fn write_policies(page: &mut Exposition, vips: Vips) {
    let mut family = page.gauge("vip_held_down", "Whether `hold_down` holds the VIP.");
    for vip in vips
        .iter()
        .filter(|vip| vip.definition.policy.hold_down.is_some())
    {
        family.add(&[("vip", &vip.name)], vip.held_until().is_some());
    }

    let mut family = page.counter(
        "vip_on_change_total",
        "Runs of the `on_change` command, by result.",
    );
    for vip in vips {
        let Some(record) = vip.hook_record() else {
            continue;
        };
        let counts = [
            ("succeeded", record.succeeded),
            ("failed", record.failed),
            ("skipped", record.skipped),
        ];
        for (result, count) in counts {
            family.add(&[("vip", &vip.name), ("result", result)], count as f64);
        }
    }
}

fn per_vip<T: Into<f64>>(mut family: MetricFamily, vips: Vips, value: impl Fn(&VipStatus) -> T) {
    for vip in vips {
        family.add(&[("vip", &vip.name)], value(vip));
    }
}

fn has_addresses(vip: &VipStatus, network: &Network) -> bool {
    let vip = vip.latest();
    let guard = vip.checks.iter().find_map(|check| check.guard.as_ref());
    let interface = guard.and_then(|guard| guard.interface.as_ref());
    vip.prefixes
        .iter()
        .all(|prefix| network.require(*prefix, interface).is_ok())
}

fn write_traffic(page: &mut Exposition, vips: Vips, reading: &TrafficReading) {
    let per_prefix = |mut family: MetricFamily, passed_and_dropped: fn(&Counters) -> [u64; 2]| {
        for vip in vips {
            for prefix in vip.latest().prefixes.iter() {
                let Some(counters) = reading.of(prefix) else {
                    continue;
                };
                let prefix = prefix.to_string();
                for (action, count) in ["pass", "drop"]
                    .into_iter()
                    .zip(passed_and_dropped(&counters))
                {
                    family.add(
                        &[("vip", &vip.name), ("prefix", &prefix), ("action", action)],
                        count as f64,
                    );
                }
            }
        }
    };

    let family = page.counter("vip_packets_total", "Packets that reached the filter.");
    per_prefix(family, |counters| {
        [counters.passed_packets, counters.dropped_packets]
    });
    let family = page.counter(
        "vip_bytes_total",
        "Bytes of the frames that reached the filter.",
    );
    per_prefix(family, |counters| {
        [counters.passed_bytes, counters.dropped_bytes]
    });
}

fn write_vip_counters(page: &mut Exposition, vips: Vips, reading: &TrafficReading) {
    let named: Vec<_> = Counter::ALL
        .iter()
        .filter_map(|&counter| Some((counter, counters::names(counter)?)))
        .collect();
    for of_metric in named.chunk_by(|(_, a), (_, b)| a.metric == b.metric) {
        let (first, counters::CounterNames { metric, .. }) = &of_metric[0];
        let mut family = page.counter(metric.name, metric.help);
        for vip in vips {
            let Some(counts) = reading.counts(first.group(), vip.latest().prefixes.iter()) else {
                continue;
            };
            for (counter, names) in of_metric {
                let labels = [("vip", &*vip.name), (metric.label, names.label_value)];
                family.add(&labels, counts[*counter] as f64);
            }
        }
    }
}

fn write_watchers(page: &mut Exposition, store: &StatusStore) {
    let watchers = store.watchers();
    let mut family = page.gauge(
        "watchers",
        "Clients that are being sent samples of packets.",
    );
    for (purpose, count) in [("capture", watchers.capture), ("sources", watchers.sources)] {
        family.add(&[("purpose", purpose)], count as f64);
    }
}

/// Each check that governs, with its labels.
fn checks(vips: Vips<'_>) -> impl Iterator<Item = ([(&str, &str); 2], &CheckRun)> {
    vips.iter().flat_map(|vip| {
        vip.runs
            .iter()
            .map(|run| ([("vip", &*vip.name), ("check", &*run.check.name)], run))
    })
}

fn write_checks(page: &mut Exposition, vips: Vips, store: &StatusStore) {
    let mut family = page.counter(
        "check_total",
        "Probes, by result; unmade is one that felis could not make.",
    );
    for ([vip, check], run) in checks(vips) {
        for (result, count) in Outcome::RESULTS.into_iter().zip(run.totals) {
            family
                .since(run.started)
                .add(&[vip, check, ("result", result)], count as f64);
        }
    }

    let mut family = page.gauge("check_healthy", "Whether the check is healthy.");
    for (labels, run) in checks(vips) {
        family.add(&labels, run.streak.health == Health::Healthy);
    }

    let durations = lock(&store.check_durations).clone();
    let help = "How long probes took, by type of check.";
    let mut family = page.histogram("check_duration_seconds", help);
    for (kind, latency) in &durations {
        family
            .since(store.process_started)
            .add_latency(&[("type", kind)], latency);
    }

    let turns = &store.inputs.pace;
    let help = "Turns that checks lost because felis could not keep up.";
    page.counter("check_skipped_total", help)
        .since(store.process_started)
        .add(&[], turns.skipped() as f64);
    let help = "The share of their turns that checks have had in the last five seconds.";
    page.gauge("check_pace_ratio", help).add(&[], turns.ratio());

    let tasks = store.inputs.lanes.tasks();
    let help = "Tasks on the probes' threads: one a check, and a few while they probe.";
    page.gauge("probe_tasks", help).add(&[], tasks as f64);
}

fn write_check_details(page: &mut Exposition, vips: Vips) {
    let detailed: Vec<_> = checks(vips)
        .filter(|(_, run)| run.check.detailed_metrics)
        .collect();
    let per_check = |mut family: MetricFamily, value: fn(&Measurements) -> Option<f64>| {
        for (labels, run) in &detailed {
            if let Some(value) = run.last.as_ref().and_then(|last| value(&last.measurements)) {
                family.add(labels, value);
            }
        }
    };

    let family = page.gauge("check_status_code", "The last HTTP status or gRPC code.");
    per_check(family, |last| last.status_code.map(f64::from));
    let family = page.gauge(
        "check_certificate_expiry_timestamp_seconds",
        "When the server's certificate expires.",
    );
    per_check(family, |last| Some(last.certificate_expiry? as f64));
    let family = page.gauge(
        "check_round_trip_seconds",
        "The last ping's mean round trip.",
    );
    per_check(family, |last| Some(last.round_trip?.as_secs_f64()));
    let family = page.gauge(
        "check_loss_ratio",
        "The last ping's share of lost requests.",
    );
    per_check(family, |last| last.loss_ratio);

    let mut family = page.histogram(
        "check_latency_seconds",
        "How long this check's probes took.",
    );
    for (labels, run) in &detailed {
        if let Some(latency) = &run.latency {
            family.since(run.started).add_latency(labels, latency);
        }
    }
}

fn write_neighbors(page: &mut Exposition, store: &StatusStore) {
    let per_neighbor = |mut family: MetricFamily, value: fn(&NeighborFeed) -> Option<f64>| {
        for feed in store.neighbors() {
            if let Some(value) = value(feed) {
                family.add(&[("neighbor", &feed.neighbor.name)], value);
            }
        }
    };

    let family = page.gauge("bgp_session_up", "Whether the session is established.");
    per_neighbor(family, |feed| Some(feed.is_established().into()));
    let family = page.counter(
        "bgp_session_flaps_total",
        "How often an established session has ended.",
    );
    per_neighbor(family, |feed| Some(feed.bgp.borrow().flaps as f64));
    let family = page.gauge(
        "bgp_routes_advertised",
        "The routes that the neighbor has been sent.",
    );
    per_neighbor(family, |feed| Some(feed.bgp.borrow().routes as f64));
    let defaults = store.inputs.defaults.borrow().clone();
    if !defaults.is_empty() {
        let family = page.counter(
            "bgp_malformed_updates_total",
            "UPDATEs whose routes were treated as withdrawn.",
        );
        per_neighbor(family, |feed| {
            Some(feed.bgp.borrow().malformed_updates as f64)
        });
    }
    let mut family = page.gauge(
        "default_route_next_hops",
        "The next hops of the default route that felis keeps.",
    );
    for route in &defaults {
        family.add(&[("family", &route.family)], route.next_hops.len() as f64);
    }
    let family = page.gauge("bfd_session_up", "Whether the BFD session is up.");
    per_neighbor(family, |feed| {
        let state = feed.bfd.as_ref()?.borrow().state;
        Some((state == bfd::State::Up).into())
    });
}

fn write_interfaces(page: &mut Exposition, store: &StatusStore) {
    let mut family = page.gauge("xdp_attached", "Whether the filter is on the interface.");
    for interface in store.interfaces() {
        family.add(
            &[("interface", &interface.name), ("mode", &interface.mode)],
            interface.attached,
        );
    }

    if let Some(filter) = &store.inputs.filter {
        let help = "Frames that may be IP, and whose destination the filter could not find.";
        page.counter("xdp_unreadable_frames_total", help)
            .add(&[], filter.unreadable().count as f64);
    }
}

fn write_site(page: &mut Exposition, store: &StatusStore) {
    let mut family = page.gauge(
        "site_node_up",
        "Whether that other node of the site answers.",
    );
    for node in store.site().into_iter().flat_map(|site| site.nodes) {
        family.add(&[("node", &node.address.to_string())], node.up);
    }

    if let Some(site) = &store.inputs.site {
        let settings = site.settings.borrow().clone();
        let help = "How many nodes a drain must leave with a healthy route.";
        page.gauge("site_min_serving", help)
            .add(&[], settings.min_serving as f64);
        let help = "A digest of the files, without this node's own values.";
        page.gauge("site_config_info", help)
            .add(&[("digest", &settings.config_digest)], 1);
    }
}

fn write_config(page: &mut Exposition, vips: Vips, store: &StatusStore) {
    let config = lock(&store.config).clone();
    let reloads = *lock(&store.reloads);
    let mut family = page.counter("config_reload_total", "Reloads, by outcome.");
    for (outcome, count) in ReloadOutcome::ALL.into_iter().zip(reloads) {
        family.add(&[("result", outcome.as_str())], count as f64);
    }

    let take_overs = store.take_overs.load(Ordering::Relaxed);
    let help = "How often one daemon has taken another's place since the start.";
    page.counter("take_overs_total", help)
        .add(&[], take_overs as f64);

    let succeeded = config
        .last_reload
        .is_none_or(|reload| reload.outcome.is_success());
    let help = "Whether the last reload, if any, succeeded.";
    page.gauge("config_last_reload_success", help)
        .add(&[], succeeded);

    let help = "1 at start-up, and one more for each reload that changed something.";
    page.gauge("config_generation", help)
        .add(&[], config.generation as f64);

    let help = "Whether the file differs in meaning from what runs.";
    page.gauge("config_file_changed", help)
        .add(&[], config.file_changed);

    let help =
        "Whether the last good configuration runs, because the file was unusable at start-up.";
    page.gauge("config_last_good", help)
        .add(&[], config.last_good.is_some());

    let pending = vips.iter().filter(|vip| vip.shadow.is_some()).count();
    let help = "VIPs whose new checks still run in shadow.";
    page.gauge("config_pending_vips", help)
        .add(&[], pending as f64);
}
