//! The order in which real routers prefer the nodes.

use felis_lab::{Bird, Felis, Frr, Host, Lab, Service, Site, wait_eq};

use crate::binary;

/// What each node is, from the one that should be preferred.
const PRIORITIES: [&str; 5] = ["normal", "lower", "drained", "failed", "failed_and_drained"];
/// Their addresses. A router that cannot tell two routes apart must not guess right.
const NODES: [&str; 5] = [
    "192.0.2.15",
    "192.0.2.14",
    "192.0.2.13",
    "192.0.2.12",
    "192.0.2.11",
];
const GRACEFUL_SHUTDOWN: &str =
    "filter { if (65535, 0) ~ bgp_community then bgp_local_pref = 0; accept; }";

fn start_node(
    lab: &Lab,
    router: &Host,
    priority: &str,
    address: &str,
    asn: u32,
) -> (Felis, Service) {
    let host = lab.host(priority);
    let port = address.replace("192.0.2.", "port");
    lab.cable(
        (&host, "eth0", &format!("{address}/24")),
        (router, &port, ""),
    );
    router.run(&format!("ip link set {port} master lan"));
    let service = Service::http(&host, 80);

    let policy = format!("lower_priority_file = '{}'", host.path("busy").display());
    let config = format!(
        "router = {{ asn = {asn}, router_id = '{address}' }}\n\
         bgp.neighbors = [{{ name = 'tor', address = '192.0.2.1', peer_asn = 65000 }}]\n{}",
        Site::vip_with("web", "198.51.100.10", "", &policy)
    );
    let felis = Felis::start(&host, binary(), &config);
    felis.wait_for_state("web", "announced");
    if priority == "lower" {
        host.write("busy", "");
    }
    if priority.contains("failed") {
        service.fail("/web");
        wait_eq(|| felis.vip("web")["health_name"].clone(), "unhealthy");
    }
    if priority.contains("drained") {
        felis.cli("drain").expect(0, "drained");
    }
    felis.wait_for_state(
        "web",
        if priority == "normal" {
            "announced"
        } else {
            "pessimized"
        },
    );
    (felis, service)
}

/// Stops the nodes one by one. The router must use the best that is left, and no other.
fn assert_order<T>(asn: u32, start_router: impl FnOnce(&Host) -> T) {
    let lab = Lab::new();
    let router = lab.host("router");
    router.run("ip link add lan up address 02:00:00:00:00:01 type bridge");
    router.run("ip address add 192.0.2.1/24 dev lan");
    let nodes = PRIORITIES
        .into_iter()
        .zip(NODES)
        .map(|(priority, address)| start_node(&lab, &router, priority, address, asn));
    let nodes: Vec<_> = nodes.collect();
    let _router = start_router(&router);
    for (felis, _) in &nodes {
        wait_eq(|| felis.metric("felis_bgp_routes_advertised"), Some(1.0));
    }

    let mut reported = Vec::new();
    for ((felis, _service), address) in nodes.into_iter().zip(NODES) {
        let next_hops = || {
            let route = router.run("ip route show 198.51.100.10");
            NODES
                .into_iter()
                .filter(|node| route.contains(node))
                .collect::<Vec<_>>()
        };
        wait_eq(next_hops, [address]);
        reported.push(felis.vip("web")["priority"].take());
    }
    assert_eq!(reported, PRIORITIES);
}

fn assert_order_at_bird(asn: u32, import: &str) {
    let sessions = NODES.map(|node| {
        format!("protocol bgp {{ local as 65000; neighbor {node} as {asn}; direct; passive; ipv4 {{ import {import}; export none; }}; }}")
    });
    let config = "router id 192.0.2.1; protocol device {} protocol kernel { ipv4 { export all; }; merge paths; }";
    assert_order(asn, |router| {
        Bird::start(router, &format!("{config} {}", sessions.concat()))
    });
}

#[test]
fn at_bird_without_policy() {
    assert_order_at_bird(65001, "all");
}

#[test]
fn at_bird_with_graceful_shutdown() {
    assert_order_at_bird(65001, GRACEFUL_SHUTDOWN);
}

#[test]
fn over_ibgp_without_policy() {
    assert_order_at_bird(65000, "all");
}

#[test]
fn over_ibgp_with_graceful_shutdown() {
    assert_order_at_bird(65000, GRACEFUL_SHUTDOWN);
}

#[test]
fn at_frr() {
    let sessions = NODES.map(|node| format!(" neighbor {node} remote-as 65001\n"));
    let config =
        "frr defaults datacenter\nrouter bgp 65000\n bgp bestpath as-path multipath-relax\n";
    assert_order(65001, |router| {
        Frr::start(router, &format!("{config}{}", sessions.concat()))
    });
}
