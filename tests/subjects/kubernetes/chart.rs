//! Installing and upgrading the chart, and looking at its pods.

use felis_lab::{ControlPlane, Finished, Kubelet, wait_eq, wait_for};
use serde_json::{Value, json};

use super::cluster::{ASN, Cluster};
use crate::repository;

/// One of the chart's pods.
#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub name: String,
    pub node: String,
    pub address: String,
    pub is_ready: bool,
    pub restarts: u64,
}

const POOLS: [&str; 2] = ["198.51.100.1-198.51.100.9", "2001:db8:f::/120"];

impl Cluster {
    /// The least that the chart must be given.
    pub fn values(&self) -> Value {
        let neighbor = json!({
            "name": "tor", "address": self.stack.addresses(1)[0], "peer_asn": 65000,
        });
        json!({
            "image": { "repository": Kubelet::REPOSITORY },
            "config": {
                "router": { "asn": ASN },
                "bgp": { "neighbors": [neighbor], "shutdown_wait": "1s" },
                "kubernetes": { "namespaces": ["shop"], "pools": POOLS },
            },
            "operator": { "replicas": 1 },
        })
    }

    /// Runs `helm upgrade --install`, which does not wait for the pods unless `flags` say so.
    pub fn helm(&self, values: &Value, flags: &str) -> Finished {
        self.plane.host.write("values.json", values.to_string());
        let chart = repository().join("felis-userspace/dist/chart");
        self.plane.try_run(&format!(
            "helm upgrade --install felis {} --namespace felis --create-namespace \
             --values values.json --timeout 3m {flags}",
            chart.display()
        ))
    }

    /// Installs or upgrades, and returns once every node has one pod, which is Ready.
    #[track_caller]
    pub fn deploy(&self, values: &Value) {
        self.helm(values, "--wait").expect(0, "deployed");
        self.wait_for_one_pod_each();
    }

    #[track_caller]
    pub fn wait_for_one_pod_each(&self) {
        let readiness = || -> Vec<_> { self.pods("node").iter().map(|pod| pod.is_ready).collect() };
        wait_eq(readiness, vec![true; self.nodes.len()]);
    }

    /// The pods of `node` or `operator` that are not being deleted, oldest first.
    pub fn pods(&self, component: &str) -> Vec<Pod> {
        let path = format!(
            "/api/v1/namespaces/felis/pods?labelSelector=app.kubernetes.io/component={component}"
        );
        let mut items = self.plane.get(&path)["items"].as_array().unwrap().clone();
        items.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        items.sort_by_key(|pod| pod["metadata"]["creationTimestamp"].to_string());
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let summary = |pod: &Value| {
            let container = &pod["status"]["containerStatuses"][0];
            Pod {
                name: text(&pod["metadata"]["name"]),
                node: text(&pod["spec"]["nodeName"]),
                address: text(&pod["status"]["podIP"]),
                is_ready: container["ready"] == true,
                restarts: container["restartCount"].as_u64().unwrap_or(0),
            }
        };
        items.iter().map(summary).collect()
    }

    /// The newest felis pod on a node.
    pub fn pod_on(&self, node: usize) -> Pod {
        wait_for("a pod", || {
            let mut pods = self.pods("node").into_iter();
            pods.rfind(|pod| pod.node == self.nodes[node].host.name)
        })
    }

    /// Runs a felis command on a node, with `kubectl exec`.
    pub fn cli(&self, node: usize, words: &str) -> Finished {
        let pod = self.pod_on(node).name;
        self.plane.try_run(&format!(
            "kubectl -n felis exec {pod} -- felis {words} --config /etc/felis/felis.yaml"
        ))
    }

    pub fn log(&self, pod: &Pod) -> String {
        let line = format!("kubectl -n felis logs {}", pod.name);
        self.plane.try_run(&line).text
    }
}

/// Prints what helps to understand a failure.
pub fn explain(plane: &ControlPlane) {
    for line in [
        "kubectl get pods --all-namespaces --output wide",
        "kubectl get events --all-namespaces --field-selector type=Warning",
        "kubectl -n felis logs --selector app.kubernetes.io/name=felis --prefix --tail 15",
    ] {
        eprintln!("--- {line}\n{}", plane.try_run(line).text);
    }
}
