//! The Services' pods. Each only sleeps, and the test serves in its network namespace.

use felis_lab::{Host, Kubelet, Service, wait_for};
use serde_json::{Value, json};

use super::cluster::Cluster;

/// A pod that answers HTTP on port 8080 with its name. It is ready unless `/ready` is made to fail.
pub struct Workload {
    pub host: Host,
    pub server: Service,
}

impl Cluster {
    /// Starts a pod of the Service `shop/APP`, which is ready while something answers on port 8080.
    pub fn add_pod(&self, app: &str, node: usize) -> Host {
        let node = &self.nodes[node];
        // The duration is there to tell its process by.
        let duration = fastrand::u32(1_000_000..2_000_000).to_string();
        let name = format!("{app}-{}-{duration}", node.host.name);
        let container = json!({
            "name": "app",
            "image": Kubelet::SLEEP,
            "command": ["/sleep", duration],
            "readinessProbe": {
                "httpGet": { "port": 8080, "path": "/ready" },
                "periodSeconds": 1,
                "timeoutSeconds": 5,
                "failureThreshold": 2,
            },
        });
        let pod = json!({
            "metadata": { "name": name, "labels": { "app": app } },
            "spec": {
                "nodeName": node.host.name,
                "containers": [container],
                "terminationGracePeriodSeconds": 600,
            },
        });
        self.plane.call("POST /api/v1/namespaces/shop/pods", &pod);
        let line = format!("/sleep {duration}");
        let process = wait_for("a pod to start", || node.kubelet.processes(&line).pop());
        Host::of_process(&name, process)
    }

    pub fn add_workload(&self, app: &str, node: usize) -> Workload {
        let host = self.add_pod(app, node);
        Workload {
            server: Service::http(&host, 8080),
            host,
        }
    }

    /// Has a pod terminate. It serves on, and stays until `remove`.
    pub fn terminate(&self, workload: &Workload) {
        self.delete(workload, "");
    }

    pub fn remove(&self, workload: &Workload) {
        self.delete(workload, "?gracePeriodSeconds=0");
    }

    fn delete(&self, workload: &Workload, query: &str) {
        let name = &workload.host.name;
        let request = format!("DELETE /api/v1/namespaces/shop/pods/{name}{query}");
        self.plane.call(&request, &Value::Null);
    }
}
