//! Status, events, logs, metrics and `top`.

use std::time::Duration;

use felis_lab::{Finished, Flow, Process, Site, wait_eq, wait_until};
use serde_json::Value;

use crate::{HEAD, assert_has, binary, cli, repository, start};

#[test]
fn with_no_daemon_each_command_says_so() {
    let host = felis_lab::Lab::new().host("host");
    for command in [
        "status",
        "top",
        "events",
        "reload",
        "drain",
        "undrain",
        "healthcheck",
    ] {
        cli(&host, &format!("{command} --socket none.sock"))
            .expect(1, "it is not running there; start it");
    }
    cli(&host, "--version").expect(0, concat!("felis ", env!("CARGO_PKG_VERSION"), " ("));
    cli(&host, "completions bash").expect(0, "undrain");
}

#[test]
fn readiness_names_what_is_missing() {
    let site = Site::new();
    let hang = felis_lab::listen(&site.edge, 81);
    let slow = Site::vip_with(
        "slow",
        "198.51.100.11",
        "interval = '2h', timeout = '1h'",
        "",
    )
    .replace("url =", "port = 81, url =");
    let felis = start(
        &site,
        &format!(
            "{HEAD}{slow}{}",
            Site::vip_with(
                "web",
                "198.51.100.10",
                "interval = '9h', timeout = '9s', rise = 3",
                ""
            )
        ),
    );
    let missing = "no first check result for slow\nneighbor tor is not established: \
                   cannot connect: connection refused\n";
    wait_eq(|| felis.http("GET /readyz").body, missing);
    felis.cli("healthcheck").expect(1, missing);
    felis.cli("healthcheck --live").expect(0, "ok");
    let _bird = site.bird();
    drop(hang);
    felis.wait_until_ready();

    let probe = || felis.http("POST /api/v1/vips/web/check?check=http").json();
    assert_eq!(probe()["state_name"].clone(), "withdrawn");
    assert_eq!(probe()["state_name"].clone(), "announced");
    assert_eq!(probe()["checks"][0]["detail"], "status 200");
    assert_eq!(
        [
            "POST /api/v1/vips/x/check",
            "POST /api/v1/vips/web/check?check=x"
        ]
        .map(|request| felis.http(request).status),
        [404; 2]
    );
}

#[test]
fn transition_is_logged_once() {
    let site = Site::new();
    let felis = start(
        &site,
        &format!(
            "logging.format = 'json'\n{HEAD}{}",
            Site::vip("web", "198.51.100.10")
        ),
    );
    let following = Process::start(
        felis.command("events --follow"),
        site.edge.path("events.log"),
    );
    following.wait_for_log("web: withdrawn → announced: check http is healthy: status 200");
    site.service.fail("/web");
    following.wait_for_log(
        "web: announced → withdrawn: check http is unhealthy: status 503, expected 200",
    );
    Finished::of(felis.command("drain").args(["--reason", "a\nb\x1b[2J"])).expect(0, "drained");
    following.wait_for_log(r"node drained: a\nb\u{1b}[2J");
    felis.process.wait_for_log("node drained");

    let lines: Vec<Value> = felis
        .process
        .log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let withdrawals: Vec<_> = lines
        .iter()
        .filter(|line| line["to"] == "withdrawn")
        .collect();
    assert!(
        matches!(withdrawals[..], [line] if line["vip"] == "web" && line["reason"].to_string().contains("503"))
    );
    assert!(
        ![felis.cli("status").text, felis.cli("events").text]
            .concat()
            .contains('\x1b')
    );
}

#[test]
fn metrics_pass_promtool() {
    let site = Site::new();
    site.edge.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem \
         -out own.pem -subj /CN=lab",
    );
    let _server = site.edge.start(
        "tls",
        "openssl s_server -accept 443 -key key.pem -cert own.pem -www",
    );
    let checks = "[{ type = 'http', timeout = '900ms', detailed_metrics = true, \
                  http = { host = '127.0.0.1', proto = 'https', tls_insecure = true } }, \
                  { type = 'ping', timeout = '900ms', detailed_metrics = true, \
                  ping.dst_ip = '192.0.2.1' }]";
    let vip = format!(
        "[[vips]]\nname = 'a\"b\\'\nprefix = '198.51.100.10'\nchecks = {checks}\n\
         keep_connections = true\nfilter.allow = 'tcp'\n\
         policy = {{ hold_down = {{}}, on_change = 'true', announce.weight = 1 }}"
    );
    site.edge.run("ip route add default via 192.0.2.1");
    let nodes = "site = { nodes = ['192.0.2.2', '192.0.2.3'], key = 'sixteen bytes or more' }";
    let felis = start(
        &site,
        &format!("{nodes}\nbgp.install_default = true\n{HEAD}bfd.enabled = true\n{vip}"),
    );
    wait_eq(
        || felis.metric(r#"felis_vip_state{vip="a\"b\\"}"#),
        Some(1.0),
    );
    let page = felis.http("GET /metrics").body;
    Finished::of(
        site.edge
            .line("promtool check metrics")
            .stdin(std::fs::File::open(site.edge.write("page", &page)).unwrap()),
    )
    .expect(0, "");

    let dist = repository().join("felis-userspace/dist");
    site.edge.run(&format!(
        "promtool test rules {}",
        dist.join("alerts.test.yml").display()
    ));
    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(dist.join("dashboard.json")).unwrap()).unwrap();
    let queries = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .map(|panel| panel["targets"][0]["expr"].as_str().unwrap());
    let rules: Vec<_> = queries
        .map(|query| serde_json::json!({ "record": "r", "expr": query.replace("$__rate_interval", "1m") }))
        .collect();
    site.edge.write(
        "panels.yml",
        serde_json::json!({ "groups": [{ "name": "g", "rules": rules }] }).to_string(),
    );
    site.edge.run("promtool check rules --lint=none panels.yml");

    let users = [
        dist.join("alerts.yml"),
        dist.join("dashboard.json"),
        repository().join("docs/api.md"),
    ]
    .map(|path| std::fs::read_to_string(path).unwrap());
    let names = |text: &str| -> Vec<String> {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        words
            .filter(|word| word.starts_with("felis_") || word.starts_with("process_"))
            .map(Into::into)
            .collect()
    };
    // The tests of those two features hold their pages against what is served.
    let elsewhere = ["kubernetes", "opentelemetry"]
        .map(|name| std::fs::read_to_string(repository().join(format!("docs/{name}.md"))).unwrap());
    let served = names(&(page.clone() + &elsewhere.join(" ")));
    for name in users.iter().flat_map(|text| names(text)) {
        assert!(served.contains(&name), "{name} is used and not served");
    }
    let families = page
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        .filter(|name| name.starts_with("felis_"));
    for name in families {
        assert_has(&users[2], name);
    }
}

#[test]
fn terminal_output() {
    let site = Site::new();
    site.service.fail("/shut");
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}{}",
            Site::vip("open", "198.51.100.1"),
            Site::vip("shut", "198.51.100.2")
        ),
    );
    let _flow = Flow::start(&site.router, "198.51.100.2", Duration::from_millis(2));
    felis.wait_for_state("open", "announced");

    let _server = site.edge.start("tmux", "tmux -S tmux.sock -f /dev/null -D");
    wait_until("tmux", || site.edge.path("tmux.sock").exists());
    let tmux = |words: &str| site.edge.run(&format!("tmux -S tmux.sock {words}"));
    let script = format!(
        "unset NO_COLOR; {0} top -c felis.toml; {0} status -c felis.toml; sleep 60",
        binary().display()
    );
    Finished::of(
        site.edge
            .line("tmux -S tmux.sock new-session -d -x 100 -y 30")
            .arg(script),
    )
    .expect(0, "");
    wait_until("the busiest VIP first, with its drops", || {
        let screen = tmux("capture-pane -p");
        let row: Vec<_> = screen
            .lines()
            .nth(2)
            .unwrap_or_default()
            .split_whitespace()
            .collect();
        matches!(row[..], ["shut", "withdrawn", "0", "0", packets, bits] if packets != "0" && bits.ends_with('k'))
    });

    tmux("send-keys q");
    wait_until("a coloured status", || {
        let screen = tmux("capture-pane -p -e");
        screen.contains("NEIGHBOR") && screen.contains("mannounced")
    });
}
