//! `drain --wait` and `undrain --wait` say only what they have seen.

use std::{net::TcpStream, time::Duration};

use felis_lab::{Felis, Flow, Process, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, start};

const WEB: &str = "198.51.100.10";

fn waiting(felis: &Felis, words: &str) -> Process {
    Process::start(felis.command(words), felis.host.path("waiting.log"))
}

/// Waits for more readings than a quiet spell takes.
fn assert_keeps_waiting(command: &mut Process) {
    let readings = |command: &Process| command.log().matches("packets/s").count();
    let goal = readings(command) + 3;
    wait_until("three readings", || {
        assert!(command.exited().is_none());
        readings(command) >= goal
    });
}

#[test]
fn wait_follows_renames() {
    let site = Site::new();
    let config = |name| {
        format!(
            "xdp.interfaces = ['eth0']\n{HEAD}{}",
            Site::constant_vip(name, WEB)
        )
    };
    let felis = start(&site, &config("web"));
    let _flow = Flow::start(&site.router, WEB, Duration::from_millis(5));
    let mut command = waiting(&felis, "drain web --wait");
    command.wait_for_log("packets/s");
    felis.reload(&config("shop"));
    site.edge.run("ip link set eth0 down");
    site.edge.run("ip link set eth0 name wan0 up");
    assert_keeps_waiting(&mut command);

    felis.reload(&config("shop").replace(WEB, "198.51.100.11"));
    assert_eq!(command.wait().code(), Some(1));
    assert_has(command.log(), "a reload has taken 198.51.100.10/32 away");

    site.edge.run("ip link delete wan0");
    wait_eq(
        || felis.http("GET /api/v1/traffic").json()["counting"].clone(),
        false,
    );
    felis
        .cli("drain --wait")
        .expect(1, "the filter is not attached to eth0");
}

#[test]
fn wait_fails_if_undrained() {
    let site = Site::new();
    let felis = start(&site, &format!("{HEAD}{}", Site::constant_vip("web", WEB)));
    let idle = felis.cli("drain --wait");
    idle.expect(0, "felis has never seen a packet");
    assert!(!idle.text.contains("has stopped"));

    let _flow = Flow::start(&site.router, WEB, Duration::from_millis(5));
    let mut command = waiting(&felis, "drain --wait");
    command.wait_for_log("packets/s");
    felis.cli("undrain").expect(0, "undrained");
    assert_eq!(command.wait().code(), Some(1));
    assert_has(command.log(), "web is no longer drained");
}

#[test]
fn node_drain_spares_own_address() {
    let site = Site::new();
    let bird = site.bird();
    let managed = |name, prefixes| Site::constant_vip(name, prefixes) + "manage_address = true\n";
    let own = managed("own", "198.51.100.1") + "policy.node_drain = false\n";
    let felis = start(
        &site,
        &format!(
            "{HEAD}{own}{}",
            managed("web", "198.51.100.10 2001:db8:f::10")
        ),
    );
    wait_eq(|| bird.count("edge"), 3);
    let _open = [
        (&site.router, "198.51.100.10:80"),
        (&site.router, "[2001:db8:f::10]:80"),
        (&site.router, "198.51.100.1:80"),
        (&site.edge, "198.51.100.10:80"),
    ]
    .map(|(host, to)| host.enter(|| TcpStream::connect(to)).unwrap());
    let _ssh = Flow::start(&site.router, "198.51.100.1", Duration::from_millis(5));

    let drained = felis.cli("drain --withdraw --wait");
    drained.expect(0, "the traffic has stopped\n2 TCP connections still open");
    assert_has(drained.text, "left alone, by `policy.node_drain`: own");
    assert_eq!(bird.prefixes("edge"), ["198.51.100.1/32"]);
    felis.cli("drain own --withdraw").expect(0, "drained own");
    wait_eq(|| bird.count("edge"), 0);
}

#[test]
fn undrain_waits_for_routes() {
    let site = Site::new();
    site.service.fail("/web");
    let felis = start(&site, &format!("{HEAD}{}", Site::vip("web", WEB)));
    felis.cli("drain").expect(0, "drained");
    felis
        .cli("undrain web --wait")
        .expect(1, "web is still drained");
    felis
        .cli("undrain --wait --timeout 1s")
        .expect(1, "not announced after 1s: web is withdrawn");

    site.service.mend("/web");
    let mut command = waiting(&felis, "undrain --wait");
    command.wait_for_log("no neighbor is sent web, neighbor tor is not established");
    let bird = site.bird();
    assert!(command.wait().success());
    assert_has(command.log(), "announced to 1 of 1 neighbor");
    assert_eq!(felis.status()["peers"][0]["routes_advertised"], 1);
    wait_eq(|| bird.count("edge"), 1);
}
