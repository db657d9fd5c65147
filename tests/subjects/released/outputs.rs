//! JSON fields, metrics and pinned maps.

use std::time::Duration;

use felis_lab::{Bird, Felis, Fleet, Flow, Process, Signal, Site, wait_eq, wait_until};
use serde_json::Value;

use super::{Facts, assert_still_offered};
use crate::{HEAD, start};

/// JSON fields whose values are words that a program may compare with.
const ENUMERATED_FIELDS: [&str; 11] = [
    "action",
    "health_name",
    "kind",
    "last_result",
    "mode",
    "outcome",
    "priority",
    "result",
    "session_state",
    "state",
    "state_name",
];
/// Labels whose values change from build to build.
const FREE_LABELS: [&str; 3] = ["commit", "digest", "version"];

/// A kubeconfig whose server never answers.
const NO_CLUSTER: &str = "current-context: lab
contexts: [{ name: lab, context: { cluster: lab } }]
clusters: [{ name: lab, cluster: { server: 'http://127.0.0.1:1' } }]";

const BLOCK: &str = r#"{"prefixes": ["203.0.113.0/24"], "vip": "guarded", "reason": "flood"}"#;

/// A node on which every JSON field has a value, and every metric a series.
struct BusyNode {
    felis: Felis,
    /// The replies that cannot be asked for again, each with what it answered.
    replies: Vec<(&'static str, Value)>,
    _servers: (Flow, Process, Bird, Site),
}

impl BusyNode {
    fn config(more: &str) -> String {
        let node =
            "logging.format = 'json'\napi.token = 'token'\nxdp.interfaces = ['eth0', 'br0']\n";
        let neighbors = "bfd.enabled = true\n[[bgp.neighbors]]\nname = 'shut'\n\
                         address = '2001:db8::1'\npeer_asn = 1\nport = 1\n";
        let detailed = "[[vips]]\nname = 'detailed'\nprefix = '198.51.100.1'\n\
                        checks = \
                        [{ type = 'http', timeout = '900ms', detailed_metrics = true, \
                        http = { host = '127.0.0.1', proto = 'https', tls_insecure = true } }, \
                        { type = 'ping', timeout = '900ms', detailed_metrics = true, \
                        ping.dst_ip = '192.0.2.1' }]\n";
        let others =
            Site::vip("down", "198.51.100.2") + &Site::constant_vip("drained", "198.51.100.3");
        let features = format!(
            "site = {{ nodes = ['192.0.2.2', '192.0.2.9'], key = '{}' }}\n\
             otel.endpoint = 'http://127.0.0.1:1'\nbgp.install_default = true\n\
             kubernetes = {{ namespaces = 'shop', pools = '198.51.100.128/28', \
             node_name = 'edge', kubeconfig = 'kubeconfig' }}\n",
            Fleet::KEY
        );
        let guarded = Site::vip_with(
            "guarded",
            "198.51.100.8",
            "interval = '1h', timeout = '5s'",
            "hold_down = { initial = '10m', max = '1h' }, on_change = 'false', \
             announce.weight = 100",
        ) + "keep_connections = true\nfilter = { allow = 'tcp/80', per_source_pps = 9 }\n";
        format!("{node}{features}{HEAD}{neighbors}{detailed}{others}{guarded}{more}")
    }

    fn start() -> Self {
        let site = Site::new();
        site.service.fail("/down");
        site.edge.run("ip link add br0 type bridge");
        site.edge.run(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout \
             key.pem -out own.pem -subj /CN=lab",
        );
        let tls = site.edge.start(
            "tls",
            "openssl s_server -accept 443 -key key.pem -cert own.pem -www",
        );
        site.edge.write("kubeconfig", NO_CLUSTER);
        let bird = Bird::start(
            &site.router,
            &Site::bird_config(
                "local as 65000; neighbor 192.0.2.2 as 65001; bfd;",
                "",
                "protocol bfd {} protocol static { ipv4; route 0.0.0.0/0 blackhole; }",
            )
            .replace("export none", "export where source = RTS_STATIC"),
        );
        let before = Site::constant_vip("going", "198.51.100.4")
            + &Site::constant_vip("edited", "198.51.100.5");
        let felis = start(&site, &Self::config(&before));

        let wait_for_bfd = |state: &str| {
            wait_until("BFD", || {
                felis.status()["peers"][1]["bfd"]["state"] == state
            });
        };
        wait_for_bfd("up");
        bird.process.signal(Signal::STOP);
        wait_for_bfd("down");
        bird.process.signal(Signal::CONT);
        wait_for_bfd("up");
        for vip in ["detailed", "going", "edited", "guarded"] {
            felis.wait_for_state(vip, "announced");
        }
        wait_until("the session", || {
            felis.status()["peers"][1]["routes_advertised"] != 0
        });
        hold_down(&site, &felis, "guarded");
        let flow = Flow::start(&site.router, "198.51.100.8", Duration::from_millis(5));

        let call = |request, body| {
            let reply = felis_lab::http::request(
                &site.edge,
                "127.0.0.1:59179",
                request,
                &["Authorization: Bearer token", "From: alice"],
                body,
            );
            (request, reply.unwrap().json())
        };
        let edited = Site::vip_with("edited", "198.51.100.5 198.51.100.7", "rise = 9999", "");
        let with_a_warning =
            Site::constant_vip("coming", "198.51.100.6") + "local_interface = 'lo'\n";
        Felis::configure(
            &site.edge,
            &format!(
                "logging.level = 'debug'\n{}",
                Self::config(&(edited + &with_a_warning))
            ),
        );
        let mut replies = vec![
            call("POST /api/v1/reload", ""),
            call("POST /api/v1/vips/down/check", ""),
        ];
        replies.push(call("GET /api/v1/vips/guarded/sources", ""));
        // `felis check` would ask the cluster first.
        let file = std::fs::read_to_string(site.edge.path("felis.toml")).unwrap();
        site.edge
            .write("felis.toml", file.replace("\nkubernetes", "\n#"));
        let check = felis.cli("check --format json").text;
        let check = serde_json::Deserializer::from_str(&check)
            .into_iter()
            .next();
        replies.push(("felis check", check.unwrap().unwrap()));
        Felis::configure(&site.edge, "typo = 1");
        replies.extend([
            call("POST /api/v1/reload", ""),
            call("GET /status", ""),
            call(
                "PUT /api/v1/vips/drained/drain",
                r#"{"withdraw": true, "reason": "disks", "force": true}"#,
            ),
            call(
                "PUT /api/v1/drain?reason=kernel",
                r#"{"reason": "kernel", "force": true}"#,
            ),
            call("PUT /api/v1/vips/guarded/weight", r#"{"percent": 50}"#),
            call("PUT /api/v1/blocks?site=true", BLOCK),
            call("PUT /api/v1/blocks", BLOCK),
            call("DELETE /api/v1/vips/down/drain", ""),
            call("DELETE /api/v1/vips/none/drain", ""),
        ]);
        Self {
            felis,
            replies,
            _servers: (flow, tls, bird, site),
        }
    }

    fn json_fields(&self) -> Facts {
        let mut facts = Facts::new();
        for (request, reply) in &self.replies {
            describe_json(&format!("{request} "), reply, &mut facts);
        }
        for request in [
            "GET /status",
            "GET /api/v1/traffic",
            "GET /api/v1/traffic?connections=true",
            "GET /api/v1/events",
            "GET /api/v1/routes",
            "GET /api/v1/vips/guarded",
            "GET /api/v1/site",
            "GET /api/v1/blocks",
        ] {
            describe_json(
                &format!("{request} "),
                &self.felis.http(request).json(),
                &mut facts,
            );
        }

        for command in ["status", "status --site", "routes", "blocks"] {
            let text = self.felis.cli(&format!("{command} --format json")).text;
            let reply = serde_json::from_str(&text).unwrap();
            describe_json(&format!("felis {command} "), &reply, &mut facts);
        }
        for event in self.felis.cli("events --format json").text.lines() {
            describe_json(
                "felis events ",
                &serde_json::from_str(event).unwrap(),
                &mut facts,
            );
        }

        let log = self.felis.process.log();
        let transition = log
            .lines()
            .find(|line| line.contains("VIP announced"))
            .unwrap();
        describe_json(
            "a transition in the log ",
            &serde_json::from_str(transition).unwrap(),
            &mut facts,
        );
        facts
    }

    fn metrics(&self) -> Facts {
        let mut facts = Facts::new();
        for line in self.felis.http("GET /metrics").body.lines() {
            if let Some(family) = line.strip_prefix("# TYPE ") {
                facts.insert(family.into());
            } else if !line.starts_with('#') {
                let series = line.rsplit_once(' ').unwrap().0.trim_end_matches('}');
                let (name, labels) = series.split_once('{').unwrap_or((series, ""));
                let labels: Vec<_> = labels
                    .split(',')
                    .filter_map(|label| label.split_once('='))
                    .collect();
                let names: Facts = labels.iter().map(|(label, _)| label.to_string()).collect();
                facts.insert(format!("{name} has the labels {names:?}"));
                for (label, value) in labels
                    .iter()
                    .filter(|(label, _)| !FREE_LABELS.contains(label))
                {
                    facts.insert(format!("{name} has {label}={value}"));
                }
            }
        }
        facts
    }

    fn pinned_maps(&self) -> Facts {
        let mut facts = Facts::new();
        for map in ["vips", "counters"] {
            describe_json(
                &format!("{map} "),
                &self.felis.pinned(map).into(),
                &mut facts,
            );
            let about = self
                .felis
                .host
                .run(&format!("bpftool --json map show pinned pins/{map}"));
            let about: Value = serde_json::from_str(&about).unwrap();
            for field in ["type", "name", "bytes_key", "bytes_value"] {
                facts.insert(format!("{map} has {field} {}", about[field]));
            }
        }
        facts
    }
}

/// Makes a VIP with an hourly check and `hold_down` fail soon after recovering, with a failure short
/// of `fall` before that.
pub fn hold_down(site: &Site, felis: &Felis, vip: &str) {
    let path = format!("/{vip}");
    for (passes, probes) in [(false, 1), (true, 1), (false, 3), (true, 1), (false, 3)] {
        if passes {
            site.service.mend(&path);
        } else {
            site.service.fail(&path);
        }
        for _ in 0..probes {
            let request = format!("POST /api/v1/vips/{vip}/check");
            let token = ["Authorization: Bearer token"];
            felis_lab::http::request(&site.edge, "127.0.0.1:59179", &request, &token, "").unwrap();
        }
    }
    wait_eq(|| felis.vip(vip)["held_until"].is_string(), true);
}

/// The type of every field under `path`, and the value of those that are enumerated.
pub fn describe_json(path: &str, value: &Value, facts: &mut Facts) {
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(word) => {
            if ENUMERATED_FIELDS.contains(&path.rsplit('.').next().unwrap()) {
                facts.insert(format!("{path} can be {word}"));
            }
            "a string"
        }
        Value::Array(items) => {
            for item in items {
                describe_json(&format!("{path}[]"), item, facts);
            }
            "a list"
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                describe_json(&format!("{path}.{name}"), field, facts);
            }
            return;
        }
    };
    facts.insert(format!("{path} is {kind}"));
}

#[test]
fn outputs_are_still_there() {
    let node = BusyNode::start();
    node.felis.wait_for_probes("down", 4);
    assert_still_offered("json", || node.json_fields());
    assert_still_offered("metrics", || node.metrics());
    assert_still_offered("maps", || node.pinned_maps());
}
