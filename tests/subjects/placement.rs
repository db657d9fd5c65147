//! The filter sits where the packets are.

use felis_lab::{Felis, Flow, Host, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, binary, start};

fn config() -> String {
    format!("{HEAD}{}", Site::constant_vip("web", "198.51.100.10"))
}

/// Such as `eth0 native`, for each interface that has the filter.
fn places(felis: &Felis) -> String {
    let status = felis.status();
    let attached = status["interfaces"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|link| link["attached"] == true);
    let places: Vec<_> = attached
        .map(|link| format!("{} {}", link["name"], link["mode"]))
        .collect();
    places.join(", ").replace('"', "")
}

fn run_all(host: &Host, lines: &[&str]) {
    for line in lines {
        host.run(&format!("ip {line}"));
    }
}

/// Moves the edge's address to a bridge over `eth0` and one more port. Returns what is on that.
fn bridge(site: &Site) -> Host {
    let guest = site.lab.host("guest");
    site.lab
        .cable((&site.edge, "aguest", ""), (&guest, "eth0", "192.0.2.9/24"));
    run_all(
        &site.edge,
        &[
            "link add br0 up type bridge",
            "address flush dev eth0",
            "link set aguest master br0",
            "link set eth0 master br0",
            "address add 192.0.2.2/24 dev br0",
        ],
    );
    guest
}

#[test]
fn attaches_to_bridge_port() {
    let site = Site::new();
    let _guest = bridge(&site);
    site.edge.run("ip address add 198.18.0.7/32 dev br0");
    site.service.fail("/wide");
    let felis = start(&site, &(config() + &Site::vip("wide", "198.18.0.0/24")));
    assert_eq!(places(&felis), "eth0 native");

    felis.wait_for_state("web", "announced");
    Flow::burst(&site.router, "198.51.100.10", 100, 22);
    wait_eq(|| felis.packets("web"), (100, 0));
    site.router.wait_for_port("198.18.0.7:80");
}

#[test]
fn falls_back_to_bridge() {
    let site = Site::new();
    let _guest = bridge(&site);
    site.router.run("ip address delete 192.0.2.1/24 dev eth0");
    let felis = start(&site, &config());

    assert_eq!(places(&felis), "br0 generic");
    site.router.run("ip address add 192.0.2.1/24 dev eth0");
    wait_eq(|| places(&felis), "eth0 native");
    assert!(!site.edge.has_xdp("br0"));
    drop(felis);

    let other = crate::interfaces::other_program();
    let id = felis_lab::frame::program_id(&*other.objects.program);
    wait_until("the port to be free", || {
        site.edge
            .try_run(&format!("bpftool net attach xdpdrv id {id} dev eth0"))
            .is_ok()
    });
    let felis = start(&site, &config());
    assert_eq!(places(&felis), "br0 generic");
    felis.cli("status").expect(
        0,
        "the device beneath refused: eth0 already has an XDP program",
    );
}

#[test]
fn management_link_is_no_uplink() {
    let site = Site::new();
    let office = site.lab.host("office");
    site.lab.cable(
        (&site.edge, "mgmt", "203.0.113.2/24 2001:db8:c::2/64"),
        (&office, "eth0", "203.0.113.1/24"),
    );
    run_all(
        &site.edge,
        &[
            "route add default via 203.0.113.1",
            "-6 route add default via 2001:db8:c::1",
        ],
    );
    let second =
        "[[bgp.neighbors]]\nname = 'v6'\naddress = '2001:db8::1'\npeer_asn = 1\nrequired = false\n";
    let _bird = site.bird();
    let felis = start(&site, &format!("vips = []\n{HEAD}{second}"));
    felis.wait_until_ready();

    site.edge.run("ip link set eth0 down");
    wait_eq(|| felis.status()["interfaces"][0]["up"].clone(), false);
    assert_eq!(places(&felis), "eth0 native");
    run_all(
        &site.edge,
        &["link set eth0 up", "address add 2001:db8::2/64 dev eth0"],
    );
    felis.wait_until_ready();
    assert!(!felis.cli("events").text.contains("mgmt"));
}

#[test]
fn an_interface_that_stood_in_at_boot_is_let_go() {
    let site = Site::new();
    run_all(
        &site.edge,
        &[
            "address flush dev eth0",
            "tuntap add tun0 mode tun",
            "link set tun0 up",
            "route add default dev tun0",
        ],
    );
    let _bird = site.bird();
    let felis = start(&site, &config());
    wait_eq(|| felis.status()["interfaces"][0]["name"].clone(), "tun0");

    site.edge.run("ip address add 192.0.2.2/24 dev eth0");
    felis.wait_until_ready();
    wait_eq(|| places(&felis), "eth0 native");
    assert_eq!(felis.status()["interfaces"].as_array().unwrap().len(), 1);
}

#[test]
fn tunnel_neighbor_gets_routes() {
    let site = Site::new();
    let tunnel = |host: &Host, own, far| {
        let line = format!(
            "socat UDP-DATAGRAM:192.0.2.{far}:700,bind=:700 \
             TUN:203.0.113.{own}/24,tun-name=tun0,iff-up,iff-no-pi"
        );
        let process = host.start("socat", &line);
        wait_until("the tunnel", || host.run("ip route").contains("tun0"));
        process
    };
    let _ends = [tunnel(&site.edge, 2, 1), tunnel(&site.router, 1, 2)];
    let bird = site.bird_with("local as 65000; neighbor 203.0.113.2 as 65001;", "", "");

    let felis = start(
        &site,
        &config().replace("address = '192.0.2.1'", "address = '203.0.113.1'"),
    );
    wait_eq(|| bird.count("edge"), 1);
    felis.wait_until_ready();
    felis.process.wait_for_log("a neighbor is behind tun0");
    felis.cli("status").expect(0, "unfiltered and uncounted");
    felis
        .cli("drain --wait")
        .expect(1, "the filter is not attached to tun0");
}

#[test]
fn kernel_features_are_probed() {
    let site = Site::new();
    Felis::configure(&site.edge, &config());
    let mut command = site.edge.line("setarch --uname-2.6");
    command
        .arg(binary())
        .args(["run", "--config", "felis.toml"]);
    let _felis = Felis::launch(&site.edge, binary(), command);
    assert_has(site.edge.run("ip -details link show eth0"), "felis_filter");
}

#[test]
fn pins_that_cannot_be_written_cost_only_the_pins() {
    let site = Site::new();
    site.edge.run("mkdir pins");
    site.edge.run("mount -t bpf -o ro bpf pins");
    let felis = start(&site, &config());
    felis.process.wait_for_log("running without pinned maps");
    assert_eq!(places(&felis), "eth0 native");
}
