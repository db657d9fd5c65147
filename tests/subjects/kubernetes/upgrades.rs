//! `helm upgrade` and `helm rollback`.

use felis_lab::{Signal, wait_eq, wait_for, wait_until};
use serde_json::{Value, json};

use super::{
    chart::Pod,
    cluster::{Cluster, Stack},
    workload::Workload,
};
use crate::assert_has;

const WEB: &str = "198.51.100.1/32";

/// Installs the chart, and returns once every node announces `shop/web`.
fn serve_web(cluster: &Cluster, values: &Value) -> Workload {
    let check = "check: { type: http, interval: 1s, timeout: 990ms, fall: 10 }";
    let annotations = json!({ "felis/vip": check });
    cluster
        .plane
        .add_service("shop/web", &annotations, &Value::Null);
    let web = cluster.add_workload("web", 0);
    cluster.deploy(values);
    wait_eq(|| cluster.routes(WEB), [1, 1, 1]);
    web
}

#[test]
#[ignore = "`cargo xtask kube` runs it"]
fn bad_upgrade_stops_at_one_node() {
    let cluster = Cluster::new(3, Stack::Dual);
    let values = cluster.values();
    let _web = serve_web(&cluster, &values);
    let pods = cluster.pods("node");
    let with = |pointer: &str, value: Value| {
        let mut values = values.clone();
        *values.pointer_mut(pointer).unwrap() = value;
        values
    };

    let refused = with("/config/bgp/shutdown_wait", json!("soon"));
    cluster.helm(&refused, "").expect(1, "shutdown_wait: soon");
    assert_eq!(cluster.pods("node"), pods);

    let wrong_asn = with("/config/bgp/neighbors/0/peer_asn", json!(65009));
    let history = cluster.bgp_history();
    let stalled = upgrade_until_stalled(&cluster, &pods, &wrong_asn, "tor is not established");
    for (node, (before, after)) in
        (cluster.nodes.iter()).zip(history.iter().zip(cluster.bgp_history()))
    {
        assert_eq!(*before == after, node.host.name != stalled.node);
    }
    cluster.plane.run("helm rollback felis 1 --namespace felis");
    wait_eq(|| cluster.routes(WEB), [1, 1, 1]);
    wait_eq(|| cluster.pods("node"), pods.clone());
    let old = pods.iter().find(|pod| pod.node == stalled.node).unwrap();
    assert_has(cluster.log(old), "standing by");

    // One mistake is mended, and another made.
    upgrade_until_stalled(&cluster, &pods, &wrong_asn, "tor is not established");
    let mut wrong_pools = with("/config/kubernetes/pools/0", json!("198.51.10.0/28"));
    let reason = "announced shop/web (198.51.100.1/32)";
    upgrade_until_stalled(&cluster, &pods, &wrong_pools, reason);
    assert_eq!(cluster.plane.addresses("shop/web"), ["198.51.100.1"]);
    wrong_pools["node"] = json!({ "force": true });
    cluster.deploy(&wrong_pools);
    assert_eq!(cluster.routes(WEB), [0, 0, 0]);
}

/// Returns the new pod, once the kubelet has asked it often enough for a roll-out to have gone on.
fn upgrade_until_stalled(cluster: &Cluster, old: &[Pod], values: &Value, reason: &str) -> Pod {
    let before = cluster.pods("node");
    cluster.helm(values, "").expect(0, "");
    let new = wait_for("a new pod", || {
        let mut pods = cluster.pods("node").into_iter();
        pods.find(|pod| !pod.node.is_empty() && !before.contains(pod))
    });
    let events = format!(
        "/api/v1/namespaces/felis/events?fieldSelector=involvedObject.name={}",
        new.name
    );
    wait_until("three probes that give the reason", || {
        let events = cluster.plane.get(&events);
        let events = events["items"].as_array().unwrap().iter();
        let with_reason = events.filter(|event| event["message"].to_string().contains(reason));
        with_reason
            .filter_map(|event| event["count"].as_u64())
            .sum::<u64>()
            >= 3
    });

    let mut pods = cluster.pods("node");
    pods.retain(|pod| pod.name != new.name);
    assert_eq!(pods, old);
    let nodes = cluster.nodes.iter();
    let routes = nodes.map(|node| usize::from(node.host.name != new.node));
    wait_eq(|| cluster.routes(WEB), routes.collect::<Vec<_>>());
    assert!(cluster.ask("198.51.100.1:80").is_some());
    new
}

#[test]
#[ignore = "`cargo xtask kube` runs it"]
fn upgrade_with_a_router_down() {
    let cluster = Cluster::new(3, Stack::Dual);
    let second = cluster.add_router();
    let mut values = cluster.values();
    let neighbors = values["config"]["bgp"]["neighbors"].as_array_mut().unwrap();
    neighbors.push(json!({ "name": "tor2", "address": "192.0.2.9", "peer_asn": 65000 }));
    let _web = serve_web(&cluster, &values);
    second.wait_for_route("three", WEB);
    drop(second);
    wait_until("felis to miss the router", || {
        cluster.cli(2, "healthcheck").text.contains("tor2")
    });

    let history = cluster.bgp_history();
    values["config"]["logging"] = json!({ "format": "json" });
    cluster.deploy(&values);
    assert_eq!(cluster.bgp_history(), history);
    for node in &cluster.nodes {
        assert_eq!(node.status()["take_overs"], 1);
    }

    old_container_keeps_its_file(&cluster, values);
}

fn old_container_keeps_its_file(cluster: &Cluster, mut values: Value) {
    // An upgrade whose pods cannot be made, and then one that is refused.
    values["config"]["bgp"]["neighbors"][0]["peer_asn"] = json!(65009);
    values["node"] = json!({ "priorityClassName": "none-such" });
    cluster.helm(&values, "").expect(0, "");
    values["config"]["bgp"]["holdtime"] = json!("9s");
    cluster
        .helm(&values, "")
        .expect(1, "unknown key `holdtime`");

    cluster.nodes[1].signal("felis run", Signal::KILL);
    wait_eq(|| cluster.pod_on(1).restarts, 1);
    wait_eq(|| cluster.nodes[1].status()["take_overs"].clone(), 0);
    wait_eq(|| cluster.routes(WEB), [1, 1, 1]);
}
