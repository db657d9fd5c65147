//! Doubt delays a connection, and never ends it.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use felis_lab::{
    Connection, Connections, Felis, Fleet, FleetPlan, Flow, Rack, Signal, wait_eq, wait_until,
};
use socket2::{Domain, Socket, Type};

use super::{NONE, TAKEN, drain, undrain, unrelayed};
use crate::binary;

fn connect_from(fleet: &Fleet, port: u16) -> TcpStream {
    let server: SocketAddr = Fleet::endpoint(0, 80).parse().unwrap();
    let socket = fleet
        .client
        .enter(|| Socket::new(Domain::IPV4, Type::STREAM, None))
        .unwrap();
    socket.set_reuse_address(true).unwrap();
    socket
        .bind(&SocketAddr::from(([0; 4], port)).into())
        .unwrap();
    socket.connect(&server.into()).unwrap();
    socket.into()
}

/// Busy connections that the first node holds, and that the others relay.
fn relayed_to_first(fleet: &Fleet) -> Connections {
    let open = (0..).map(|nth| Connection::plain(&fleet.client, &Fleet::endpoint(nth, 80)));
    let open = open
        .filter(|connection| connection.holder == "node1")
        .take(20);
    let connections = Connections::keep_busy(open.collect());
    drain(fleet, 0);
    assert_eq!(connections.broken(), NONE);
    connections
}

#[test]
fn port_in_time_wait_elsewhere_is_reused() {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    let ports = 20_000..20_090;
    for port in ports.clone() {
        let mut stream = connect_from(&fleet, port);
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    assert!(
        fleet.nodes[0]
            .host
            .run("ss -Htn state time-wait")
            .lines()
            .count()
            > 10
    );

    drain(&fleet, 0);
    let open = ports.map(|port| Connection::over(connect_from(&fleet, port), |stream| stream));
    let open = open.collect();
    undrain(&fleet, 0);
    assert_eq!(Connections::keep_busy(open).broken(), NONE);
}

#[test]
fn drain_under_a_flood_of_strays() {
    let fleet = Fleet::start(binary(), FleetPlan::of(16));
    let connections = fleet.busy_connections(200);
    let router = &fleet.bird.host;
    router.run("ip route add 198.51.100.10 via 198.18.2.3 table 7");
    router.run("ip rule add from 203.0.113.77 table 7");
    let _strays = Flow::of_strays(
        &fleet.client,
        [203, 0, 113, 77].into(),
        [198, 51, 100, 10].into(),
        20_000,
    );
    wait_until("the budget to run out", || {
        fleet.nodes[1].metric(&unrelayed("budget")) > Some(20_000.0)
    });

    drain(&fleet, 0);
    assert_eq!(connections.broken(), NONE);
}

#[test]
fn dead_connection_is_reset_under_a_flood() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let connections = relayed_to_first(&fleet);
    let _strays = Flow::of_strays(
        &fleet.client,
        [203, 0, 113, 77].into(),
        [198, 51, 100, 10].into(),
        40_000,
    );
    wait_until("the budget to run out", || {
        fleet.metric(&unrelayed("budget")) > 0
    });
    fleet.nodes[0]
        .host
        .run("ss -K -t state established sport = :80");
    assert_eq!(connections.broken(), ["node1"; 20]);
}

#[test]
fn silent_holder_keeps_its_connections() {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    let mut open: Vec<_> = (0..60)
        .map(|nth| Connection::plain(&fleet.client, &Fleet::endpoint(nth, 80)))
        .collect();
    open.retain(|connection| connection.holder == "node1");
    drain(&fleet, 0);

    let router = &fleet.bird.host;
    router.load_rules(
        "table inet cut { chain c { type filter hook forward priority 0; oifname node1 drop; }; }",
    );
    let connections = Connections::keep_busy(open);
    wait_until("doubt", || fleet.metric(&unrelayed("doubt")) > 0);
    router.run("nft flush ruleset");
    assert_eq!(connections.broken(), NONE);
}

#[test]
fn filter_outlives_a_killed_daemon() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(3));
    let connections = relayed_to_first(&fleet);
    // Only the second node relays, until the router notices.
    let router = fleet.bird.host.clone();
    router.run("ip route add 198.51.100.10 via 198.18.2.3 table 7");
    router.run("ip rule add table 7");
    assert_eq!(connections.broken(), NONE);

    fleet.nodes[1].process.signal(Signal::KILL);
    fleet.nodes[1].process.wait();
    let received = || {
        fleet.nodes[1].host.link("eth0")["stats64"]["rx"]["packets"]
            .as_u64()
            .unwrap()
    };
    let before = received();
    wait_until("more packets", || received() > before + 50);
    router.run("ip rule delete table 7");
    assert_eq!(connections.broken(), NONE);
    wait_eq(|| fleet.nodes[1].host.has_xdp("eth0"), false);
}

#[test]
fn clean_stop_leaves_no_filter() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(2));
    let felis = &mut fleet.nodes[0];
    felis.process.signal(Signal::TERM);
    felis.process.wait();
    assert!(!felis.host.has_xdp("eth0"));
}

#[test]
fn change_of_mode_resets_nothing() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(2));
    let connections = relayed_to_first(&fleet);
    for mode in ["generic", "native", "generic"] {
        let felis = &mut fleet.nodes[1];
        Felis::configure(
            &felis.host,
            &format!("xdp.mode = '{mode}'{}", fleet.plan.file(2)),
        );
        felis.take_over();
        wait_eq(|| felis.status()["interfaces"][0]["mode"].clone(), mode);
        assert_eq!(connections.broken(), NONE);
    }
}

#[test]
fn client_without_icmp_uploads() {
    for over_ipv6 in [false, true] {
        let fleet = Fleet::start(
            binary(),
            FleetPlan {
                over_ipv6,
                ..FleetPlan::of(2)
            },
        );
        let _containers = fleet.start_containers();
        fleet.client.load_rules(
            "table inet t { chain c { type filter hook input priority 0; \
             icmp type destination-unreachable drop; icmpv6 type packet-too-big drop; }; }",
        );
        let open = (0..40).map(|nth| {
            Connection::plain(&fleet.client, &Fleet::endpoint(nth, [80, 8080][nth / 20]))
        });
        let connections = Connections::keep_busy(open.collect());
        drain(&fleet, 0);
        assert_eq!(connections.broken(), NONE);
        assert!(
            !fleet
                .client
                .run("ip route get 198.51.100.10")
                .contains("mtu")
        );
        assert!(fleet.metric(TAKEN) > 0);
    }
}

fn is_unreachable_by_first_uplink(felis: &Felis) -> bool {
    felis.status()["warnings"]
        .to_string()
        .contains("node 192.0.2.11: it cannot be reached by up1")
}

#[test]
fn cut_uplink_breaks_nothing() {
    let rack = Rack::new();
    let site = rack.site();
    // The routers reach each other's nodes.
    rack.lab.cable(
        (&rack.tors[0], "peer", "198.18.0.1/30"),
        (&rack.tors[1], "peer", "198.18.0.2/30"),
    );
    rack.tors[0].run("ip route add 192.0.2.0/24 via 198.18.0.2");

    let first = site.start(0, binary());
    rack.wait_for_next_hops(1);
    let open = (0..60).map(|_| Connection::plain(&rack.client, "198.51.100.10:80"));
    let connections = Connections::keep_busy(open.collect());
    let second = site.start(1, binary());
    rack.wait_for_next_hops(2);
    first.cli("drain").expect(0, "drained");
    rack.wait_for_next_hops(1);

    rack.set_cut(true);
    wait_eq(|| first.metric("felis_default_route_next_hops"), Some(2.0));
    assert_eq!(connections.broken(), NONE);
    assert!(!is_unreachable_by_first_uplink(&second));

    rack.tors[0].run("ip route delete 192.0.2.0/24");
    wait_eq(|| is_unreachable_by_first_uplink(&second), true);
    rack.set_cut(false);
    wait_eq(|| is_unreachable_by_first_uplink(&second), false);
    assert_eq!(connections.broken(), NONE);
}
