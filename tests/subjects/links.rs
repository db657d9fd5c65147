//! Sessions follow the host's links and addresses.

use felis_lab::{Felis, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, start};

const PASSIVE: &str = "local as 65000; neighbor 192.0.2.2 as 65001; passive;";

/// A file with the longest hold time, so that no timer of BGP's can do the work.
fn config(keys: &str) -> String {
    format!(
        "bgp.hold_time = '65535s'\n{HEAD}{keys}\n{}",
        Site::constant_vip("web", "198.51.100.10")
    )
}

fn lose_carrier(site: &Site, felis: &Felis) {
    site.router.run("ip link set eth0 down");
    wait_eq(
        || felis.http("GET /readyz").body,
        "neighbor tor is not established: eth0 is down, or has no carrier\n",
    );
    assert!(felis.status()["peers"][0]["hint"].is_null());
}

#[test]
fn reconnects_after_carrier_loss() {
    let site = Site::new();
    let bird = site.bird_with(
        &format!("{PASSIVE} hold time 65535; password \"key\";"),
        "",
        "",
    );
    let felis = start(&site, &config("auth_password = 'key'"));
    site.router.write(
        "mute.nft",
        "table ip t { chain c { type filter hook output priority 0; tcp flags rst drop; }; }",
    );
    for is_reset_filtered in [false, true] {
        wait_eq(|| bird.count("edge"), 1);
        lose_carrier(&site, &felis);
        wait_eq(|| bird.count("edge"), 0);
        if is_reset_filtered {
            // With no trace of the connection left to answer.
            site.router.run("ss --kill sport 179 dst 192.0.2.2");
            site.router.run("nft -f mute.nft");
        }
        site.router.run("ip link set eth0 up");
    }
    wait_eq(|| bird.count("edge"), 1);
    felis.wait_until_ready();
}

#[test]
fn a_session_that_the_router_kept_does_not_flap() {
    let site = Site::new();
    let bird = site.bird_with(&format!("{PASSIVE} hold time 65535; multihop;"), "", "");
    let felis = start(&site, &config(""));
    wait_eq(|| bird.count("edge"), 1);
    lose_carrier(&site, &felis);
    felis.cli("drain").expect(0, "drained");

    site.router.run("ip link set eth0 up");
    felis.wait_until_ready();
    wait_eq(|| bird.changes("edge"), (2, 0));
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));
}

#[test]
fn silent_link_is_not_blamed_on_key() {
    let site = Site::new();
    let bird = site.bird_with(&format!("{PASSIVE} password \"key\";"), "", "");
    let felis = start(
        &site,
        &config("auth_password = 'key'").replace("65535s", "3s"),
    );
    wait_eq(|| bird.count("edge"), 1);
    site.router.write(
        "cut.nft",
        "table ip t { chain c { type filter hook input priority 0; drop; }; }",
    );
    site.router.run("nft -f cut.nft");

    let peer = || felis.status()["peers"][0].clone();
    wait_eq(|| peer()["last_error"].clone(), "cannot connect: timed out");
    assert_has(&peer()["hint"], "the router has gone silent");
}

#[test]
fn a_local_address_that_comes_late_is_waited_for() {
    let site = Site::new();
    let bird = site.bird_with(
        "local as 65000; neighbor 192.0.2.7 as 65001; bfd;",
        "",
        "protocol bfd {}",
    );
    let felis = start(
        &site,
        &config("bfd.enabled = true")
            .replace("asn = 65001,", "asn = 65001, local_address = '192.0.2.7',"),
    );
    felis
        .process
        .wait_for_log("this host does not have 192.0.2.7, its router.local_address");
    felis.cli("status").expect(0, "felis waits for the address");

    site.edge.run("ip address add 192.0.2.7/24 dev eth0");
    wait_eq(|| bird.count("edge"), 1);
    wait_eq(|| felis.metric("felis_bfd_session_up"), Some(1.0));
    assert_eq!(felis.status()["warnings"].to_string(), "[]");
}

#[test]
fn session_follows_new_address() {
    let site = Site::new();
    let bird = site.bird_with(
        "local as 65000; neighbor range 192.0.2.0/24 as 65001; dynamic name \"node\"; \
         dynamic name digits 1; hold time 65535;",
        "",
        "",
    );
    let _felis = start(&site, &config(""));
    let has_next_hop = |address: &str| bird.ask("show route").contains(&format!("via {address} "));
    wait_until("the route", || has_next_hop("192.0.2.2"));

    site.edge.run("ip address delete 192.0.2.2/24 dev eth0");
    site.edge.run("ip address add 192.0.2.7/24 dev eth0");
    wait_until("the route by the new address", || has_next_hop("192.0.2.7"));
}
