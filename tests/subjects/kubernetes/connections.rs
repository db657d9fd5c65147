//! `kubernetes.keep_connections`, in a site that follows the Nodes.

use std::collections::BTreeSet;

use felis_lab::{Connection, Connections, Fleet, Host, Process, nginx, wait_eq, wait_until};
use serde_json::{Value, json};

use super::cluster::{Cluster, Stack, get};
use crate::assert_has;

/// Each Service's name, traffic policy and addresses.
const SERVICES: [(&str, &str, [&str; 2]); 2] = [
    ("anywhere", "Cluster", ["198.51.100.1", "2001:db8:f::1"]),
    ("local", "Local", ["198.51.100.2", "2001:db8:f::2"]),
];
const NONE: [&str; 0] = [];
const DRAINED: usize = 7;

#[test]
#[ignore = "`cargo xtask kube` runs it"]
fn connections_survive_changing_nodes() {
    let mut cluster = Cluster::new(3, Stack::Dual);
    let mut values = cluster.values();
    values["config"]["kubernetes"]["keep_connections"] = json!(true);
    for (name, policy, addresses) in SERVICES {
        let spec = json!({
            "selector": { "app": "web" },
            "externalTrafficPolicy": policy,
            "ipFamilyPolicy": "RequireDualStack",
        });
        let annotations = json!({ "felis/addresses": addresses.join(",") });
        cluster
            .plane
            .add_service(&format!("shop/{name}"), &annotations, &spec);
    }
    let mut pods: Vec<_> = (0..3).map(|node| serve(&cluster, node)).collect();
    cluster.deploy(&values);
    wait_for_site(&cluster);

    let connections = connect(&cluster);
    for node in 0..3 {
        let name = &cluster.nodes[node].host.name;
        cluster.plane.run(&format!("kubectl cordon {name}"));
        wait_for_routes(&cluster, Some(node));
        assert_eq!(connections.broken(), NONE, "with {name} cordoned");
        cluster.plane.run(&format!("kubectl uncordon {name}"));
        wait_for_routes(&cluster, None);
        assert_eq!(connections.broken(), NONE, "with {name} back");
    }

    let daemons = cluster.pods("node");
    cluster.add_nodes(1);
    pods.push(serve(&cluster, 3));
    wait_for_site(&cluster);
    assert_eq!(connections.broken(), NONE, "after a node has joined");
    assert!(relayed_by(&cluster, 3) > 0.0);
    assert_eq!(cluster.pods("node")[..3], daemons);

    too_big_reaches_each_pod(&cluster, &pods, &connections);

    let key = || {
        cluster
            .plane
            .get("/api/v1/namespaces/felis/secrets/felis-site")["data"]
            .take()
    };
    let first_key = key();
    values["config"]["logging"] = json!({ "format": "json" });
    values["node"] = json!({ "maxSurge": 2 });
    cluster.deploy(&values);
    assert_eq!(key(), first_key);
    assert_eq!(connections.broken(), NONE, "after an upgrade");

    site_stays_within_its_limit(&cluster);
    assert_eq!(connections.broken(), NONE, "after Nodes have come and gone");
}

fn serve(cluster: &Cluster, node: usize) -> (Host, Process) {
    let pod = cluster.add_pod("web", node);
    let replies = Fleet::replies(&pod.name);
    let server = format!("server {{ listen [::]:8080 ipv6only=off; {replies} }}");
    let server = nginx(&pod, &server, "127.0.0.1:8080");
    (pod, server)
}

/// Opens 500 connections to each Service, half of each family.
fn connect(cluster: &Cluster) -> Connections {
    let mut open = Vec::new();
    for (_, _, [ipv4, ipv6]) in SERVICES {
        for server in [format!("{ipv4}:80"), format!("[{ipv6}]:80")] {
            let new: Vec<_> = (0..250)
                .map(|_| Connection::plain(&cluster.client, &server))
                .collect();
            let pods: BTreeSet<_> = new.iter().map(|connection| &connection.holder).collect();
            assert_eq!(pods.len(), 3);
            open.extend(new);
        }
    }
    Connections::keep_busy(open)
}

#[track_caller]
fn wait_for_routes(cluster: &Cluster, cordoned: Option<usize>) {
    let mut expected = vec![1; cluster.nodes.len()];
    if let Some(node) = cordoned {
        expected[node] = DRAINED;
    }
    for (_, _, [ipv4, ipv6]) in SERVICES {
        for prefix in [format!("{ipv4}/32"), format!("{ipv6}/128")] {
            wait_eq(|| cluster.routes(&prefix), expected.clone());
        }
    }
}

#[track_caller]
fn wait_for_site(cluster: &Cluster) {
    wait_for_routes(cluster, None);
    for node in &cluster.nodes {
        let are_up = || -> Value {
            let status = node.status();
            let others = status["site"]["nodes"].as_array().into_iter().flatten();
            others.map(|other| other["up"].clone()).collect()
        };
        wait_eq(are_up, json!(vec![true; cluster.nodes.len() - 1]));
    }
}

fn relayed_by(cluster: &Cluster, node: usize) -> f64 {
    let page = get(&cluster.nodes[node].host, "127.0.0.1:59179", "/metrics").unwrap();
    let series = page.lines().filter(|line| {
        line.starts_with("felis_vip_relayed_packets_total") && line.contains("\"out\"")
    });
    series
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .sum()
}

/// The router sends all its errors about an address to one node, whichever has the connection. A
/// pod that got none would go on sending segments that never arrive.
fn too_big_reaches_each_pod(
    cluster: &Cluster,
    pods: &[(Host, Process)],
    connections: &Connections,
) {
    let router = &cluster.bird.host;
    router.sysctl("ipv6/icmp/ratelimit", "0");
    for client in ["203.0.113.2", "2001:db8:c::2"] {
        router.run(&format!("ip route add {client} dev outside mtu lock 1300"));
    }
    assert_eq!(connections.broken(), NONE, "after the MTU has shrunk");
    for (pod, _) in &pods[..3] {
        for client in ["203.0.113.2", "2001:db8:c::2"] {
            assert_has(pod.run(&format!("ip route get {client}")), "mtu 1300");
        }
    }
}

fn site_stays_within_its_limit(cluster: &Cluster) {
    let labels = json!({ "kubernetes.io/os": "linux", "spare": "yes" });
    for number in 1..=62 {
        let address = json!({ "type": "InternalIP", "address": format!("198.18.0.{number}") });
        let node = json!({
            "metadata": { "name": format!("spare{number:02}"), "labels": labels },
            "spec": { "taints": [{ "key": "spare", "effect": "NoSchedule" }] },
            "status": { "addresses": [address] },
        });
        cluster.plane.call("POST /api/v1/nodes", &node);
    }
    let node = &cluster.nodes[0];
    let warning = "picks 66 Nodes, and a site has only the oldest 64; \
                   connections that move to or from spare61, spare62 break";
    wait_until("a warning", || {
        node.status()["warnings"].to_string().contains(warning)
    });
    assert_eq!(node.status()["site"]["nodes"].as_array().unwrap().len(), 63);
    cluster.cli(0, "status").expect(0, "picks 66 Nodes");

    cluster
        .plane
        .call("DELETE /api/v1/nodes?labelSelector=spare", &Value::Null);
    wait_for_site(cluster);
    assert_eq!(node.status()["site"]["left_out"], json!([]));
}
