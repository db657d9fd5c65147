//! `felis operator`.

use felis_lab::{ControlPlane, Lab, Signal, wait_eq, wait_for, wait_until};
use serde_json::{Value, json};

use super::{
    chart::Pod,
    cluster::{Cluster, Stack, get},
};
use crate::{assert_has, binary, cli};

const NONE: [&str; 0] = [];

fn ask(cluster: &Cluster, operator: &Pod, port: u16, path: &str) -> Option<String> {
    let server = format!("{}:{port}", operator.address);
    get(&cluster.bird.host, &server, path)
}

fn has_metric(cluster: &Cluster, operator: &Pod, line: &str) -> bool {
    let page = ask(cluster, operator, 8080, "/metrics").unwrap_or_default();
    page.lines().any(|found| found == line)
}

#[track_caller]
fn wait_for_metric(cluster: &Cluster, operator: &Pod, line: &str) {
    wait_until(line, || has_metric(cluster, operator, line));
}

fn leader(cluster: &Cluster, but: &str) -> Pod {
    wait_for("a leader", || {
        let mut pods = cluster.pods("operator").into_iter();
        pods.find(|pod| {
            pod.name != but && pod.is_ready && has_metric(cluster, pod, "felis_operator_leader 1")
        })
    })
}

#[test]
#[ignore = "`cargo xtask kube` runs it"]
fn addresses_survive_failover() {
    let mut cluster = Cluster::new(1, Stack::Dual);
    let mut values = cluster.values();
    values["operator"]["replicas"] = json!(2);
    values["config"]["kubernetes"]["pools"] =
        json!(["198.51.100.1-198.51.100.3", "2001:db8:f::/127"]);
    cluster.deploy(&values);
    let first = leader(&cluster, "");
    let log = cluster.log(&first);
    assert_has(log, "watching the Services of the namespace shop");
    for other in cluster.pods("operator").iter().filter(|pod| **pod != first) {
        wait_for_metric(&cluster, other, "felis_operator_leader 0");
    }
    assert_eq!(ask(&cluster, &first, 8080, "/healthz"), None);
    assert_eq!(ask(&cluster, &first, 8081, "/metrics"), None);

    give_out_a_whole_pool(&cluster.plane);
    for line in [
        "felis_services{state=\"assigned\"} 3",
        "felis_services{state=\"pending\"} 2",
        "felis_pool_addresses{pool=\"2001:db8:f::/127\",state=\"free\"} 1",
    ] {
        wait_for_metric(&cluster, &first, line);
    }

    // SIGTERM gives up the Lease.
    let line = format!(
        "kubectl --kubeconfig admin.conf -n felis logs -f {}",
        first.name
    );
    let log = cluster.plane.host.start("leader", &line);
    log.wait_for_log("this operator leads");
    cluster
        .plane
        .run(&format!("kubectl -n felis delete pod {}", first.name));
    log.wait_for_log("gave up the Lease");
    let second = leader(&cluster, &first.name);
    let delete = format!("DELETE {}", ControlPlane::service_path("shop/asks"));
    cluster.plane.call(&delete, &Value::Null);
    wait_eq(|| cluster.plane.addresses("shop/rival"), ["198.51.100.2"]);
    assert_eq!(cluster.plane.addresses("shop/late"), NONE);

    // The loss of the API server fails neither probe.
    cluster.plane.kill_api_server();
    wait_for_metric(&cluster, &second, "felis_kubernetes_synced 0");
    for probe in ["/healthz", "/readyz"] {
        assert_eq!(ask(&cluster, &second, 8081, probe).unwrap(), "ok\n");
    }
    cluster.plane.restart_api_server();
    wait_for_metric(&cluster, &second, "felis_kubernetes_synced 1");

    // After a crash, the Lease runs out.
    cluster.nodes[0].signal("felis operator", Signal::KILL);
    let plane = &cluster.plane;
    let no_balancer = json!({ "spec": { "type": "ClusterIP" } });
    plane.call(
        &format!("PATCH {}", ControlPlane::service_path("shop/plain")),
        &no_balancer,
    );
    wait_eq(|| plane.addresses("shop/late"), ["198.51.100.1"]);
    assert_eq!(plane.addresses("shop/rival"), ["198.51.100.2"]);
    assert_eq!(
        plane.addresses("shop/dual"),
        ["198.51.100.3", "2001:db8:f::"]
    );
    assert_eq!(plane.addresses("shop/foreign"), NONE);
    assert_eq!(plane.addresses("other/unwatched"), NONE);

    // Another installation, whose flag overrides its file.
    let section = "{ namespaces: [shop], pools: [203.0.113.64/26], kubeconfig: admin.conf }";
    plane
        .host
        .write("other.yaml", format!("kubernetes: {section}"));
    let line = format!(
        "{} operator -c other.yaml --namespace other",
        binary().display()
    );
    let _other = plane.host.start("other", &line);
    wait_eq(|| plane.addresses("other/unwatched"), ["203.0.113.64"]);
}

fn give_out_a_whole_pool(plane: &ControlPlane) {
    let none = &Value::Null;
    plane.add_service("other/unwatched", none, none);
    plane.add_service(
        "shop/foreign",
        none,
        &json!({ "loadBalancerClass": "example.com/other" }),
    );
    plane.add_service(
        "shop/asks",
        &json!({ "felis/addresses": "198.51.100.2" }),
        none,
    );
    wait_eq(|| plane.addresses("shop/asks"), ["198.51.100.2"]);
    plane.add_service("shop/plain", none, none);
    wait_eq(|| plane.addresses("shop/plain"), ["198.51.100.1"]);
    plane.add_service(
        "shop/dual",
        none,
        &json!({ "ipFamilyPolicy": "RequireDualStack" }),
    );
    wait_eq(
        || plane.addresses("shop/dual"),
        ["198.51.100.3", "2001:db8:f::"],
    );

    plane.add_service("shop/late", none, none);
    let event = plane.wait_for_event("shop/late", "every IPv4 pool is full");
    assert_eq!(event["type"], "Warning");
    plane.add_service(
        "shop/rival",
        &json!({ "metallb.io/loadBalancerIPs": "198.51.100.2" }),
        none,
    );
    plane.wait_for_event("shop/rival", "another Service has that");
}

#[test]
fn exit_statuses() {
    let host = Lab::new().host("host");
    let section = "namespaces: [shop], pools: [198.51.100.0/24], kubeconfig: missing";
    host.write(
        "good.yaml",
        format!("kubernetes: {{ {section}, node_name: '%{{UNSET}}' }}"),
    );
    host.write("none.yaml", "schema: v1");

    cli(&host, "operator -c good.yaml --namespace Shop").expect(2, "small letters");
    cli(&host, "operator -c good.yaml --metrics-bind-address x").expect(2, "--metrics-bind");
    cli(&host, "operator -c none.yaml").expect(2, "`kubernetes` is required");
    cli(&host, "operator -c good.yaml").expect(1, "kubernetes.kubeconfig");
}
