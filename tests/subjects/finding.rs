//! Neighbors that the file does not give by address.

use felis_lab::{Bird, Felis, Host, Lab, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, binary, start};

fn config(neighbor: &str) -> String {
    let head = HEAD.replace("address = '192.0.2.1'", neighbor);
    format!("{head}{}", Site::constant_vip("web", "198.51.100.10"))
}

/// A router on the switch. It sends no advertisements, and dials the edge.
fn router(lab: &Lab, switch: &Host, number: u8) -> Bird {
    let host = lab.host(&format!("router{number}"));
    host.sysctl("ipv6/conf/all/forwarding", "1");
    host.sysctl("ipv6/conf/default/addr_gen_mode", "1");
    lab.cable(
        (&host, "eth0", &format!("fe80::a{number}/64")),
        (switch, &format!("port{number}"), ""),
    );
    switch.run(&format!("ip link set port{number} master br0"));
    let session = "local as 65000; neighbor fe80::2 % 'eth0' as 65001; password \"key\";";
    Bird::start(&host, &Site::bird_config(session, "extended next hop;", ""))
}

#[test]
fn two_routers_on_one_link() {
    let lab = Lab::new();
    let [edge, switch] = ["edge", "switch"].map(|name| lab.host(name));
    edge.sysctl("ipv6/conf/default/addr_gen_mode", "1");
    switch.sysctl("ipv6/conf/default/disable_ipv6", "1");
    switch.run("ip link add br0 up type bridge mcast_snooping 0");
    lab.cable((&edge, "up1", "fe80::2/64"), (&switch, "port0", ""));
    switch.run("ip link set port0 master br0");
    let [first, second] = [1, 2].map(|number| router(&lab, &switch, number));

    wait_eq(
        || switch.run("bridge link").matches("forwarding").count(),
        3,
    );
    let felis = Felis::start(
        &edge,
        binary(),
        &config("interface = 'up1'\npassive = true\nauth_password = 'key'"),
    );
    let peer = || felis.status()["peers"][0].clone();
    wait_until("the error", || {
        peer()["last_error"]
            .to_string()
            .contains("more than one router on up1 (fe80::a1, fe80::a2)")
    });

    // The edge's own link stays up throughout.
    switch.run("ip link set port1 down");
    assert_eq!(
        second.wait_for_route("edge", "198.51.100.10/32").path,
        "65001"
    );
    assert_eq!(peer()["address"], "fe80::a2%up1");

    switch.run("ip link set port1 up");
    first.host.run("ip address replace fe80::a1/64 dev eth0");
    felis
        .process
        .wait_for_log("neighbor tor stays as it was found, although there is more");
    assert_eq!(peer()["flaps"], 0);

    switch.run("ip link set port2 down");
    wait_eq(|| first.count("edge"), 1);
    assert_has(
        felis.cli("events").text,
        "another router has taken its place",
    );
}

#[test]
fn a_gateway_follows_the_default_route() {
    let site = Site::new();
    site.router.run("ip address add 192.0.2.9/24 dev eth0");
    let bird = site.bird_with(
        "local as 65000; neighbor 192.0.2.2 as 65001; passive;",
        "",
        "",
    );
    let felis = start(&site, &config("address = 'gateway'"));
    let peer = || felis.status()["peers"][0].clone();
    wait_eq(
        || peer()["last_error"].clone(),
        "this host has no IPv4 default route",
    );

    site.edge
        .run("ip route add default nexthop via 192.0.2.1 nexthop via 192.0.2.9");
    wait_until("the error", || {
        peer()["last_error"]
            .to_string()
            .contains("more than one gateway")
    });
    for gateway in ["192.0.2.1", "192.0.2.9"] {
        site.edge
            .run(&format!("ip route replace default via {gateway}"));
        wait_until("the session", || {
            site.edge
                .run("ss -tn state established")
                .contains(&format!("{gateway}:179"))
        });
        wait_eq(
            || (peer()["address"].clone(), bird.count("edge")),
            (gateway.into(), 1),
        );
    }
    wait_until("the filter", || site.edge.has_xdp("eth0"));
}

#[test]
fn a_link_local_gateway_keeps_its_interface() {
    let site = Site::new();
    site.router.run("ip address add fe80::1/64 dev eth0");
    site.edge.run("ip address add fe80::2/64 dev eth0");
    site.edge
        .run("ip -6 route add default via fe80::1 dev eth0");
    let bird = site.bird_with(
        "local as 65000; neighbor fe80::2 % 'eth0' as 65001;",
        "",
        "",
    );
    let felis = start(
        &site,
        &config("address = 'gateway6'\nlocal_address = 'fe80::2'"),
    );
    assert!(site.edge.has_xdp("eth0"));
    wait_eq(|| bird.count("edge"), 1);
    assert_eq!(felis.status()["peers"][0]["address"], "fe80::1%eth0");
}
