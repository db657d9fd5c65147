//! Relaying on bonds, and in each mode. `cargo xtask cards` has real bonds.

use felis_lab::{
    Fleet, FleetPlan, Host,
    frame::{ACK, TCP, frame, tcp_header},
    wait_eq,
};

use crate::{assert_has, binary};

const NONE: [&str; 0] = [];

fn on_one_link(nodes: usize) -> Fleet {
    let plan = FleetPlan {
        share_a_link: true,
        ..FleetPlan::of(nodes)
    };
    Fleet::start(binary(), plan)
}

/// Adds a second cable that carries the packets from odd ports, to the same MAC address. To a
/// native program that is what a bond is.
fn add_member(node: &Host, switch: &Host) {
    let (first, second) = (&node.name, format!("{}b", node.name));
    node.run(&format!(
        "ip link add eth1 address {} up type veth peer name {second} netns {}",
        node.link("eth0")["address"].as_str().unwrap(),
        switch.namespace().display()
    ));
    node.act_as_wire("eth1");
    switch.act_as_wire(&second);
    for line in [
        format!("ip link set {second} arp off up"),
        format!("tc qdisc add dev {first} clsact"),
        format!("tc qdisc add dev {second} clsact"),
        format!(
            "tc filter add dev {second} ingress u32 match u32 0 0 \
             action mirred ingress redirect dev {first}"
        ),
    ] {
        switch.run(&line);
    }
    for (protocol, header) in [("ip", "ip"), ("ipv6", "ip6")] {
        switch.run(&format!(
            "tc filter add dev {first} egress protocol {protocol} u32 match {header} sport 1 1 \
             action mirred egress redirect dev {second}"
        ));
    }
}

/// How many packets have reached the host, and were for another.
fn misdelivered(host: &Host) -> u64 {
    let counters = host.run("nstat --json --ignore --noupdate --zeros IpInAddrErrors");
    let counters: serde_json::Value = serde_json::from_str(&counters).unwrap();
    counters["kernel"]["IpInAddrErrors"].as_u64().unwrap()
}

#[test]
fn members_of_a_bond_are_one_link() {
    let mut fleet = on_one_link(6);
    for felis in &fleet.nodes {
        add_member(&felis.host, &fleet.bird.host);
    }
    fleet.restart_all(|file| format!("xdp.interfaces = ['eth0', 'eth1']\n{file}"));
    wait_eq(|| fleet.metric("felis_site_node_up"), 30);

    let connections = fleet.busy_connections(200);
    fleet.nodes[0].cli("drain --withdraw").expect(0, "drained");
    fleet.wait_for_routes_without(&[0]);
    assert_eq!(connections.broken(), NONE);
    for felis in &fleet.nodes {
        assert_eq!(misdelivered(&felis.host), 0, "at {}", felis.host.name);
    }
    let second_member = fleet.nodes[1].host.link("eth1");
    assert!(second_member["stats64"]["rx"]["packets"].as_u64() > Some(100));
}

/// Generic XDP gets the length wrong when a program trims a frame that has fragments.
#[test]
fn generic_mode_relays_with_the_linear_program() {
    let plan = FleetPlan {
        keys: "xdp.mode = 'generic'",
        ..FleetPlan::of(2)
    };
    let mut fleet = Fleet::start(binary(), plan);
    let felis = &mut fleet.nodes[0];
    let program = |host: &Host| host.run("ip -details link show eth0");
    assert_has(program(&felis.host), "felis_site_line");
    felis.take_over();
    assert_has(program(&felis.host), "felis_site_line");
}

/// Runs the attached program on a segment that has only its Ethernet header in the first buffer.
fn receive_split_segment(host: &Host) {
    let link = host.link("eth0");
    let vip = Fleet::ADDRESSES[0].parse().unwrap();
    host.write(
        "frame",
        frame(&[], vip, TCP, &tcp_header(4000, 80, ACK), 400),
    );
    // `struct xdp_md`, with `data_end` and `ingress_ifindex`.
    let index = u32::try_from(link["ifindex"].as_u64().unwrap()).unwrap();
    host.write(
        "context",
        [0, 14, 0, index, 0, 0].map(u32::to_ne_bytes).concat(),
    );
    let program = &link["xdp"]["prog"]["id"];
    host.run(&format!(
        "bpftool prog run id {program} data_in frame ctx_in context"
    ));
}

#[test]
fn driver_that_splits_headers_gets_generic_mode() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(2));
    let connections = fleet.busy_connections(20);
    let felis = &mut fleet.nodes[0];
    receive_split_segment(&felis.host);
    wait_eq(
        || felis.status()["interfaces"][0]["mode"].clone(),
        "generic",
    );
    felis.take_over();
    felis.cli("status").expect(
        0,
        "generic  up    in native mode its driver puts headers beyond",
    );

    felis.cli("drain --withdraw").expect(0, "drained");
    fleet.wait_for_routes_without(&[0]);
    assert_eq!(connections.broken(), NONE);
    assert!(fleet.metric("felis_vip_relayed_packets_total") > 0);
}

#[test]
fn native_mode_that_cannot_relay_is_named() {
    let plan = FleetPlan {
        keys: "xdp.mode = 'native'",
        ..FleetPlan::of(2)
    };
    let fleet = Fleet::start(binary(), plan);
    let felis = &fleet.nodes[0];
    receive_split_segment(&felis.host);
    wait_eq(
        || felis.status()["interfaces"][0]["problem"].is_string(),
        true,
    );
    assert_has(
        &felis.status()["warnings"],
        "set xdp.mode to auto, or lower the MTU",
    );
}
