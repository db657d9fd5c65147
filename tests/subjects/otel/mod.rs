//! OpenTelemetry, against a receiver whose decoder and gRPC server are not ours.

use std::collections::{BTreeMap, BTreeSet};

use felis_lab::{Felis, Host, Process, Site, wait_eq, wait_for, wait_until};
use serde_json::Value;

use crate::{HEAD, assert_has, binary, patient_vip, repository};

struct Collector(Process);

/// A span, a metric or a line, with what its request said.
#[derive(Debug)]
struct Item {
    transport: String,
    body: Value,
}

fn list<'a>(value: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    value[key].as_array().into_iter().flatten()
}

fn attribute<'a>(item: &'a Value, key: &str) -> &'a str {
    let found = list(item, "attributes").find(|attribute| attribute["key"] == key);
    found.map_or("", |attribute| {
        attribute["value"]["stringValue"].as_str().unwrap()
    })
}

fn number(value: &Value) -> u64 {
    value.as_str().unwrap().parse().unwrap()
}

impl Collector {
    fn start(host: &Host) -> Self {
        if !host.path("key.pem").exists() {
            host.run(
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ca \
                 -keyout ca.key -out ca.pem",
            );
            host.run(
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=otel \
                 -CA ca.pem -CAkey ca.key -keyout key.pem -out certificate.pem \
                 -addext subjectAltName=IP:192.0.2.1 -addext basicConstraints=CA:FALSE",
            );
        }
        host.write("collector.py", include_str!("collector.py"));
        let process = host.start("collector", "lab-python collector.py");
        host.wait_for_port("127.0.0.1:4318");
        Self(process)
    }

    /// `kind` is `Spans`, `Metrics` or `Logs`.
    fn items(&self, kind: &str) -> Vec<Item> {
        let innermost = if kind == "Logs" {
            "logRecords".into()
        } else {
            kind.to_lowercase()
        };
        let mut items = Vec::new();
        for request in self
            .0
            .log()
            .lines()
            .filter_map(|line| line.parse::<Value>().ok())
        {
            for resource in list(&request, &format!("resource{kind}")) {
                assert_eq!(attribute(&resource["resource"], "service.name"), "edge");
                assert_eq!(request["key"], "hunter22");
                for scope in list(resource, &format!("scope{kind}")) {
                    items.extend(list(scope, &innermost).map(|body| Item {
                        transport: request["transport"].as_str().unwrap().into(),
                        body: body.clone(),
                    }));
                }
            }
        }
        items
    }

    #[track_caller]
    fn wait_for(&self, kind: &str, is_it: impl Fn(&Item) -> bool) -> Value {
        wait_for(kind, || self.items(kind).into_iter().find(&is_it)).body
    }

    #[track_caller]
    fn child_of(&self, parent: &Value, name: &str) -> Value {
        let child = self.wait_for("Spans", |span| {
            span.body["name"] == name && span.body["parentSpanId"] == parent["spanId"]
        });
        assert_eq!(child["traceId"], parent["traceId"]);
        child
    }
}

fn config(endpoint: &str, more: &str) -> String {
    format!(
        "otel = {{ endpoint = '{endpoint}', service_name = 'edge', headers.key = 'hunter22' }}\n\
         {more}\n{HEAD}{}",
        patient_vip("web", "198.51.100.10")
    )
}

fn start(site: &Site, config: &str) -> Felis {
    Felis::configure(&site.edge, config);
    let mut command = Felis::run_command(&site.edge, binary());
    command
        .env("SSL_CERT_FILE", site.router.path("ca.pem"))
        .env("OTEL_METRIC_EXPORT_INTERVAL", "1000");
    Felis::launch(&site.edge, binary(), command)
}

#[test]
fn trace_of_a_failure() {
    let site = Site::new();
    let bird = site.bird();
    let collector = Collector::start(&site.router);
    let mut felis = start(
        &site,
        &config("grpc://192.0.2.1:4317", "logging.otel_level = 'debug'"),
    );
    bird.wait_for_route("edge", "198.51.100.10/32");

    site.service.fail("/web");
    let check = collector.wait_for("Spans", |span| {
        let is_a_parent = |other: &Item| other.body["parentSpanId"] == span.body["spanId"];
        attribute(&span.body, "result") == "fail"
            && collector.items("Spans").iter().any(is_a_parent)
    });
    assert_has(attribute(&check, "detail"), "status 503");
    let verdict = collector.child_of(&check, "verdict");
    assert_eq!(
        ["from", "to"].map(|key| attribute(&verdict, key)),
        ["announced", "withdrawn"]
    );
    let update = collector.child_of(&verdict, "UPDATE");
    assert_eq!(
        (attribute(&update, "neighbor"), &update["status"]),
        ("tor", &Value::Null)
    );
    let filter = collector.child_of(&verdict, "filter");
    assert_eq!(attribute(&filter, "action"), "drop");
    let ends = [&check, &update, &filter].map(|span| number(&span["endTimeUnixNano"]));
    assert!(ends[0] < ends[1] && ends[0] < ends[2], "{ends:?}");

    // The log has its own level.
    let line = collector.wait_for("Logs", |line| {
        line.body["body"]["stringValue"] == "VIP withdrawn"
    });
    assert_eq!(
        (attribute(&line, "vip"), &line["severityText"]),
        ("web", &"WARN".into())
    );
    collector.wait_for("Logs", |line| line.body["severityText"] == "DEBUG");
    assert!(!felis.process.log().contains("DEBUG"));

    felis.reload("this is no TOML");
    let reload = collector.wait_for("Spans", |span| span.body["name"] == "reload");
    assert_eq!(reload["status"]["code"], "STATUS_CODE_ERROR");
    Felis::configure(&site.edge, &config("grpc://192.0.2.1:4317", ""));
    felis.take_over();
    collector.wait_for("Spans", |span| span.body["name"] == "take-over");
    collector.wait_for("Logs", |line| {
        line.body["body"]["stringValue"] == "handed over to a successor"
    });
}

#[test]
fn every_transport_exports_metrics() {
    let site = Site::new();
    let collector = Collector::start(&site.router);
    let odd = Site::constant_vip(r#"a"b\"#, "198.51.100.11")
        .replace("'always'", "'always', interval = '10ms', timeout = '9ms'");
    let felis = start(&site, HEAD.replace("[[bgp", "vips = []\n[[bgp").as_str());
    for (transport, port) in [
        ("http", 4318),
        ("https", 5318),
        ("grpcs", 5317),
        ("grpc", 4317),
    ] {
        felis.reload(&(config(&format!("{transport}://192.0.2.1:{port}"), "") + &odd));
        for kind in ["Spans", "Metrics", "Logs"] {
            collector.wait_for(kind, |item| item.transport == transport);
        }
    }

    let page = felis.http("GET /metrics").body;
    let kinds = page
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let kinds: BTreeMap<_, _> = kinds
        .map(|(name, kind)| (name.to_owned(), kind.replace("counter", "sum")))
        .collect();
    let exported = || {
        let metrics = collector.items("Metrics").into_iter().map(|metric| {
            let kind = ["gauge", "sum", "histogram"]
                .into_iter()
                .find(|kind| !metric.body[kind].is_null());
            (
                metric.body["name"].as_str().unwrap().to_owned(),
                kind.unwrap().to_owned(),
            )
        });
        metrics.collect::<BTreeMap<_, _>>()
    };
    wait_eq(exported, kinds.clone());
    let manual = std::fs::read_to_string(repository().join("docs/opentelemetry.md")).unwrap();
    for name in manual.split('`').filter(|word| word.starts_with("felis_")) {
        assert!(kinds.contains_key(name), "{name}");
    }

    let metrics = collector.items("Metrics");
    let latest = |name: &str| {
        &metrics
            .iter()
            .rfind(|metric| metric.body["name"] == name)
            .unwrap()
            .body
    };
    let state = &latest("felis_vip_state")["gauge"]["dataPoints"][0];
    assert_eq!(
        (attribute(state, "vip"), &state["asDouble"]),
        (r#"a"b\"#, &1.0.into())
    );
    let durations = &latest("felis_check_duration_seconds")["histogram"]["dataPoints"][0];
    let probes = number(&durations["count"]);
    assert_eq!(
        list(durations, "bucketCounts").map(number).sum::<u64>(),
        probes
    );
    assert_eq!(
        list(durations, "bucketCounts").count(),
        list(durations, "explicitBounds").count() + 1
    );
    let spans = collector
        .items("Spans")
        .into_iter()
        .filter(|span| span.body["name"] == "check");
    assert!(probes > 100 && (spans.count() as u64) < probes / 5);

    felis.reload(&(HEAD.to_owned() + &odd));
    wait_eq(|| felis.metric("felis_otel_up"), None);
}

#[test]
fn bad_collector_costs_no_route() {
    let site = Site::new();
    let bird = site.bird();
    let felis = start(&site, &config("grpc://192.0.2.1:4317", ""));
    let complaints = || felis.process.log().matches("cannot export").count();
    let wait_for_warnings = |words: &str, count: usize| {
        wait_eq(
            || {
                felis.status()["warnings"]
                    .to_string()
                    .matches(words)
                    .count()
            },
            count,
        );
    };
    let fail_over = || {
        felis.cli("drain --withdraw").expect(0, "drained");
        wait_eq(|| bird.count("edge"), 0);
        felis.cli("undrain").expect(0, "");
        wait_eq(|| bird.count("edge"), 1);
    };
    wait_for_warnings("Connection refused", 3);
    fail_over();
    assert_eq!(complaints(), 1);

    // What has waited is sent.
    let collector = Collector::start(&site.router);
    collector.wait_for("Logs", |line| {
        line.body["body"].to_string().contains("started with")
    });
    wait_for_warnings("cannot export", 0);

    site.router.write("refuse", "");
    fail_over();
    wait_for_warnings("UNAUTHENTICATED: who is this?", 3);
    wait_until("the loss to be counted", || {
        felis.metric("felis_otel_dropped_total{signal=\"logs\"") > Some(0.0)
    });
    site.router.write("stall", "");
    fail_over();
    wait_for_warnings("no answer within", 3);
    fail_over();
    assert_eq!(complaints(), 2);
    assert!(!felis.process.log().contains("hunter22"));
}

fn see_throttling_honoured(endpoint: &str) {
    let site = Site::new();
    let collector = Collector::start(&site.router);
    site.router.write("busy", "");
    let felis = start(&site, &config(endpoint, ""));
    let tries = |signal: &str| -> Vec<f64> {
        let log = std::fs::read_to_string(site.router.path("throttled")).unwrap_or_default();
        log.lines()
            .filter_map(|line| line.strip_prefix(signal)?.trim().parse().ok())
            .collect()
    };
    for signal in ["logs", "metrics"] {
        wait_until("a second try", || tries(signal).len() > 1);
        let times = tries(signal);
        assert!(times[1] - times[0] >= 3.0, "{signal}: {times:?}");
    }

    site.router.run("rm busy");
    collector.wait_for("Logs", |line| {
        line.body["body"].to_string().contains("started with")
    });
    assert_eq!(
        felis.metric("felis_otel_dropped_total{signal=\"logs\""),
        Some(0.0)
    );
}

#[test]
fn retry_after_is_honoured() {
    see_throttling_honoured("http://192.0.2.1:4318");
}

#[test]
fn retry_info_is_honoured() {
    see_throttling_honoured("grpc://192.0.2.1:4317");
}

#[test]
fn only_what_starts_again_has_a_new_start_time() {
    let site = Site::new();
    let collector = Collector::start(&site.router);
    let mut felis = start(&site, &config("grpc://192.0.2.1:4317", ""));
    let start_times = |name: &str, kind: &str| -> BTreeSet<u64> {
        let metrics = collector
            .items("Metrics")
            .into_iter()
            .filter(|metric| metric.body["name"] == name);
        metrics
            .map(|metric| number(&metric.body[kind]["dataPoints"][0]["startTimeUnixNano"]))
            .collect()
    };
    let histogram = || start_times("felis_check_duration_seconds", "histogram").len();
    wait_eq(histogram, 1);
    felis.take_over();
    wait_eq(histogram, 2);
    wait_eq(|| start_times("process_cpu_seconds_total", "sum").len(), 2);
    for kept in ["felis_check_total", "felis_vip_transitions_total"] {
        assert_eq!(start_times(kept, "sum").len(), 1, "{kept}");
    }
}

#[test]
fn untrusted_collector_is_explained() {
    let site = Site::new();
    let _collector = Collector::start(&site.router);
    let felis = crate::start(&site, &config("https://192.0.2.1:5318", ""));
    felis
        .process
        .wait_for_log("certificate is not from a trusted CA; see `SSL_CERT_FILE`");
}
