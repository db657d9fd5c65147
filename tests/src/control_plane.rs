//! Kubernetes' own control plane.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::{Finished, Host, Process, http, wait_for, wait_until};

/// `kubectl proxy`, which makes every request the administrator's.
const PROXY: &str = "127.0.0.1:8001";
const PORT: u16 = 6443;
const ADMIN_TOKEN: &str = "only-in-the-lab";

pub struct ControlPlane {
    pub host: Host,
    pub address: IpAddr,
    api_server: Option<Process>,
    others: Vec<Process>,
}

impl ControlPlane {
    /// Starts etcd and the API server. There are no controllers until `start_controllers`.
    pub fn start(host: &Host, address: &str) -> Self {
        host.run("openssl genrsa -out accounts.key 2048");
        host.write(
            "tokens.csv",
            format!("{ADMIN_TOKEN},admin,admin,system:masters\n"),
        );
        let mut plane = Self {
            host: host.clone(),
            address: address.parse().expect("an address"),
            api_server: None,
            others: vec![host.start("etcd", "etcd --data-dir etcd")],
        };
        plane.spawn_api_server();
        wait_until("the API server's certificate", || {
            host.path("certs/apiserver.key").exists()
        });
        plane.write_kubeconfig(host, "admin.conf");
        plane
            .others
            .push(host.start("proxy", "kubectl --kubeconfig admin.conf proxy"));
        plane.wait_until_ready();
        plane
    }

    fn spawn_api_server(&mut self) {
        let address = self.address;
        let cluster_ips = if address.is_ipv4() {
            "10.96.0.0/16,fd00:96::/112"
        } else {
            "fd00:96::/112"
        };
        let line = format!(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs \
             --bind-address={address} --advertise-address={address} \
             --authorization-mode=Node,RBAC --token-auth-file=tokens.csv \
             --allow-privileged --kubelet-preferred-address-types=InternalIP \
             --service-account-issuer=https://kubernetes.default.svc \
             --service-account-key-file=accounts.key \
             --service-account-signing-key-file=accounts.key \
             --service-cluster-ip-range={cluster_ips} \
             --service-node-port-range=20000-32767"
        );
        self.api_server = Some(self.host.start("kube-apiserver", &line));
    }

    fn wait_until_ready(&self) {
        let answers = |request| {
            http::request(&self.host, PROXY, request, &[], "")
                .is_ok_and(|reply| reply.status == 200)
        };
        wait_until("the API server", || answers("GET /version"));
        wait_until("the API server to be ready", || answers("GET /readyz"));
    }

    pub fn kill_api_server(&mut self) {
        self.api_server = None;
    }

    pub fn restart_api_server(&mut self) {
        self.spawn_api_server();
        self.wait_until_ready();
    }

    /// Starts the scheduler, and the controllers that the chart and its Services need.
    pub fn start_controllers(&mut self) {
        let flags = "--kubeconfig=admin.conf --leader-elect=false --secure-port=0";
        let manager = format!(
            "kube-controller-manager {flags} --root-ca-file=certs/apiserver.crt \
             --flex-volume-plugin-dir=plugins \
             --controllers=daemonset,deployment,endpointslice,garbagecollector,job,nodelifecycle,\
             replicaset,root-ca-cert-publisher,serviceaccount"
        );
        self.others.extend([
            self.host.start("kube-controller-manager", &manager),
            self.host
                .start("kube-scheduler", &format!("kube-scheduler {flags}")),
        ]);
    }

    /// Writes the administrator's kubeconfig.
    pub fn write_kubeconfig(&self, host: &Host, name: &str) {
        let cluster = json!({
            "server": format!("https://{}", SocketAddr::new(self.address, PORT)),
            "certificate-authority": self.host.path("certs/apiserver.crt"),
        });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "lab", "cluster": cluster }],
            "users": [{ "name": "admin", "user": { "token": ADMIN_TOKEN } }],
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "admin" } }],
            "current-context": "lab",
        });
        host.write(name, config.to_string());
    }

    /// Runs kubectl or helm as the administrator, with their caches in the lab.
    pub fn try_run(&self, line: &str) -> Finished {
        let home = self.host.path("");
        let mut command = self.host.line(line);
        Finished::of(command.env("HOME", home).env("KUBECONFIG", "admin.conf"))
    }

    /// Like `try_run`, for a command that must succeed. Returns its output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let finished = self.try_run(line);
        finished.expect(0, "");
        finished.text
    }

    /// Calls the API. `request` is a method and a path. A PATCH is a merge patch.
    #[track_caller]
    pub fn call(&self, request: &str, body: &Value) -> Value {
        let kind = if request.starts_with("PATCH") {
            "Content-Type: application/merge-patch+json"
        } else {
            "Content-Type: application/json"
        };
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let reply =
            http::request(&self.host, PROXY, request, &[kind], &body).expect("the proxy answers");
        assert!(reply.status < 300, "{request}: {reply:?}");
        reply.json()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), &Value::Null)
    }

    /// A `LoadBalancer` Service of the pods labelled `app=NAME`, on port 80. `name` is
    /// `NAMESPACE/NAME`, and `more` is added to its spec.
    #[track_caller]
    pub fn add_service(&self, name: &str, annotations: &Value, more: &Value) -> Value {
        let (namespace, name) = name.split_once('/').expect("a namespace");
        let mut spec = json!({
            "type": "LoadBalancer",
            "selector": { "app": name },
            "ports": [{ "port": 80, "targetPort": 8080 }],
        });
        for (key, value) in more.as_object().into_iter().flatten() {
            spec[key] = value.clone();
        }
        let metadata = json!({ "name": name, "annotations": annotations });
        let request = format!("POST /api/v1/namespaces/{namespace}/services");
        self.call(&request, &json!({ "metadata": metadata, "spec": spec }))
    }

    pub fn service_path(name: &str) -> String {
        format!("/api/v1/namespaces/{}", name.replace('/', "/services/"))
    }

    /// The addresses in a Service's status.
    #[track_caller]
    pub fn addresses(&self, service: &str) -> Vec<String> {
        let service = self.get(&Self::service_path(service));
        let ingress = service["status"]["loadBalancer"]["ingress"].as_array();
        let addresses = ingress
            .into_iter()
            .flatten()
            .filter_map(|entry| entry["ip"].as_str());
        addresses.map(Into::into).collect()
    }

    /// Waits for an Event on a Service with these words in its message.
    #[track_caller]
    pub fn wait_for_event(&self, service: &str, words: &str) -> Value {
        let (namespace, name) = service.split_once('/').expect("a namespace");
        let path = format!(
            "/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name={name}"
        );
        wait_for(&format!("an Event that says `{words}`"), || {
            let events = self.get(&path);
            let has_them = |event: &&Value| {
                event["message"]
                    .as_str()
                    .is_some_and(|text| text.contains(words))
            };
            events["items"].as_array()?.iter().find(has_them).cloned()
        })
    }
}
