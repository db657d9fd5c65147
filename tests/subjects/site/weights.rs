//! Weights, at real routers.

use std::{fmt::Write, time::Duration};

use felis_lab::{
    Connection, Felis, Fleet, FleetPlan, Flow, Frr, Signal, documented, wait_eq, wait_until,
};
use serde_json::{Value, json};

use super::{NONE, TAKEN, view, wait_for_warning};
use crate::binary;

fn file(fleet: &Fleet, number: usize, weight: u32) -> String {
    format!(
        "{}policy.announce.weight = {weight}\n",
        fleet.plan.file(number)
    )
}

fn weighted_fleet() -> Fleet {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    for (position, weight) in [100, 100, 200].into_iter().enumerate() {
        let reload = fleet.nodes[position].reload(&file(&fleet, position + 1, weight));
        assert_eq!(reload["outcome"], "applied");
    }
    fleet
}

fn replace_bird_with_frr(fleet: &mut Fleet) -> Frr {
    fleet.bird.process.signal(Signal::TERM);
    fleet.bird.process.wait();
    let mut config =
        "frr defaults datacenter\nrouter bgp 65000\n bgp router-id 203.0.113.1\n".to_owned();
    for number in 1..=fleet.plan.nodes {
        let node = fleet.plan.address(number);
        writeln!(
            config,
            " neighbor {node} remote-as 65001\n address-family ipv6 unicast\n  neighbor {node} activate\n exit-address-family"
        )
        .unwrap();
    }
    Frr::start(&fleet.bird.host, &config)
}

/// Waits until the router's kernel has these weights for both families, in the order of the nodes.
#[track_caller]
fn wait_for_weights(fleet: &Fleet, expected: [u64; 3]) {
    let weights = |(family, address)| {
        let routes = fleet
            .bird
            .host
            .run(&format!("ip -json {family} route show {address}"));
        let routes: Value = serde_json::from_str(&routes).unwrap();
        let hops = routes[0]["nexthops"]
            .as_array()
            .cloned()
            .unwrap_or_default();
        [1, 2, 3].map(|number| {
            let hop = hops
                .iter()
                .find(|hop| hop["dev"] == format!("node{number}"));
            hop.and_then(|hop| hop["weight"].as_u64()).unwrap_or(0)
        })
    };
    let [ipv4, ipv6] = Fleet::ADDRESSES;
    wait_eq(|| [("-4", ipv4), ("-6", ipv6)].map(weights), [expected; 2]);
}

#[test]
fn frr_shares_by_weight() {
    const CONNECTIONS: usize = 6000;
    let mut fleet = weighted_fleet();
    let _frr = replace_bird_with_frr(&mut fleet);
    wait_for_weights(&fleet, [25, 25, 50]);

    let holders: Vec<_> = (0..CONNECTIONS)
        .map(|nth| Connection::plain(&fleet.client, &Fleet::endpoint(nth, 80)).holder)
        .collect();
    for (name, quarters) in [("node1", 1), ("node2", 1), ("node3", 2)] {
        let (got, due) = (
            holders.iter().filter(|holder| *holder == name).count(),
            CONNECTIONS * quarters / 4,
        );
        println!("{name}: {got} of {CONNECTIONS}");
        assert!(got.abs_diff(due) <= due / 10, "{name} has got {got}");
    }
}

#[test]
fn changes_of_weight_break_nothing() {
    let mut fleet = weighted_fleet();
    let _frr = replace_bird_with_frr(&mut fleet);
    wait_for_weights(&fleet, [25, 25, 50]);
    let connections = fleet.busy_connections(1000);
    let large = &fleet.nodes[2];
    large.reload(&(file(&fleet, 3, 200) + "policy.ramp_up = '20s'"));

    large.cli("drain").expect(0, "drained");
    wait_for_weights(&fleet, [50, 50, 0]);
    large.cli("undrain").expect(0, "undrained");
    for weights in [
        [45, 45, 9],
        [40, 40, 20],
        [33, 33, 33],
        [28, 28, 42],
        [25, 25, 50],
    ] {
        wait_for_weights(&fleet, weights);
    }
    assert_eq!(connections.broken(), NONE);

    large
        .cli("weight 25%")
        .expect(0, "scaled the weights of the node to 25%");
    wait_for_weights(&fleet, [40, 40, 20]);
    assert_eq!(connections.broken(), NONE);
    assert!(fleet.metric(TAKEN) > 0);
}

#[test]
fn bird_weighs_with_the_manuals_filter() {
    let fleet = weighted_fleet();
    let router = &fleet.bird.host;
    let config = std::fs::read_to_string(router.path("bird.conf")).unwrap();
    let config = config.replace("import all", "import filter { weigh(); accept; }");
    router.write("bird.conf", documented("bird weights") + &config);
    crate::assert_has(fleet.bird.ask("configure"), "econfigur");
    wait_for_weights(&fleet, [100, 100, 200]);
    fleet.nodes[0].cli("weight 30% web").expect(0, "scaled");
    wait_for_weights(&fleet, [25, 100, 200]);
}

#[test]
fn ignored_weights_are_named() {
    let fleet = weighted_fleet();
    let felis = &fleet.nodes[0];
    fleet.nodes[2].reload(&file(&fleet, 3, 2000));
    let _traffic = Flow::start(
        &fleet.client,
        Fleet::ADDRESSES[0],
        Duration::from_micros(200),
    );
    wait_for_warning(felis, "far from the weights, as when a router ignores them");

    fleet.nodes[1].reload(&fleet.plan.file(2));
    wait_for_warning(felis, "no weight is sent by node2");
    assert_eq!(view(felis)["vips"][0]["nodes"][2]["weight"], json!(2000.0));
}

#[test]
fn weight_is_kept_like_a_drain() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(2));
    let weighted = file(&fleet, 1, 200);
    let felis = &mut fleet.nodes[0];
    let weight = |felis: &Felis| felis.metric("felis_vip_weight{");
    felis
        .cli("weight 50%")
        .expect(1, "no VIP has a weight to scale");
    for wrong in ["0%", "101%", "50", "half"] {
        felis
            .cli(&format!("weight {wrong}"))
            .expect(2, "from 1% to 100%");
    }

    felis.reload(&weighted);
    felis.cli("weight 50%").expect(0, "scaled");
    felis
        .cli("weight 75% web")
        .expect(0, "the whole node is still at 50%");
    felis
        .cli("weight 50% wbe")
        .expect(1, "there is no VIP named `wbe`");
    felis
        .cli("status")
        .expect(0, "`felis weight` keeps it at 50%");
    wait_until("the route", || {
        felis.cli("routes").text.contains("weight=100")
    });

    let updates = fleet.bird.changes("node1");
    felis.take_over();
    assert_eq!(weight(felis), Some(100.0));
    felis.reload(&weighted.replace("'web'", "'www'"));
    assert_eq!(fleet.bird.changes("node1"), updates);

    felis.process.signal(Signal::KILL);
    felis.process.wait();
    let felis = Felis::start(&felis.host, binary(), &weighted.replace("'web'", "'www'"));
    wait_eq(|| weight(&felis), Some(100.0));
    felis
        .cli("weight 100%")
        .expect(0, "still lower, by name: www at 75%");
    assert_eq!(weight(&felis), Some(150.0));
    felis.cli("events").expect(0, "node weight at 100%");
}

#[test]
fn ramp_survives_a_take_over() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(2));
    let ramped = file(&fleet, 1, 200) + "policy.ramp_up = '1h'";
    let felis = &mut fleet.nodes[0];
    felis.reload(&ramped);
    assert_eq!(felis.vip("web")["weight"], json!(200.0));
    felis.cli("drain --force").expect(0, "drained");
    felis.cli("undrain --wait").expect(0, "announced");
    felis.take_over();
    let web = felis.vip("web");
    assert_eq!(
        (&web["weight"], &web["notes"]),
        (&json!(20.0), &json!(["ramping up, now at 10%"]))
    );
}

/// `cut` and `mend` end and restore the first node's session. The second node's ramp is the clock.
fn assert_ramp_waits(cut: impl Fn(&Fleet), mend: impl Fn(&Fleet)) {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let ramped = |number| file(&fleet, number, 200) + "policy.ramp_up = '2s'";
    cut(&fleet);
    wait_eq(|| fleet.nodes[0].metric("felis_bgp_session_up{"), Some(0.0));
    for (position, felis) in fleet.nodes.iter().enumerate() {
        felis.reload(&ramped(position + 1));
        felis.cli("drain --force").expect(0, "drained");
        felis.cli("undrain").expect(0, "undrained");
    }

    let weights = || [0, 1].map(|position| fleet.nodes[position].metric("felis_vip_weight{"));
    wait_eq(weights, [Some(20.0), Some(200.0)]);
    mend(&fleet);
    wait_eq(weights, [Some(200.0); 2]);
}

#[test]
fn ramp_waits_for_a_session() {
    assert_ramp_waits(
        |fleet| drop(fleet.bird.ask("disable node1")),
        |fleet| drop(fleet.bird.ask("enable node1")),
    );
}

#[test]
fn ramp_waits_for_a_link() {
    assert_ramp_waits(
        |fleet| drop(fleet.nodes[0].host.run("ip link set eth0 down")),
        |fleet| drop(fleet.nodes[0].host.run("ip link set eth0 up")),
    );
}
