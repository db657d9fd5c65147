//! Hosts and clusters that differ from the usual ones.

use std::fs;

use felis_lab::{Kubelet, samples, wait_eq, wait_until};
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use super::cluster::{ASN, Cluster, Node, Stack};
use crate::{assert_has, repository};

const WEB: &str = "2001:db8:f::/128";

#[test]
#[ignore = "`cargo xtask kube` runs it"]
fn chart_runs_on_unusual_hosts() {
    let mut cluster = Cluster::new(2, Stack::Ipv6Only);
    // The first is as k3s's server on a small distribution, and the second once ran the .deb.
    let taint = "node-role.kubernetes.io/control-plane:NoSchedule";
    cluster
        .plane
        .run(&format!("kubectl taint node one {taint}"));
    cluster.nodes[0].kubelet.run("umount /sys/fs/bpf");
    cluster.nodes[0].start_proxy("--healthz-bind-address=[::1]:10256");
    cluster.nodes[1]
        .kubelet
        .run("install -d -o 997 -g 997 -m 750 /var/lib/felis /run/felis /sys/fs/bpf/felis");

    let mut values = cluster.values();
    cluster
        .plane
        .add_service("shop/web", &Value::Null, &Value::Null);
    let _web = cluster.add_workload("web", 1);
    cluster.deploy(&values);
    wait_eq(|| cluster.routes(WEB), [1, 1]);
    wait_until("an answer", || cluster.ask("[2001:db8:f::]:80").is_some());
    assert_has(cluster.log(&cluster.pod_on(0)), "without pinned maps");
    assert_has(cluster.nodes[1].kubelet.run("ls /sys/fs/bpf/felis"), "vips");
    cluster.cli(1, "drain").expect(0, "drained");
    cluster.cli(1, "undrain").expect(0, "");

    let usual = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | CapabilitySet::BPF;
    assert_eq!(capabilities(&cluster.nodes[0]), usual);
    let with_files = usual | CapabilitySet::DAC_OVERRIDE;
    assert_eq!(capabilities(&cluster.nodes[1]), with_files);
    let resolvers = of_daemon(&cluster.nodes[0], "root/etc/resolv.conf");
    assert_has(resolvers, Kubelet::CLUSTER_DNS);
    let [one, two] = [0, 1].map(|node| cluster.nodes[node].status()["router_id"].take());
    assert!(one.is_string() && one != two, "{one} {two}");

    // For a runtime that does not know CAP_BPF.
    let add = [
        "SYS_ADMIN",
        "NET_ADMIN",
        "NET_RAW",
        "NET_BIND_SERVICE",
        "DAC_OVERRIDE",
    ];
    values["node"]["securityContext"] = json!({ "capabilities": { "add": add } });
    cluster.deploy(&values);
    assert!(capabilities(&cluster.nodes[0]).contains(CapabilitySet::SYS_ADMIN));
    cluster.cli(0, "block 2001:db8:bad::/48").expect(0, "");

    seccomp_is_named(&cluster, values);
    manual_installs_it(&cluster);
}

/// A file in the `/proc` folder of a node's daemon.
fn of_daemon(node: &Node, file: &str) -> String {
    let daemon = node.kubelet.processes("--under-init").pop().unwrap();
    fs::read_to_string(format!("/proc/{daemon}/{file}")).unwrap()
}

fn capabilities(node: &Node) -> CapabilitySet {
    let status = of_daemon(node, "status");
    let permitted = status
        .lines()
        .find_map(|line| line.strip_prefix("CapPrm:\t"));
    CapabilitySet::from_bits_retain(u64::from_str_radix(permitted.unwrap(), 16).unwrap())
}

fn seccomp_is_named(cluster: &Cluster, mut values: Value) {
    let profile = json!({
        "defaultAction": "SCMP_ACT_ALLOW",
        "syscalls": [{ "names": ["bpf"], "action": "SCMP_ACT_ERRNO" }],
    });
    for node in &cluster.nodes {
        fs::create_dir_all(node.host.path("lib/kubelet/seccomp")).unwrap();
        node.host
            .write("lib/kubelet/seccomp/no-bpf", profile.to_string());
    }
    let history = cluster.bgp_history();
    values["node"]["securityContext"] =
        json!({ "seccompProfile": { "type": "Localhost", "localhostProfile": "no-bpf" } });
    cluster.helm(&values, "").expect(0, "");
    wait_until("the advice", || {
        let pods = cluster.pods("node");
        let mut logs = pods.iter().map(|pod| cluster.log(pod));
        logs.any(|log| log.contains("a seccomp filter, which must allow bpf()"))
    });
    assert_eq!(cluster.bgp_history(), history);
}

/// Runs the manual's command, in a namespace that does not exist.
fn manual_installs_it(cluster: &Cluster) {
    cluster.plane.run("helm uninstall felis --namespace felis");
    wait_eq(|| cluster.routes(WEB), [0, 0]);
    let manual = repository().join("docs/kubernetes.md");
    let values = samples(&manual, "yml").remove(0);
    let values = values
        .replace("192.0.2.1", "'2001:db8::1'")
        .replace("65001", &ASN.to_string())
        .replace("198.51.100.0/28", "'2001:db8:f::/120'");
    cluster.plane.host.write("values.yaml", values);

    let script = samples(&manual, "sh").remove(0);
    let line = script.lines().find(|line| line.starts_with("helm install"));
    let chart = repository().join("felis-userspace/dist/chart");
    let line = line
        .unwrap()
        .replace("--namespace felis", "--namespace new")
        .replace(
            concat!("felis-chart-", env!("CARGO_PKG_VERSION"), ".tgz"),
            &chart.to_string_lossy(),
        );
    cluster.plane.run(&line);
    wait_eq(|| cluster.routes(WEB), [1, 1]);
}
