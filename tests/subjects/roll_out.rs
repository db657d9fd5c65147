//! A bad file that goes to every node: `--safe`, `--last-good`, and `validate` for its parts.

use std::{fs, os::unix::fs::PermissionsExt};

use felis_lab::{Felis, Finished, Host, Lab, Signal, Site, wait_eq};

use crate::{HEAD, assert_has, binary, cli, start};

const HARM: &str = "a healthy VIP would stop being healthy: web (check http: ";

fn web(prefixes: &str, port: u16) -> String {
    format!(
        "[[vips]]\nname = 'web'\nprefixes = [{prefixes}]\nmanage_address = true\n\
         check = {{ type = 'http', timeout = '900ms', http.port = {port} }}\npolicy.fail_action = 'withdraw'\n"
    )
}

fn start_web(site: &Site) -> Felis {
    let felis = start(site, &format!("{HEAD}{}", web("'198.51.100.10'", 80)));
    felis.wait_for_state("web", "announced");
    felis
}

#[test]
fn safe_reload_refuses_a_wrong_port() {
    let site = Site::new();
    let felis = start_web(&site);
    Felis::configure(&site.edge, &format!("{HEAD}{}", web("'198.51.100.10'", 81)));
    for command in [
        "reload --safe",
        "reload --safe --dry-run",
        "restart --safe --dry-run",
    ] {
        felis.cli(command).expect(1, HARM);
    }
    assert_eq!(felis.http("POST /api/v1/reload?safe=true").status, 422);
    assert_eq!(felis.status()["config"]["generation"], 1);
    assert_eq!(felis.vip("web")["pending"], false);

    felis.cli("reload").expect(0, "applied");
    felis.wait_for_state("web", "withdrawn");
}

#[test]
fn safe_reload_tries_new_addresses() {
    let site = Site::new();
    let _ipv4_only = felis_lab::Process::start(
        site.edge.line("python3 -m http.server 81 --bind 0.0.0.0"),
        site.edge.path("http.log"),
    );
    site.edge.wait_for_port("127.0.0.1:81");
    let felis = start_web(&site);
    let both = "'198.51.100.10', '2001:db8:f::10'";

    Felis::configure(&site.edge, &format!("{HEAD}{}", web(both, 81)));
    felis
        .cli("reload --safe")
        .expect(1, "at 2001:db8:f::10: cannot connect");
    assert!(!site.edge.run("ip address").contains("2001:db8:f::10"));

    Felis::configure(&site.edge, &format!("{HEAD}{}", web(both, 80)));
    felis.cli("reload --safe --wait").expect(0, "applied");
    assert_has(site.edge.run("ip address"), "2001:db8:f::10");
}

#[test]
fn safe_reload_guards_only_the_healthy() {
    let site = Site::new();
    site.service.fail("/sick");
    site.service.fail("/new");
    let file = |check| {
        format!(
            "{HEAD}{}{}",
            Site::vip("web", "198.51.100.10"),
            Site::vip_with("sick", "198.51.100.11", check, "")
        )
    };
    let felis = start(&site, &file(""));
    felis.wait_for_state("web", "announced");
    Felis::configure(
        &site.edge,
        &(file("rise = 2") + &Site::vip("new", "198.51.100.12")),
    );
    felis.cli("reload --safe").expect(0, "applied");

    // Under another name, it is still the same address.
    Felis::configure(
        &site.edge,
        &format!("{HEAD}{}", Site::vip("new", "198.51.100.10 198.51.100.12")),
    );
    felis
        .cli("reload --safe")
        .expect(1, "new (check http: status 503");
}

fn run_last_good(site: &Site) -> std::process::Command {
    let mut command = Felis::run_command(&site.edge, binary());
    command.arg("--last-good").env("TOKEN", "hunter2");
    command
}

fn stop(mut felis: Felis) {
    felis.process.signal(Signal::TERM);
    felis.process.wait();
}

/// Runs a main file and an included one once, so that they are stored.
fn store_a_good_file(site: &Site) {
    site.edge.run("mkdir conf.d");
    site.edge
        .write("conf.d/web.toml", Site::vip("web", "198.51.100.9"));
    Felis::configure(
        &site.edge,
        &format!("include = ['conf.d/*.toml']\napi.token = '%{{TOKEN}}'\n{HEAD}"),
    );
    let felis = Felis::launch(&site.edge, binary(), run_last_good(site));
    site.edge
        .write("conf.d/web.toml", Site::vip("web", "198.51.100.10"));
    felis.cli("reload").expect(0, "applied");
    stop(felis);
}

#[test]
fn last_good_runs_until_a_good_reload() {
    let site = Site::new();
    let bird = site.bird();
    store_a_good_file(&site);
    let stored = site.edge.path("state/last-good.json");
    assert_eq!(
        fs::metadata(&stored).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert!(!fs::read_to_string(&stored).unwrap().contains("hunter2"));
    site.edge.write("conf.d/dns.toml", "[[vips]]\nnaem = 'dns'");
    Finished::of(Felis::run_command(&site.edge, binary()).env("TOKEN", "x")).expect(2, "naem");

    let felis = Felis::launch(&site.edge, binary(), run_last_good(&site));
    bird.wait_for_route("edge", "198.51.100.10/32");
    felis
        .process
        .wait_for_log("ERROR running the last good configuration");
    felis
        .cli("status")
        .expect(0, "dns.toml:2:1: unknown key `naem`");
    felis.cli("reload").expect(1, "rejected");
    assert_eq!(felis.metric("felis_config_last_good"), Some(1.0));
    // The daemon that runs is better than a second copy of it.
    Finished::of(run_last_good(&site).arg("--take-over")).expect(2, "naem");

    site.edge.run("rm conf.d/dns.toml");
    felis.cli("reload").expect(0, "unchanged");
    assert_eq!(felis.metric("felis_config_last_good"), Some(0.0));
    assert_eq!(felis.status()["warnings"].to_string(), "[]");
    assert_eq!(felis.status()["config"]["file_changed"], false);
}

#[test]
fn last_good_survives_a_syntax_error() {
    let site = Site::new();
    store_a_good_file(&site);
    let main = fs::read_to_string(site.edge.path("felis.toml")).unwrap();
    site.edge.write("felis.toml", format!("= [\n{main}"));
    let felis = Felis::launch(&site.edge, binary(), run_last_good(&site));
    wait_eq(|| felis.vip("web")["prefix"].clone(), "198.51.100.10/32");
}

#[test]
fn unreadable_last_good_is_named() {
    let site = Site::new();
    store_a_good_file(&site);
    site.edge.write("conf.d/dns.toml", "typo = 1");
    for (content, words) in [
        (r#"{"version": 2}"#, "it has format version 2"),
        ("{", "cannot read"),
    ] {
        site.edge.write("state/last-good.json", content);
        let refusal = Finished::of(&mut run_last_good(&site));
        refusal.expect(2, words);
        refusal.expect(2, "unknown key `typo`");
    }
}

#[test]
fn nothing_is_stored_unasked() {
    let site = Site::new();
    stop(start_web(&site));
    assert!(!site.edge.path("state/last-good.json").exists());
}

fn validate(host: &Host, flags: &str, content: &str) -> Finished {
    host.write("part.toml", content);
    cli(host, &format!("validate -c part.toml {flags}"))
}

#[test]
fn fragment_is_valid_by_itself() {
    let host = Lab::new().host("host");
    let part = "[[vips]]\nname = 'web'\nprefix = '198.51.100.10'\nneighbors = ['tor']\nkeep_connections = true\n\
        checks = ['database', { type = 'vips', vips.names = ['dns'] }, \
        { type = 'rcon', rcon.password = '%{file:secret}' }]\nchecks_policy = 'database && vips'\n";
    validate(&host, "", part).expect(2, "`router` is required");
    validate(&host, "--fragment", part).expect(0, "is a valid fragment: 1 VIP, 1 prefix");
    validate(&host, "--fragment", &part.replace("&& vips", "&& vpis")).expect(2, "vpis");
    validate(&host, "--fragment", HEAD).expect(2, "this belongs in the main file");
}

#[test]
fn skipped_files_are_not_opened() {
    let host = Lab::new().host("host");
    let file = format!(
        "schema = 'v1'\nsite = {{ nodes = ['192.0.2.2', '192.0.2.3'], key = '%{{file:site.key}}' }}\n{HEAD}\
         auth_password = '%{{file:/absent/password}}'\n[[vips]]\nname = 'web'\nprefix = '198.51.100.10'\n\
         checks = [{{ type = 'http', http = {{ proto = 'https', tls_ca_cert = '/absent/ca.pem' }} }}, \
         {{ type = 'tcp', tcp = {{ port = 1, tls = true, tls_insecure = true, tls_client_cert = '/absent/cert.pem', tls_client_key = '/absent/key.pem' }} }}, \
         {{ type = 'exec', exec.command = ['/absent/check'] }}]\npolicy.on_change = ['/absent/hook']\n"
    );
    validate(&host, "", &file).expect(2, "cannot read");
    validate(&host, "--skip-files", &file).expect(0, "is valid");
    validate(
        &host,
        "--skip-files",
        &file.replace("port = 1", "port = '%{file:port}'"),
    )
    .expect(0, "is valid");
    validate(&host, "--skip-files", &file.replace("port = 1", "prot = 1")).expect(2, "prot");
}
