//! Hosts as they are: odd interfaces, and ones that come and go.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use felis_lab::{Felis, Flow, Signal, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, binary, refusal, start};

#[test]
fn bad_interface_stops_start_up() {
    let site = Site::new();
    site.edge.run("ip tuntap add tun0 mode tun");
    site.edge.run("ip link add br0 type bridge");
    let on = |xdp: &str| refusal(&site.edge, &format!("vips = []\n{xdp}\n{HEAD}"));
    on("xdp.interfaces = ['eth9']").expect(1, "there is no interface eth9");
    on("xdp.interfaces = ['eth0', 'tun0']").expect(1, "tun0 has no Ethernet header");
    on("xdp.interfaces = ['br0']\nxdp.mode = 'native'").expect(
        1,
        "cannot attach to br0 in native mode: the kernel says: Underlying driver does not",
    );
    assert!(!site.edge.has_xdp("eth0"));
}

pub fn other_program() -> felis::dataplane::xdp::Filter {
    let options = felis::dataplane::xdp::Options {
        max_prefixes: 1,
        exempt: [].into(),
        debug: false,
        multi_buffer: false,
        is_successor: false,
        relay: None,
    };
    felis::dataplane::xdp::Filter::load(options).unwrap()
}

#[test]
fn someone_elses_program_is_never_replaced() {
    let site = Site::new();
    let other = other_program();
    let id = felis_lab::frame::program_id(&*other.objects.program);
    for kind in ["xdpdrv", "xdpgeneric"] {
        site.edge
            .run(&format!("bpftool net attach {kind} id {id} dev eth0"));
        refusal(
            &site.edge,
            &format!("vips = []\nxdp.interfaces = ['eth0']\n{HEAD}"),
        )
        .expect(1, "eth0 already has an XDP program");
        assert_has(site.edge.run("ip -details link show eth0"), "felis_linear");
        site.edge
            .run(&format!("bpftool net detach {kind} dev eth0"));
    }
}

#[test]
fn auto_mode_falls_back() {
    let site = Site::new();
    site.edge.run("ip link add br0 type bridge");
    let felis = start(
        &site,
        &format!("vips = []\nxdp.interfaces = ['br0', 'eth0']\n{HEAD}"),
    );
    assert_eq!(
        felis.metric(r#"felis_xdp_attached{interface="br0",mode="generic"}"#),
        Some(1.0)
    );
    assert_eq!(
        felis.metric(r#"felis_xdp_attached{interface="eth0",mode="native"}"#),
        Some(1.0)
    );
    felis
        .process
        .wait_for_log("does not support XDP in native mode");
}

#[test]
fn drivers_own_reason_is_given() {
    let site = Site::new();
    site.edge
        .run("ip link add eth1 numrxqueues 1 numtxqueues 4 type veth peer name eth2 numtxqueues 4");
    let config = format!("vips = []\nxdp.interfaces = ['eth1']\nxdp.mode = 'native'\n{HEAD}");
    refusal(&site.edge, &config).expect(1, "veth: XDP expects number of rx queues");
}

#[test]
fn segments_are_not_merged_beneath_generic_mode() {
    let site = Site::new();
    for line in [
        "ip address flush dev eth0",
        "ip link add br0 up type bridge",
        "ip link set eth0 master br0",
        "ip address add 192.0.2.2/24 dev br0",
        "ethtool -K eth0 gro on",
    ] {
        site.edge.run(line);
    }
    // The segments of one write then leave together, as they do from a card.
    site.router.run("ethtool -K eth0 tso off gso on");
    let vip = Site::constant_vip("web", "198.51.100.10");
    let config = format!("xdp.interfaces = ['br0']\n{HEAD}{vip}manage_address = true\n");
    let mut felis = start(&site, &config);
    felis.wait_for_state("web", "announced");
    felis.take_over();

    let listener = felis_lab::listen(&site.edge, 9000);
    let mut upload = site
        .router
        .enter(|| TcpStream::connect("198.51.100.10:9000"))
        .unwrap();
    let (mut download, _) = listener.accept().unwrap();
    for _ in 0..20 {
        upload.write_all(&[0; 14_480]).unwrap();
        download.read_exact(&mut [0; 14_480]).unwrap();
    }
    assert!(felis.packets("web").0 >= 200, "{:?}", felis.packets("web"));

    felis.process.signal(Signal::TERM);
    felis.process.wait();
    assert_has(
        site.edge.run("ethtool -k eth0"),
        "generic-receive-offload: on",
    );
}

#[test]
fn late_interface_gets_filter() {
    let lab = felis_lab::Lab::new();
    let edge = lab.host("edge");
    let router = lab.host("router");
    let felis = Felis::start(
        &edge,
        binary(),
        &format!(
            "{HEAD}required = false\n{}",
            Site::vip("web", "198.51.100.10")
        ),
    );
    felis
        .process
        .wait_for_log("no interface leads to a neighbor");

    let drops_one_more = || {
        wait_eq(
            || {
                felis.status()["interfaces"][0]
                    .clone()
                    .to_string()
                    .contains(r#""up":true"#)
            },
            true,
        );
        felis.wait_until_ready();
        router.run("ip route replace 198.51.100.0/24 via 192.0.2.2");
        let before = felis.packets("web").1;
        Flow::burst(&router, "198.51.100.10", 1, 22);
        wait_eq(|| felis.packets("web").1, before + 1);
    };

    for _ in 0..2 {
        lab.cable(
            (&edge, "eth0", "192.0.2.2/24"),
            (&router, "eth0", "192.0.2.1/24"),
        );
        drops_one_more();
        edge.run("ip link set eth0 down");
        wait_eq(|| felis.status()["interfaces"][0]["up"].clone(), false);
        edge.run("ip link set eth0 up");
        wait_until("the carrier", || {
            router.run("ip link show eth0").contains("state UP")
        });
        drops_one_more();
        edge.run("ip link delete eth0");
        wait_eq(
            || felis.http("GET /readyz").body,
            "the filter is not attached to eth0: there is no such interface\n",
        );
    }
}

#[test]
fn occupied_uplink_is_filtered_once_free() {
    let site = Site::new();
    let bird = site.bird();
    let other = other_program();
    let id = felis_lab::frame::program_id(&*other.objects.program);
    site.edge
        .run(&format!("bpftool net attach xdpdrv id {id} dev eth0"));

    let felis = start(
        &site,
        &format!("{HEAD}{}", Site::constant_vip("web", "198.51.100.10")),
    );
    bird.wait_for_route("edge", "198.51.100.10/32");
    felis.wait_until_ready();
    felis.cli("status").expect(
        0,
        "eth0 has another XDP program: traffic through it is unfiltered",
    );
    assert_eq!(site.edge.link("eth0")["xdp"]["prog"]["id"].to_string(), id);

    site.edge.run("bpftool net detach xdpdrv dev eth0");
    wait_eq(|| felis.status()["interfaces"][0]["attached"].clone(), true);
    Flow::burst(&site.router, "198.51.100.10", 3, 22);
    wait_eq(|| felis.packets("web"), (3, 0));
    assert_eq!(felis.status()["warnings"].to_string(), "[]");
}
