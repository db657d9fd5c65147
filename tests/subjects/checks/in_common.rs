//! Checks that reach beyond one address: `each_address`, top-level checks, and `vips`.

use std::fmt::Write as _;

use felis_lab::{Felis, Site, wait_eq, wait_until};
use serde_json::json;

use super::site;
use crate::{HEAD, assert_has, cli, start};

const QUICK: &str = "interval = '200ms', timeout = '190ms'";

#[test]
fn lost_family_is_noticed() {
    let site = Site::new();
    let listen = |address: &str| {
        site.edge
            .enter(|| std::net::TcpListener::bind(address))
            .unwrap()
    };
    let vip = |more: &str| {
        format!(
            "{HEAD}[[vips]]\nname = 'v'\nprefixes = ['198.51.100.1', '2001:db8:f::1', '198.18.0.0/24']\n\
             policy.fail_action = 'withdraw'\ncheck = {{ {QUICK}, {more} }}"
        )
    };
    site.edge.run("ip address add 198.51.100.1 dev lo");
    site.edge.run("ip address add 2001:db8:f::1 dev lo nodad");
    for (keys, status, words) in [
        (
            "type = 'ping', ping.src_ip = '198.51.100.1'",
            0,
            "can probe only 198.51.100.1, so a failure at 2001:db8:f::1/128 would go unnoticed",
        ),
        (
            "type = 'tcp', each_address = true, tcp = { port = 81, host = '::1' }",
            2,
            "this check has another target",
        ),
    ] {
        Felis::configure(&site.edge, &vip(keys));
        cli(&site.edge, "validate -c felis.toml").expect(status, words);
    }
    Felis::configure(
        &site.edge,
        &vip("type = 'tcp', tcp.port = 81, each_address = false"),
    );
    assert!(
        !cli(&site.edge, "validate -c felis.toml")
            .text
            .contains("warning")
    );
    Felis::configure(
        &site.edge,
        &vip(
            "type = 'exec', each_address = true, exec.command = ['sh', '-c', 'echo $FELIS_ADDRESS >> seen']",
        ),
    );
    cli(&site.edge, "check -c felis.toml --timeout 10s").expect(0, "at all 2 addresses");
    assert_eq!(site.edge.run("sort seen"), "198.51.100.1\n2001:db8:f::1\n");

    let _ipv4 = listen("198.51.100.1:81");
    let ipv6 = listen("[2001:db8:f::1]:81");
    let felis = start(&site, &vip("type = 'tcp', tcp.port = 81"));
    felis.wait_for_state("v", "announced");
    drop(ipv6);
    felis.wait_for_state("v", "withdrawn");
    assert_has(
        &felis.vip("v")["reason"],
        "at 2001:db8:f::1: cannot connect to [2001:db8:f::1]:81: connection refused",
    );
}

fn database(path: &str, keys: &str) -> String {
    format!(
        "[[checks]]\nname = 'database'\ntype = 'http'\ninterval = '1h'\ntimeout = '10s'\n{keys}\nhttp = {{ host = '127.0.0.1', url = '{path}' }}\n"
    )
}

#[test]
fn top_level_check_is_probed_once() {
    let site = site();
    let mut main = format!("include = 'conf.d/*'\n{HEAD}");
    for number in 0..50 {
        let address = Site::address(number);
        writeln!(main, "[[vips]]\nname = 'v{number}'\nprefix = '{address}'\nchecks = ['database']\npolicy.fail_action = 'withdraw'").unwrap();
    }
    site.edge.run("mkdir conf.d");
    site.edge
        .write("conf.d/db.toml", database("/db", "fall = 1"));
    let mut felis = start(&site, &main);
    let announced = |felis: &Felis| felis.status()["totals"]["announced"].clone();
    let probe_now = |felis: &Felis| felis.http("POST /api/v1/vips/v7/check").json();
    wait_eq(|| announced(&felis), 50);
    probe_now(&felis);
    assert_eq!(site.service.requests("/db").len(), 2);
    assert_eq!(felis.vip("v49")["checks"][0]["shared"], true);
    assert_eq!(felis.vip("v49")["checks"][0]["consecutive_passes"], 2);
    assert_eq!(felis.metric("felis_check_total{vip=\"v0\""), Some(2.0));

    // A new VIP takes the verdict that there is, once it has its address.
    main += "[[vips]]\nname = 'late'\nprefix = '198.51.100.9'\ncheck = 'database'\nrequire_local_address = true\n";
    assert_eq!(felis.reload(&main)["outcome"], "applied");
    wait_until("its reason", || {
        felis.vip("late")["reason"]
            .to_string()
            .contains("check local_address is unhealthy")
    });
    site.edge.run("ip address add 198.51.100.9 dev lo");
    felis.wait_for_state("late", "announced");
    assert_eq!(site.service.requests("/db").len(), 2);

    site.edge
        .write("conf.d/db.toml", database("/new", "fall = 1\nrise = 3"));
    assert_eq!(felis.reload(&main)["pending"].as_array().unwrap().len(), 51);
    wait_eq(|| site.service.requests("/new").len(), 1);
    felis.take_over();
    wait_eq(|| site.service.requests("/new").len(), 2);
    probe_now(&felis);
    wait_eq(
        || felis.status()["config"]["pending_vips"].clone(),
        json!([]),
    );
    assert!(site.service.requests("/new").len() <= 3);
    assert_eq!(felis.metric("felis_vip_transitions_total"), Some(51.0));

    site.service.fail("/new");
    probe_now(&felis);
    assert_eq!(announced(&felis), 0);
}

fn cover(names: &str, at_least: u32) -> String {
    format!(
        "[[vips]]\nname = 'cover'\nprefix = '198.51.100.0/24'\npolicy.fail_action = 'withdraw'\n\
         check = {{ type = 'vips', vips = {{ names = {names}, at_least = {at_least} }} }}\n"
    )
}

#[test]
fn covering_prefix_follows_its_vips() {
    let site = Site::new();
    let bird = site.bird();
    let members = |third| {
        ["a", "b", third]
            .iter()
            .zip(1..)
            .map(|(name, number)| Site::vip(name, &format!("198.51.100.{number}")))
            .collect::<String>()
    };
    site.service.fail("/a");
    let felis = start(
        &site,
        &format!("{HEAD}{}{}", cover("['a', 'b', 'c']", 2), members("c")),
    );
    bird.wait_for_route("edge", "198.51.100.0/24");
    cli(&site.edge, "check -c felis.toml --vip cover --timeout 10s")
        .expect(0, "2 of its 3 VIPs healthy, expected at least 2");
    assert_eq!(
        felis.http("POST /api/v1/vips/cover/check").json()["checks"][0]["result"],
        "pass"
    );

    // Renaming one that it needs takes nothing from it.
    let renamed = format!("{HEAD}{}{}", cover("['a', 'b', 'd']", 2), members("d"));
    assert_eq!(felis.reload(&renamed)["withdrawn"], json!([]));
    wait_eq(
        || felis.status()["config"]["pending_vips"].clone(),
        json!([]),
    );
    assert_eq!(
        felis.metric("felis_vip_transitions_total{vip=\"cover\""),
        Some(1.0)
    );

    site.service.fail("/b");
    wait_eq(|| bird.prefixes("edge"), ["198.51.100.3/32"]);
    assert_eq!(
        felis.vip("cover")["last_transition_at"],
        felis.vip("b")["last_transition_at"]
    );
    assert_eq!(
        felis.vip("cover")["reason"],
        "check vips is unhealthy: 1 of its 3 VIPs healthy, expected at least 2"
    );
    site.service.mend("/a");
    bird.wait_for_route("edge", "198.51.100.0/24");
}
