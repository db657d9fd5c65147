//! A client, a router, a control plane, and nodes with a kubelet and kube-proxy, all on one link.

use std::{
    fmt::Write,
    io,
    net::{IpAddr, TcpStream},
    time::Duration,
};

use felis_lab::{Bird, ControlPlane, Host, Kubelet, Lab, Process, Signal, http, wait_until};
use rustix::process::{Pid, kill_process};
use serde_json::Value;

use super::chart;

pub const ASN: u32 = 4_200_000_001;
/// The nodes' names. Each one's addresses end in its position plus two.
const NAMES: [&str; 4] = ["one", "two", "three", "four"];
/// Room for a relayed packet.
const MTU: u16 = 1600;

#[derive(Clone, Copy, PartialEq)]
pub enum Stack {
    Dual,
    Ipv6Only,
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub plane: ControlPlane,
    pub bird: Bird,
    pub client: Host,
    pub stack: Stack,
    lab: Lab,
}

pub struct Node {
    pub host: Host,
    pub kubelet: Kubelet,
    pub proxy: Option<Process>,
}

impl Stack {
    /// Keeps those of an IPv4 and an IPv6 value that apply.
    fn pick(self, both: [String; 2]) -> Vec<String> {
        both.into_iter()
            .skip((self == Self::Ipv6Only).into())
            .collect()
    }

    /// The addresses of a host on the link, the primary one first.
    pub fn addresses(self, last: usize) -> Vec<String> {
        self.pick([format!("192.0.2.{last}"), format!("2001:db8::{last}")])
    }
}

fn plug_in(lab: &Lab, router: &Host, stack: Stack, name: &str, last: usize) -> Host {
    let host = lab.host(name);
    let addresses = stack.pick([format!("192.0.2.{last}/24"), format!("2001:db8::{last}/64")]);
    lab.cable((router, name, ""), (&host, "eth0", &addresses.join(" ")));
    router.run(&format!("ip link set {name} mtu {MTU} master lan"));
    host.run(&format!("ip link set eth0 mtu {MTU}"));
    router.act_as_wire(name);
    host.act_as_wire("eth0");
    for gateway in stack.addresses(1) {
        host.run(&format!("ip route add default via {gateway}"));
    }
    host
}

fn start_bird(host: &Host, stack: Stack, last: usize) -> Bird {
    let mut config = format!(
        "router id 192.0.2.{last}; protocol device {{}}
         protocol kernel {{ ipv4 {{ export all; }}; merge paths on; }}
         protocol kernel {{ ipv6 {{ export all; }}; merge paths on; }}
         template bgp node {{
             local as 65000; passive on; error wait time 1, 1;
             ipv4 {{ import all; export none; }}; ipv6 {{ import all; export none; }};
         }}"
    );
    for (last, name) in (2..).zip(NAMES) {
        let address = &stack.addresses(last)[0];
        write!(
            config,
            "protocol bgp {name} from node {{ neighbor {address} as {ASN}; }}"
        )
        .unwrap();
    }
    Bird::start(host, &config)
}

impl Cluster {
    /// Returns once the nodes are Ready. felis is not installed yet.
    pub fn new(nodes: usize, stack: Stack) -> Self {
        let lab = Lab::new();
        let router = lab.host("router");
        router.act_as_router();
        router.run("ip link add lan up address 02:00:00:00:00:01 type bridge");
        router.run("ip address add 192.0.2.1/24 dev lan");
        router.run("ip address add 2001:db8::1/64 dev lan");
        let client = lab.host("client");
        lab.cable(
            (&router, "outside", "203.0.113.1/24 2001:db8:c::1/64"),
            (&client, "eth0", "203.0.113.2/24 2001:db8:c::2/64"),
        );
        client.act_as_wire("eth0");
        client.run("ip route add default via 203.0.113.1");
        client.run("ip route add default via 2001:db8:c::1");

        let control = plug_in(&lab, &router, stack, "control", 10);
        let mut plane = ControlPlane::start(&control, &stack.addresses(10)[0]);
        plane.start_controllers();
        for name in ["shop", "other"] {
            plane.run(&format!("kubectl create namespace {name}"));
        }
        let mut cluster = Self {
            nodes: Vec::new(),
            plane,
            bird: start_bird(&router, stack, 1),
            client,
            stack,
            lab,
        };
        cluster.add_nodes(nodes);
        cluster
    }

    pub fn add_nodes(&mut self, count: usize) {
        let router = &self.bird.host;
        for (last, name) in (2..).zip(NAMES).skip(self.nodes.len()).take(count) {
            let host = plug_in(&self.lab, router, self.stack, name, last);
            host.act_as_router();
            let subnets = [
                format!("10.244.{last}.0/24"),
                format!("fd00:244:{last}::/64"),
            ];
            let (subnets, addresses) = (self.stack.pick(subnets), self.stack.addresses(last));
            for (subnet, address) in subnets.iter().zip(&addresses) {
                router.run(&format!("ip route add {subnet} via {address}"));
            }
            let addresses: Vec<IpAddr> = addresses.iter().flat_map(|text| text.parse()).collect();
            self.nodes.push(Node {
                kubelet: Kubelet::start(&host, &self.plane, &addresses, &subnets),
                host,
                proxy: None,
            });
        }
        for node in self.nodes.iter_mut().rev().take(count) {
            let line = format!("kubectl get node {} --no-headers", node.host.name);
            wait_until("a node to be Ready", || {
                self.plane.try_run(&line).text.contains(" Ready ")
            });
            node.kubelet.run("mount -t bpf bpf /sys/fs/bpf");
            node.start_proxy("");
        }
    }

    /// Starts another router, at the address that ends in 9. It carries no traffic.
    pub fn add_router(&self) -> Bird {
        let host = plug_in(&self.lab, &self.bird.host, self.stack, "router2", 9);
        start_bird(&host, self.stack, 9)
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
    pub fn routes(&self, prefix: &str) -> Vec<usize> {
        let length = |node: &Node| {
            let route = self.bird.routes(&node.host.name).remove(prefix);
            route.map_or(0, |route| route.path.matches(&ASN.to_string()).count())
        };
        self.nodes.iter().map(length).collect()
    }

    /// For each node, how many announcements and withdrawals the router has had, and what it has
    /// logged.
    pub fn bgp_history(&self) -> Vec<((u64, u64), String)> {
        let history = |node: &Node| {
            let name = &node.host.name;
            let log = self.bird.process.log();
            let errors = log
                .lines()
                .filter(|line| line.contains(&format!(" {name}: ")));
            (self.bird.changes(name), errors.collect())
        };
        self.nodes.iter().map(history).collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            chart::explain(&self.plane);
        }
    }
}

impl Node {
    pub fn start_proxy(&mut self, flags: &str) {
        self.proxy = None;
        let line = format!(
            "kube-proxy --kubeconfig=admin.conf --hostname-override={} --proxy-mode=nftables \
             --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 \
             --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0 {flags}",
            self.host.name
        );
        self.proxy = Some(self.host.start("kube-proxy", &line));
    }

    /// Signals each process of the node whose command line has these words.
    pub fn signal(&self, words: &str, signal: Signal) {
        for id in self.kubelet.processes(words) {
            kill_process(Pid::from_raw(id.cast_signed()).unwrap(), signal).ok();
        }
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
