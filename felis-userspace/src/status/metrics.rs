//! `/metrics`. Every series is made afresh from a snapshot, so a VIP that is gone leaves none behind.

use std::sync::Arc;

use prometheus::{
    HistogramOpts, HistogramVec, TextEncoder, core::Collector, process_collector::ProcessCollector,
};

use super::{
    StatusStore,
    exposition::{Exposition, Sampler},
    view,
};
use crate::{
    dataplane::xdp::TrafficReading,
    engine::{CheckRun, Health, Latency, Measurements, Outcome, VipState, VipStatus},
    routing::{bfd, bgp::SessionState},
    sync::lock,
};

pub fn check_durations() -> HistogramVec {
    let options = HistogramOpts::new(
        "felis_check_duration_seconds",
        "How long probes took, by type of check.",
    );
    HistogramVec::new(options.buckets(Latency::BOUNDS.into()), &["type"])
        .expect("the name and the buckets are valid")
}

pub fn render(store: &StatusStore) -> String {
    let mut page = Exposition::default();
    let vips = store.vips();
    page.gauge("build_info", "The version that runs.", |add| {
        add(
            &[("version", crate::VERSION), ("commit", crate::COMMIT)],
            1.0,
        );
    });
    page.vips(&vips, store);
    if let Some(reading) = store.traffic() {
        page.traffic(&vips, &reading);
    }
    page.checks(&vips);
    let tasks = store.probe_runtime.metrics().num_alive_tasks();
    page.gauge(
        "probe_tasks",
        "Tasks on the probes' thread: one a check, and a few while they probe.",
        |add| {
            add(&[], tasks as f64);
        },
    );
    page.check_details(&vips);
    page.sessions(store);
    page.config(&vips, store);
    let mut text = page.into_text();
    for family in store
        .check_durations
        .collect()
        .into_iter()
        .chain(ProcessCollector::for_self().collect())
    {
        // It refuses only a family with no series, and there is nothing to say of one.
        TextEncoder.encode_utf8(&[family], &mut text).ok();
    }
    text
}

fn number(flag: bool) -> f64 {
    flag.into()
}

fn runs(vips: &[Arc<VipStatus>]) -> impl Iterator<Item = ([(&str, &str); 2], &CheckRun)> {
    vips.iter().flat_map(|vip| {
        vip.runs.iter().map(|run| {
            (
                [("vip", &*vip.definition.name), ("check", &*run.check.name)],
                run,
            )
        })
    })
}

impl Exposition {
    fn vips(&mut self, vips: &[Arc<VipStatus>], store: &StatusStore) {
        self.gauge("vips", "The number of VIPs in each state.", |add| {
            for state in VipState::ALL {
                add(
                    &[("state", state.as_str())],
                    vips.iter().filter(|vip| vip.state == state).count() as f64,
                );
            }
        });
        let mut each = |name, help, value: &dyn Fn(&VipStatus) -> Option<f64>| {
            self.gauge(name, help, |add| {
                for (vip, value) in vips.iter().filter_map(|vip| Some((vip, value(vip)?))) {
                    add(&[("vip", &vip.definition.name)], value);
                }
            });
        };
        each(
            "vip_state",
            "0 withdrawn, 1 announced, 2 pessimized.",
            &|vip| Some((vip.state as u8).into()),
        );
        each(
            "vip_drained",
            "Whether a maintenance lock holds the VIP.",
            &|vip| Some(number(vip.drain.is_some())),
        );
        each(
            "vip_local_address_assigned",
            "Whether this host has the VIP's addresses.",
            &|vip| {
                let guard = vip
                    .latest()
                    .checks
                    .first()
                    .and_then(|check| check.guard.as_ref());
                let interface = guard.and_then(|guard| guard.interface.as_ref());
                let has = |prefix: &ipnet::IpNet| {
                    store
                        .network
                        .read(|network| network.require(*prefix, interface).is_ok())
                };
                Some(number(vip.latest().prefixes.iter().all(has)))
            },
        );
        self.counter(
            "vip_transitions_total",
            "Changes of state, by the state entered.",
            |add| {
                for vip in vips {
                    for (state, count) in VipState::ALL.into_iter().zip(vip.transitions) {
                        add(
                            &[("vip", &vip.definition.name), ("to", state.as_str())],
                            count as f64,
                        );
                    }
                }
            },
        );
    }

    fn traffic(&mut self, vips: &[Arc<VipStatus>], reading: &TrafficReading) {
        let mut each = |name, help, pick: fn(&crate::dataplane::xdp::Counters) -> [u64; 2]| {
            self.counter(name, help, |add| {
                for (vip, prefix) in vips.iter().flat_map(|vip| {
                    vip.latest()
                        .prefixes
                        .iter()
                        .map(move |prefix| (vip, prefix))
                }) {
                    let Some(counters) = reading.of(prefix) else {
                        continue;
                    };
                    let prefix = prefix.to_string();
                    for (action, count) in ["pass", "drop"].into_iter().zip(pick(&counters)) {
                        add(
                            &[
                                ("vip", &vip.definition.name),
                                ("prefix", &prefix),
                                ("action", action),
                            ],
                            count as f64,
                        );
                    }
                }
            });
        };
        each(
            "vip_packets_total",
            "Packets that reached the filter.",
            |c| [c.passed_packets, c.dropped_packets],
        );
        each(
            "vip_bytes_total",
            "Bytes of the frames that reached the filter.",
            |c| [c.passed_bytes, c.dropped_bytes],
        );
    }

    fn checks(&mut self, vips: &[Arc<VipStatus>]) {
        self.counter(
            "check_total",
            "Probes, by result; unmade is one that felis could not make.",
            |add| {
                for ([vip, check], run) in runs(vips) {
                    for (result, count) in Outcome::RESULTS.into_iter().zip(run.totals) {
                        add(&[vip, check, ("result", result)], count as f64);
                    }
                }
            },
        );
        self.gauge("check_healthy", "Whether the check is healthy.", |add| {
            for (labels, run) in runs(vips) {
                add(&labels, number(run.streak.health == Health::Healthy));
            }
        });
    }

    fn check_details(&mut self, vips: &[Arc<VipStatus>]) {
        let mut each = |name, help, value: fn(&Measurements) -> Option<f64>| {
            self.gauge(name, help, |add| {
                for (labels, run) in runs(vips).filter(|(_, run)| run.check.detailed_metrics) {
                    if let Some(value) = run
                        .last
                        .as_ref()
                        .and_then(|(_, last)| value(&last.measurements))
                    {
                        add(&labels, value);
                    }
                }
            });
        };
        each(
            "check_status_code",
            "The last HTTP status or gRPC code.",
            |measurements| measurements.status_code.map(f64::from),
        );
        each(
            "check_certificate_expiry_timestamp_seconds",
            "When the server's certificate expires.",
            |measurements| measurements.certificate_expiry.map(|expiry| expiry as f64),
        );
        each(
            "check_round_trip_seconds",
            "The last ping's mean round trip.",
            |measurements| Some(measurements.round_trip?.as_secs_f64()),
        );
        each(
            "check_loss_ratio",
            "The last ping's share of lost requests.",
            |measurements| measurements.loss_ratio,
        );

        let latencies =
            runs(vips).filter_map(|(labels, run)| Some((labels, &**run.latency.as_ref()?)));
        self.histogram(
            "check_latency_seconds",
            "How long this check's probes took.",
            latencies,
        );
    }

    fn sessions(&mut self, store: &StatusStore) {
        let each = |value: fn(&super::NeighborFeed) -> Option<f64>| {
            move |add: Sampler| {
                for feed in &store.neighbors {
                    if let Some(value) = value(feed) {
                        add(&[("neighbor", &feed.neighbor.name)], value);
                    }
                }
            }
        };
        let is_up = each(|feed| Some(number(feed.bgp.borrow().state == SessionState::Established)));
        self.gauge(
            "bgp_session_up",
            "Whether the session is established.",
            is_up,
        );
        let flaps = each(|feed| Some(feed.bgp.borrow().flaps as f64));
        self.counter(
            "bgp_session_flaps_total",
            "How often an established session has ended.",
            flaps,
        );
        let routes = each(|feed| Some(feed.bgp.borrow().routes as f64));
        self.gauge(
            "bgp_routes_advertised",
            "The routes that the neighbor has been sent.",
            routes,
        );
        let bfd_is_up =
            each(|feed| Some(number(feed.bfd.as_ref()?.borrow().state == bfd::State::Up)));
        self.gauge(
            "bfd_session_up",
            "Whether the BFD session is up.",
            bfd_is_up,
        );
        self.gauge(
            "xdp_attached",
            "Whether the filter is on the interface.",
            |add| {
                for interface in lock(&store.interfaces).iter() {
                    add(
                        &[("interface", &interface.name), ("mode", &interface.mode)],
                        number(interface.attached),
                    );
                }
            },
        );
    }

    fn config(&mut self, vips: &[Arc<VipStatus>], store: &StatusStore) {
        let config = lock(&store.config).clone();
        let reloads = *lock(&store.reloads);
        self.counter("config_reload_total", "Reloads, by outcome.", |add| {
            for (outcome, n) in view::ReloadOutcome::ALL.into_iter().zip(reloads) {
                add(&[("result", outcome.as_str())], n as f64);
            }
        });
        let succeeded = config
            .last_reload
            .is_none_or(|reload| reload.outcome.is_success());
        let pending = vips.iter().filter(|vip| vip.shadow.is_some()).count();
        for (name, help, value) in [
            (
                "config_last_reload_success",
                "Whether the last reload, if any, succeeded.",
                number(succeeded),
            ),
            (
                "config_generation",
                "1 at start-up, and one more for each reload that changed something.",
                config.generation as f64,
            ),
            (
                "config_file_changed",
                "Whether the file differs in meaning from what runs.",
                number(config.file_changed),
            ),
            (
                "config_pending_vips",
                "VIPs whose new checks still run in shadow.",
                pending as f64,
            ),
        ] {
            self.gauge(name, help, |add| add(&[], value));
        }
    }
}
