//! A client, a router and two nodes with kube-proxy, and the chart installed as the manual says.

use std::{cell::Cell, io, net::TcpStream, time::Duration};

use felis_lab::{Bird, ControlPlane, Host, Lab, Process, Service, http, wait_until};
use serde_json::{Value, json};

use super::container::Pod;
use crate::repository;

pub const ASN: &str = "4200000001";

pub struct Cluster {
    lab: Lab,
    pub plane: ControlPlane,
    pub bird: Bird,
    client: Host,
    pub nodes: [Node; 2],
    pods_made: Cell<u8>,
}

pub struct Node {
    pub host: Host,
    /// The last part of its addresses.
    number: u8,
    pub proxy: Option<Process>,
}

/// A namespace that answers HTTP on port 8080 with its name.
pub struct Workload {
    pub host: Host,
    pub server: Service,
    path: String,
}

const BIRD: &str = "
router id 192.0.2.1;
protocol device {}
protocol kernel { ipv4 { export all; }; merge paths on; }
protocol kernel { ipv6 { export all; }; merge paths on; }
template bgp node {
    local 192.0.2.1 as 65000; passive on;
    ipv4 { import all; export none; };
    ipv6 { import all; export none; };
}
protocol bgp one from node { neighbor 192.0.2.2 as 4200000001; }
protocol bgp two from node { neighbor 192.0.2.3 as 4200000001; }
";

fn forward(host: &Host) {
    host.sysctl("ipv4/ip_forward", "1");
    host.sysctl("ipv6/conf/all/forwarding", "1");
}

impl Cluster {
    pub fn new(pools: &[&str]) -> Self {
        let lab = Lab::new();
        let router = lab.host("router");
        forward(&router);
        router.run("ip link add lan up type bridge");
        router.run("ip address add 192.0.2.1/24 dev lan");
        router.run("ip address add 2001:db8::1/64 dev lan");
        let plug_in = |name: &str, number: u8| {
            let host = lab.host(name);
            let addresses = format!("192.0.2.{number}/24 2001:db8::{number}/64");
            lab.cable((&router, name, ""), (&host, "eth0", &addresses));
            router.run(&format!("ip link set {name} master lan"));
            host.run("ip route add default via 192.0.2.1");
            host.run("ip route add default via 2001:db8::1");
            host
        };

        let plane = ControlPlane::start(&plug_in("control", 10), "192.0.2.10");
        let nodes = [("one", 2), ("two", 3)].map(|(name, number)| {
            let host = plug_in(name, number);
            forward(&host);
            router.run(&format!(
                "ip route add 10.244.{number}.0/24 via 192.0.2.{number}"
            ));
            router.run(&format!(
                "ip route add fd00:244:{number}::/64 via 2001:db8::{number}"
            ));
            plane.write_kubeconfig(&host, "admin.conf");
            let addresses = [format!("192.0.2.{number}"), format!("2001:db8::{number}")]
                .map(|address| json!({ "type": "InternalIP", "address": address }));
            let node =
                json!({ "metadata": { "name": name }, "status": { "addresses": addresses } });
            plane.call("POST /api/v1/nodes", &node);
            Node {
                host,
                number,
                proxy: None,
            }
        });

        let client = lab.host("client");
        lab.cable(
            (&router, "outside", "203.0.113.1/24 2001:db8:c::1/64"),
            (&client, "eth0", "203.0.113.2/24 2001:db8:c::2/64"),
        );
        client.run("ip route add default via 203.0.113.1");
        client.run("ip route add default via 2001:db8:c::1");

        let cluster = Self {
            lab,
            plane,
            bird: Bird::start(&router, BIRD),
            client,
            nodes,
            pods_made: Cell::new(0),
        };
        cluster.install_chart(pools);
        cluster
    }

    fn install_chart(&self, pools: &[&str]) {
        for name in ["felis", "shop", "other"] {
            self.plane.call(
                "POST /api/v1/namespaces",
                &json!({ "metadata": { "name": name } }),
            );
        }
        let neighbor = json!({
            "name": "tor", "address": "192.0.2.1", "peer_asn": 65000, "families": ["ipv4", "ipv6"],
        });
        let config = json!({
            "router": { "asn": ASN.parse::<u32>().unwrap() },
            "bgp": { "neighbors": [neighbor], "shutdown_wait": "1s" },
            "kubernetes": { "namespaces": ["shop"], "pools": pools },
        });
        self.plane
            .host
            .write("values.json", json!({ "config": config }).to_string());
        let chart = repository().join("felis-userspace/dist/chart");
        self.plane.run(&format!(
            "helm install felis {} --namespace felis --values values.json",
            chart.display()
        ));
    }

    pub fn felis_pod(&self, node: usize, name: &str) -> Pod {
        let Node { host, number, .. } = &self.nodes[node];
        Pod::new(
            &self.plane,
            "daemonsets/felis-node",
            host,
            &format!("192.0.2.{number}"),
            name,
        )
    }

    /// Starts an operator. One host has room for one.
    pub fn start_operator(&self, host: &Host, name: &str) -> Process {
        let operator = Pod::new(&self.plane, "deployments/felis-operator", host, "", name).start();
        wait_until("the operator to be ready", || {
            get(host, "127.0.0.1:8081", "/readyz").is_some()
        });
        operator
    }

    /// A ready pod of the Service `shop/APP`.
    pub fn add_workload(&self, app: &str, node: usize) -> Workload {
        let Node {
            host: node, number, ..
        } = &self.nodes[node];
        let last = self.pods_made.replace(self.pods_made.get() + 1) + 2;
        let name = format!("{app}{last}");
        let host = self.lab.host(&name);
        let addresses = [
            format!("10.244.{number}.{last}"),
            format!("fd00:244:{number}::{last}"),
        ];
        let own = format!("{}/32 {}/128", addresses[0], addresses[1]);
        self.lab.cable(
            (node, &name, "169.254.1.1/32 fe80::1/64"),
            (&host, "eth0", &own),
        );
        host.run("ip route add default via 169.254.1.1 dev eth0 onlink");
        host.run("ip route add default via fe80::1 dev eth0");
        for address in &addresses {
            node.run(&format!("ip route add {address} dev {name}"));
        }

        let pod = json!({
            "metadata": { "name": name, "labels": { "app": app } },
            "spec": { "nodeName": node.name, "containers": [{ "name": "app", "image": "none" }] },
        });
        self.plane.call("POST /api/v1/namespaces/shop/pods", &pod);
        let workload = Workload {
            server: Service::http(&host, 8080),
            host,
            path: format!("/api/v1/namespaces/shop/pods/{name}"),
        };
        let status = json!({
            "phase": "Running",
            "podIP": addresses[0],
            "podIPs": addresses.each_ref().map(|address| json!({ "ip": address })),
            "conditions": [{ "type": "Ready", "status": "True" }],
        });
        self.plane.call(
            &format!("PATCH {}/status", workload.path),
            &json!({ "status": status }),
        );
        workload
    }

    pub fn set_ready(&self, workload: &Workload, is_ready: bool) {
        let conditions =
            [json!({ "type": "Ready", "status": if is_ready { "True" } else { "False" } })];
        self.plane.call(
            &format!("PATCH {}/status", workload.path),
            &json!({ "status": { "conditions": conditions } }),
        );
    }

    /// Has a pod terminate. It serves on, and stays until `remove`.
    pub fn terminate(&self, workload: &Workload) {
        self.plane
            .call(&format!("DELETE {}", workload.path), &Value::Null);
    }

    pub fn remove(&self, workload: &Workload) {
        self.plane.call(
            &format!("DELETE {}?gracePeriodSeconds=0", workload.path),
            &Value::Null,
        );
    }

    /// The name of the pod that answers the client.
    pub fn ask(&self, server: &str) -> Option<String> {
        let timeout = Duration::from_secs(1);
        let connect =
            || -> io::Result<_> { TcpStream::connect_timeout(&server.parse().unwrap(), timeout) };
        self.client.enter(connect).ok()?;
        get(&self.client, server, "/")
    }

    /// For each node, the length of its route's AS path. 0 is no route.
    pub fn routes(&self, prefix: &str) -> [usize; 2] {
        ["one", "two"].map(|node| {
            let route = self.bird.routes(node).remove(prefix);
            route.map_or(0, |route| route.path.matches(ASN).count())
        })
    }
}

impl Node {
    pub fn start_proxy(&mut self) {
        let line = format!(
            "kube-proxy --kubeconfig=admin.conf --hostname-override={} --proxy-mode=nftables \
             --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 \
             --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0",
            self.host.name
        );
        self.proxy = Some(self.host.start("kube-proxy", &line));
    }

    pub fn status(&self) -> Value {
        let status = get(&self.host, "127.0.0.1:59179", "/status");
        status.map_or(Value::Null, |status| status.parse().unwrap())
    }

    pub fn vip(&self, name: &str) -> Value {
        let status = self.status();
        let mut vips = status["vips"].as_array().into_iter().flatten();
        vips.find(|vip| vip["name"] == name)
            .cloned()
            .unwrap_or_default()
    }
}

/// The body of a 200.
pub fn get(from: &Host, server: &str, path: &str) -> Option<String> {
    let reply = http::request(from, server, &format!("GET {path}"), &[], "").ok()?;
    (reply.status == 200).then_some(reply.body)
}
