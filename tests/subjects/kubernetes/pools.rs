//! Named pools and shared addresses, installed from what `felis import metallb` gives.

use felis_lab::{ControlPlane, Kubelet, wait_eq, wait_until};
use serde_json::{Value, json};

use super::cluster::{Cluster, Stack};
use crate::{assert_has, binary};

const METALLB: &str = "
kind: BGPPeer
metadata: { name: tor }
spec: { myASN: 4200000001, peerASN: 65000, peerAddress: 192.0.2.1, holdTime: 1m30s }
---
kind: IPAddressPool
metadata: { name: public }
spec: { addresses: [198.51.100.0/28], avoidBuggyIPs: true }
---
kind: IPAddressPool
metadata: { name: internal }
spec: { addresses: [198.18.0.0/28], autoAssign: false, serviceAllocation: { namespaces: [shop] } }
---
kind: BGPAdvertisement
metadata: { name: all }
---
kind: BGPAdvertisement
metadata: { name: internal }
spec: { ipAddressPools: [internal], communities: ['65000:9'] }
";
const SHARED: &str = "198.51.100.1/32";
const NONE: [&str; 0] = [];

#[test]
#[ignore = "`cargo xtask kube` runs it"]
fn metallb_manifests_work() {
    let cluster = Cluster::new(2, Stack::Dual);
    let host = &cluster.plane.host;
    host.write("metallb.yaml", METALLB);
    let import = format!("{} import metallb metallb.yaml", binary().display());
    host.write("imported.yaml", host.run(&import));
    let image = json!({ "image": { "repository": Kubelet::REPOSITORY } });
    cluster
        .helm(&image, "--values imported.yaml --wait")
        .expect(0, "deployed");

    services_share_an_address(&cluster);
    service_gets_its_pool(&cluster);
}

fn add(cluster: &Cluster, name: &str, annotations: &Value, port: u16) {
    let spec = json!({ "ports": [{ "port": port, "targetPort": 8080 }] });
    cluster.plane.add_service(name, annotations, &spec);
}

fn services_share_an_address(cluster: &Cluster) {
    let plane = &cluster.plane;
    let check =
        "check: { type: http, interval: 500ms, timeout: 490ms, fall: 6, http: { url: /up } }";
    let first = json!({ "metallb.universe.tf/allow-shared-ip": "git", "felis/vip": check });
    add(cluster, "shop/web", &first, 80);
    add(cluster, "shop/ssh", &json!({ "felis/share": "git" }), 22);
    let [web, ssh] = [("web", 0), ("ssh", 1)].map(|(app, node)| cluster.add_workload(app, node));
    for (service, server, pod) in [("shop/web", ":80", &web), ("shop/ssh", ":22", &ssh)] {
        wait_eq(|| plane.addresses(service), ["198.51.100.1"]);
        let server = format!("198.51.100.1{server}");
        wait_eq(|| cluster.ask(&server), Some(pod.host.name.clone()));
    }
    wait_eq(|| cluster.routes(SHARED), [1, 1]);
    cluster
        .cli(0, "status shop/web")
        .expect(0, "shared with shop/ssh");
    plane.wait_for_event("shop/ssh", "announced on the node one");

    let same = json!({ "metallb.io/allow-shared-ip": "git", "felis/addresses": "198.51.100.1" });
    add(cluster, "shop/twin", &same, 22);
    let event = plane.wait_for_event("shop/twin", "both have the port tcp/22");
    assert_eq!(event["type"], "Warning");
    assert_eq!(plane.addresses("shop/twin"), NONE);
    // The import allows this, as MetalLB does.
    add(cluster, "other/guest", &same, 25);
    wait_eq(|| plane.addresses("other/guest"), ["198.51.100.1"]);

    web.server.fail("/up");
    wait_eq(|| cluster.routes(SHARED), [0, 0]);
    web.server.mend("/up");
    wait_eq(|| cluster.routes(SHARED), [1, 1]);

    // The other Service outlasts the first one's pods, an upgrade, and the first one itself.
    let history = cluster.bgp_history();
    cluster.remove(&web);
    let check = || cluster.nodes[0].vip("shop/web")["checks"][0]["health_name"].clone();
    wait_eq(check, "unknown");
    plane.run("kubectl -n felis rollout restart daemonset/felis-node");
    plane.run("kubectl -n felis rollout status daemonset/felis-node --timeout 2m");
    let delete = format!("DELETE {}", ControlPlane::service_path("shop/web"));
    plane.call(&delete, &Value::Null);
    for node in &cluster.nodes {
        wait_eq(
            || node.vip("shop/ssh")["shared_with"].clone(),
            json!(["other/guest"]),
        );
    }
    assert_eq!(cluster.bgp_history(), history);
    assert_eq!(cluster.ask("198.51.100.1:22"), Some(ssh.host.name.clone()));
}

fn service_gets_its_pool(cluster: &Cluster) {
    let plane = &cluster.plane;
    let internal = json!({ "metallb.io/address-pool": "internal" });
    add(cluster, "shop/admin", &internal, 80);
    let _admin = cluster.add_workload("admin", 0);
    let route = cluster.bird.wait_for_route("two", "198.18.0.0/32");
    assert_has(route.communities, "(65000,9)");
    wait_until("an answer", || cluster.ask("198.18.0.0:80").is_some());

    for (service, annotations, complaint) in [
        ("other/admin", internal, "not for its namespace"),
        (
            "shop/lost",
            json!({ "felis/pool": "inner" }),
            "there is none",
        ),
        (
            "shop/typo",
            json!({ "felis/pools": "internal" }),
            "no annotation felis/pools",
        ),
    ] {
        add(cluster, service, &annotations, 80);
        assert_eq!(plane.wait_for_event(service, complaint)["type"], "Warning");
        assert_eq!(plane.addresses(service), NONE);
    }
}
