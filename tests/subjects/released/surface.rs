//! Commands, flags, exit statuses, config keys and routes.

use clap::CommandFactory;
use felis_lab::{Felis, Lab, Signal, Site};
use serde_json::Value;

use super::{Facts, assert_still_offered};
use crate::{HEAD, cli, start};

#[test]
fn commands_are_still_there() {
    let mut facts = Facts::new();
    let mut felis = felis::cli::Arguments::command();
    felis.build();
    let nested = felis.find_subcommand("import").unwrap().get_subcommands();
    for command in felis.get_subcommands().chain(nested).chain([&felis]) {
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
fn config_keys_are_still_there() {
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

const COMMANDS: &[&str] = &[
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
    "status up",
    "status none",
    "routes",
    "routes --neighbor none",
    "restart",
    "restart --dry-run",
    "capture none",
    "events --since 1h",
    "jq-test . --file none",
    "import pathosd none",
    "import metallb none",
    "validate --skip-files",
    "reload --safe",
    "restart --safe --dry-run",
    "status --site",
    "weight 50%",
    "weight 101%",
    "block 203.0.113.0/24",
    "block 203.0.113.0/24 --vip none",
    "block 0.0.0.0/0",
    "blocks",
    "unblock 203.0.113.0/24",
];
const REQUESTS: &[&str] = &[
    "GET /",
    "GET /healthz",
    "GET /readyz",
    "GET /metrics",
    "GET /status",
    "GET /status?q=up&state=announced&limit=1",
    "GET /api/v1/traffic",
    "GET /api/v1/events",
    "GET /api/v1/events?after=1",
    "GET /api/v1/traffic?connections=true",
    "GET /status?pending=true&offset=1",
    "GET /api/v1/routes",
    "GET /api/v1/routes?neighbor=none",
    "GET /api/v1/vips/up",
    "GET /api/v1/vips/none",
    "GET /api/v1/sources?seconds=9",
    "GET /api/v1/vips/none/sources",
    "GET /api/v1/capture",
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
    "GET /status?category=no_router&sort=traffic",
    "GET /api/v1/site",
    "GET /api/v1/blocks?limit=1",
    "PUT /api/v1/blocks",
    "PUT /api/v1/weight",
    "POST /api/v1/reload?safe=true",
];

#[test]
fn exit_statuses_are_unchanged() {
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
    try_out("with no router", &felis, COMMANDS, REQUESTS);

    let _bird = site.bird();
    felis.wait_until_ready();
    try_out("ready", &felis, &["healthcheck"], &["GET /readyz"]);

    Felis::configure(&site.edge, "typo = 1");
    try_out(
        "with a bad file",
        &felis,
        &["validate", "check", "run", "reload", "restart --dry-run"],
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
