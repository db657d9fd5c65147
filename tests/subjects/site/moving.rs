//! Connections that the router moves from node to node.

use felis_lab::{Connection, Connections, Fleet, FleetPlan, Rack, Signal, wait_eq, wait_until};

use super::{NONE, TAKEN, unrelayed};
use crate::{assert_has, binary, tls};

fn roll_and_then_kill(plan: FleetPlan) {
    let mut fleet = Fleet::start(binary(), plan);
    // A client that only waits for a reply when its node dies sends nothing else that could be reset.
    for (key, value) in [("time", "2"), ("intvl", "1"), ("probes", "100")] {
        fleet
            .client
            .sysctl(&format!("ipv4/tcp_keepalive_{key}"), value);
    }
    let open = tls::connections(&fleet.client, 1000);
    let on_first = open
        .iter()
        .filter(|connection| connection.holder == "node1")
        .count();
    let connections = Connections::keep_busy(open);

    for (position, felis) in fleet.nodes.iter().enumerate() {
        felis
            .cli(["drain", "drain --withdraw"][position % 2])
            .expect(0, "drained");
        fleet.wait_for_routes_without(&[position]);
        assert_eq!(connections.broken(), NONE);
        assert!(felis.metric(TAKEN).unwrap() > 100.0);

        felis.cli("undrain").expect(0, "undrained");
        fleet.wait_for_routes_without(&[]);
        assert_eq!(connections.broken(), NONE);
    }
    assert!(fleet.metric(&unrelayed("too_big")) > 0);
    assert_eq!(fleet.metric(&unrelayed("budget")), 0);
    fleet.nodes[0]
        .cli("status")
        .expect(0, "is 1500, so the client of a moved connection");

    let mut dead = fleet.nodes.remove(0);
    dead.process.signal(Signal::KILL);
    dead.process.wait();
    dead.host.run("ip link set eth0 down");
    fleet.wait_for_routes_without(&[0]);
    assert_eq!(connections.broken(), vec!["node1"; on_first]);
}

#[test]
fn connections_survive_rolling_drain() {
    roll_and_then_kill(FleetPlan::of(3));
}

#[test]
fn connections_survive_rolling_drain_over_ipv6_in_generic_mode() {
    roll_and_then_kill(FleetPlan {
        over_ipv6: true,
        keys: "xdp.mode = 'generic'",
        ..FleetPlan::of(5)
    });
}

#[test]
fn connections_survive_site_changes() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(3));
    let connections = fleet.busy_connections(60);
    fleet.nodes[0].cli("drain --withdraw").expect(0, "drained");
    fleet.wait_for_routes_without(&[0]);
    assert_eq!(connections.broken(), NONE);

    for (number, felis) in (1..).zip(&fleet.nodes) {
        let more = felis_lab::Site::constant_vip("another", "198.51.100.9");
        assert_eq!(
            felis.reload(&(fleet.plan.file(number) + &more))["outcome"],
            "applied"
        );
    }

    // The absent node comes first, and so renumbers the others.
    let old = format!("'{}'", Fleet::KEY);
    let new = "'the key that comes after it'";
    for keys in [format!("{old}, {new}"), format!("{new}, {old}"), new.into()] {
        let before = fleet.metric(TAKEN);
        fleet.restart_all(|file| {
            file.replace(&old, &keys)
                .replace("nodes = [", "nodes = ['198.18.0.9', ")
        });
        assert!(fleet.metric(TAKEN) >= before);
        assert_eq!(connections.broken(), NONE);
    }

    assert_has(
        &fleet.nodes[0].reload(&fleet.plan.file(1))["error"],
        "site changed",
    );
}

#[test]
fn an_error_about_the_way_back_finds_the_holder() {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    let connections = fleet.busy_connections(60);
    // Linux would hash its errors by the packet that they quote. Here they all go to the first
    // node.
    for line in [
        "ip route add 198.51.100.10 via 198.18.1.2 table 7",
        "ip route add 2001:db8:f::10 via 2001:db8:a:1::2 table 7",
        "ip -4 rule add iif lo table 7",
        "ip -6 rule add iif lo table 7",
        "ip route add 203.0.113.2 dev client mtu lock 1300",
        "ip route add 2001:db8:c::2 dev client mtu lock 1300",
    ] {
        fleet.bird.host.run(line);
    }
    assert_eq!(connections.broken(), NONE);
    assert!(fleet.metric(TAKEN) > 0);
    for felis in &fleet.nodes {
        for client in ["203.0.113.2", "2001:db8:c::2"] {
            assert_has(
                felis.host.run(&format!("ip route get {client}")),
                "mtu 1300",
            );
        }
    }
}

#[test]
fn syn_cookies_need_no_search() {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    for felis in &fleet.nodes {
        felis.host.sysctl("ipv4/tcp_syncookies", "2");
        felis.host.write(
            "nat.nft",
            "table inet t { chain c { type nat hook prerouting priority -100; tcp dport 8080 \
             redirect to :80; }; }",
        );
        felis.host.run("nft -f nat.nft");
    }
    let open = (0..40)
        .map(|nth| Connection::plain(&fleet.client, &Fleet::endpoint(nth, [80, 8080][nth / 20])));
    assert_eq!(Connections::keep_busy(open.collect()).broken(), NONE);
    assert_eq!(fleet.metric(&unrelayed("unclaimed")), 0);
    assert_eq!(fleet.metric(TAKEN) + fleet.metric(&unrelayed("too_big")), 0);
}

#[test]
fn shared_link_skips_router() {
    let fleet = Fleet::start(
        binary(),
        FleetPlan {
            share_a_link: true,
            ..FleetPlan::of(3)
        },
    );
    let router = &fleet.bird.host;
    router.write(
        "no.nft",
        "table inet t { chain c { type filter hook forward priority 0; \
         iif lan oif lan ip ttl 63 drop; }; }",
    );
    router.run("nft -f no.nft");
    for felis in &fleet.nodes {
        router.run(&format!("ip link set {} mtu 1600", felis.host.name));
        felis.host.run("ip link set eth0 mtu 1600");
    }
    for felis in &fleet.nodes {
        wait_until("the larger MTU", || {
            felis.status()["site"]["mtu_notice"].is_null()
        });
    }

    let connections = fleet.busy_connections(60);
    fleet.nodes[2].cli("drain --withdraw").expect(0, "drained");
    fleet.wait_for_routes_without(&[2]);
    assert_eq!(connections.broken(), NONE);
    assert!(fleet.metric(TAKEN) > 0);
    assert_eq!(fleet.metric(&unrelayed("too_big")), 0);

    // It still serves those, and takes no new one.
    router.run("ip route add 198.51.100.10 via 198.18.99.4 table 7");
    router.run("ip rule add iif lo table 7");
    wait_eq(|| fleet.nodes[2].vip("web")["dropping"].clone(), true);
    assert!(router.try_run("curl -m 1 198.51.100.10").is_err());
    assert!(fleet.nodes[2].packets("web").1 > 0);
}

#[test]
fn starting_node_breaks_nothing() {
    let rack = Rack::new();
    let site = rack.site();
    let first = site.start(0, binary());
    rack.wait_for_next_hops(1);
    let open = (0..60).map(|_| Connection::plain(&rack.client, "198.51.100.10:80"));
    let connections = Connections::keep_busy(open.collect());

    let _second = site.start(1, binary());
    rack.wait_for_next_hops(2);
    assert_eq!(connections.broken(), NONE);
    assert!(first.metric(TAKEN).unwrap() > 0.0);

    first.cli("drain").expect(0, "drained");
    rack.wait_for_next_hops(1);
    assert_eq!(connections.broken(), NONE);
}
