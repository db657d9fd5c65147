//! Commands, flags, exit statuses, config keys, routes, JSON fields, metrics and pinned maps.

use clap::CommandFactory;
use felis_lab::{Bird, Felis, Lab, Process, Signal, Site, wait_until};
use serde_json::Value;

use super::{Facts, assert_still_true, releases};
use crate::{HEAD, cli, start};

/// JSON fields whose values are words that a program may compare with.
const ENUMERATED_FIELDS: [&str; 10] = [
    "action",
    "health_name",
    "kind",
    "last_result",
    "mode",
    "outcome",
    "result",
    "session_state",
    "state",
    "state_name",
];
/// Labels whose values change from build to build.
const FREE_LABELS: [&str; 2] = ["commit", "version"];

#[track_caller]
fn assert_still_offered(record: &str, mut observe: impl FnMut() -> Facts) {
    for release in releases() {
        assert_still_true(&release, record, &mut observe);
    }
}

#[test]
fn every_released_command_and_flag_is_there() {
    let mut facts = Facts::new();
    let mut felis = felis::cli::Arguments::command();
    felis.build();
    for command in felis.get_subcommands().chain([&felis]) {
        let name = command.get_name();
        let required = command
            .get_arguments()
            .filter(|argument| argument.is_required_set());
        facts.insert(format!("{name} requires {} arguments", required.count()));
        for argument in command.get_arguments() {
            let flag = argument
                .get_long()
                .map_or("(positional)".into(), |long| format!("--{long}"));
            let action = argument.get_action();
            facts.insert(format!("{name} {flag} does {action:?}"));
            if let Some(short) = argument.get_short() {
                facts.insert(format!("{name} {flag} is also -{short}"));
            }
            for default in argument.get_default_values() {
                facts.insert(format!("{name} {flag} defaults to {}", default.display()));
            }
            for value in argument.get_possible_values() {
                facts.insert(format!("{name} {flag} takes {}", value.get_name()));
            }
        }
    }
    assert_still_offered("commands", || facts.clone());
}

#[test]
fn every_released_config_key_is_there_and_none_has_become_required() {
    fn describe_key(path: &str, schema: &Value, facts: &mut Facts) {
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            let required = schema["required"].as_array().unwrap();
            if !required.contains(&name.as_str().into()) {
                facts.insert(format!("{path} is optional"));
            }
            for word in property["anyOf"][0]["enum"]
                .as_array()
                .into_iter()
                .flatten()
            {
                facts.insert(format!("{path} takes {word}"));
            }
            describe_key(&path, property, facts);
            describe_key(&format!("{path}[]"), &property["items"], facts);
            facts.insert(path);
        }
    }

    let schema = cli(&Lab::new().host("host"), "schema").text;
    let mut facts = Facts::new();
    describe_key("", &serde_json::from_str(&schema).unwrap(), &mut facts);
    assert_still_offered("keys", || facts.clone());
}

#[test]
fn every_released_exit_status_and_route_answers_as_it_did() {
    let site = Site::new();
    site.service.fail("/down");
    let config = format!(
        "{HEAD}{}{}",
        Site::constant_vip("up", "198.51.100.1"),
        Site::vip("down", "198.51.100.2")
    );
    let mut felis = start(&site, &config);

    let mut facts = Facts::new();
    let mut try_out = |situation: &str, felis: &Felis, commands: &[&str], requests: &[&str]| {
        for command in commands {
            facts.insert(format!(
                "{situation}: felis {command} exits {}",
                felis.cli(command).code
            ));
        }
        for request in requests {
            facts.insert(format!(
                "{situation}: {request} gives {}",
                felis.http(request).status
            ));
        }
    };
    let commands = [
        "validate",
        "validate --nonsense",
        "check",
        "check --vip up",
        "check --vip none",
        "run",
        "status",
        "events",
        "top",
        "reload",
        "reload --dry-run",
        "reload --wait",
        "healthcheck",
        "healthcheck --live",
        "drain up",
        "drain none",
        "undrain up",
        "undrain none",
        "drain",
        "undrain",
    ];
    let requests = [
        "GET /",
        "GET /healthz",
        "GET /readyz",
        "GET /metrics",
        "GET /status",
        "GET /status?q=up&state=announced&limit=1",
        "GET /api/v1/traffic",
        "GET /api/v1/events",
        "GET /api/v1/events?after=1",
        "GET /none",
        "GET /api/v1/reload",
        "POST /api/v1/reload",
        "POST /api/v1/reload?dry_run=true",
        "POST /api/v1/vips/up/check",
        "POST /api/v1/vips/up/check?check=always",
        "POST /api/v1/vips/none/check",
        "PUT /api/v1/drain",
        "DELETE /api/v1/drain",
        "PUT /api/v1/vips/up/drain",
        "DELETE /api/v1/vips/up/drain",
    ];
    try_out("with no router", &felis, &commands, &requests);

    let _bird = site.bird();
    felis.wait_until_ready();
    try_out("ready", &felis, &["healthcheck"], &["GET /readyz"]);

    Felis::configure(&site.edge, "typo = 1");
    try_out(
        "with a bad file",
        &felis,
        &["validate", "check", "run", "reload"],
        &["POST /api/v1/reload"],
    );

    felis.process.signal(Signal::TERM);
    let stopped = felis.process.wait();
    try_out(
        "with no daemon",
        &felis,
        &["status", "reload", "drain", "healthcheck"],
        &[],
    );
    facts.insert(format!(
        "after SIGTERM: felis run exits {}",
        stopped.code().unwrap()
    ));
    assert_still_offered("answers", || facts.clone());
}

/// A node on which every JSON field has a value, and every metric a series.
struct BusyNode {
    felis: Felis,
    /// The replies that cannot be asked for again, each with what it answered.
    replies: Vec<(&'static str, Value)>,
    _servers: (Process, Bird, Site),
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
        format!("{node}{HEAD}{neighbors}{detailed}{others}{more}")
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
        let bird = site.bird_with(
            "local as 65000; neighbor 192.0.2.2 as 65001; bfd;",
            "",
            "protocol bfd {}",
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
        for vip in ["detailed", "going", "edited"] {
            felis.wait_for_state(vip, "announced");
        }

        let call = |request, body| {
            let reply = felis_lab::http::request(
                &site.edge,
                "127.0.0.1:59179",
                request,
                &["Authorization: Bearer token"],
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
                r#"{"withdraw": true, "reason": "disks"}"#,
            ),
            call("PUT /api/v1/drain?reason=kernel", ""),
            call("DELETE /api/v1/vips/down/drain", ""),
            call("DELETE /api/v1/vips/none/drain", ""),
        ]);
        Self {
            felis,
            replies,
            _servers: (tls, bird, site),
        }
    }

    fn json_fields(&self) -> Facts {
        let mut facts = Facts::new();
        for (request, reply) in &self.replies {
            describe_json(&format!("{request} "), reply, &mut facts);
        }
        for request in ["GET /status", "GET /api/v1/traffic", "GET /api/v1/events"] {
            describe_json(
                &format!("{request} "),
                &self.felis.http(request).json(),
                &mut facts,
            );
        }

        let status = self.felis.cli("status --format json").text;
        describe_json(
            "felis status ",
            &serde_json::from_str(&status).unwrap(),
            &mut facts,
        );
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

/// The type of every field under `path`, and the value of those that are enumerated.
fn describe_json(path: &str, value: &Value, facts: &mut Facts) {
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
fn every_released_json_field_metric_and_pinned_map_is_there() {
    let node = BusyNode::start();
    node.felis.wait_for_probes("down", 4);
    wait_until("the session", || {
        node.felis.status()["peers"][1]["routes_advertised"] != 0
    });
    assert_still_offered("json", || node.json_fields());
    assert_still_offered("metrics", || node.metrics());
    assert_still_offered("maps", || node.pinned_maps());
}
