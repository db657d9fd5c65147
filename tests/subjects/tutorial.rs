//! The site of `docs/tutorial.md`, built from that page's own files and commands.

use std::time::Duration;

use felis_lab::{
    Connections, Felis, Finished, Fleet, Flow, Frr, Host, Lab, Process, Queries, Service, http,
    nginx, samples, wait_eq, wait_until,
};
use serde_json::json;

use crate::{binary, repository, tls};

const DNS: [&str; 2] = ["198.51.100.53", "2001:db8:f::53"];
const WEB: [&str; 2] = ["198.51.100.10", "2001:db8:f::10"];
const NONE: [&str; 0] = [];

fn sample(info: &str) -> String {
    samples(&repository().join("docs/tutorial.md"), info).remove(0)
}

/// A sample as this node needs it. The page shows the first node's.
fn sample_for(node: &Host, info: &str) -> String {
    let own = |start| node.name.replace("node", start);
    sample(info)
        .replace("192.0.2.11", &own("192.0.2.1"))
        .replace("2001:db8:a::11", &own("2001:db8:a::1"))
}

struct Node {
    felis: Felis,
    /// What systemd would give the daemon.
    environment: String,
    unbound: Option<Process>,
    _nginx: Process,
}

impl Node {
    fn set_up(host: &Host, client: &Host) -> Self {
        let certificates = client.path("").display().to_string();
        let server = sample("nginx").replace("/etc/nginx/", &certificates);
        let nginx = nginx(
            host,
            &format!("keepalive_requests 1000000; {server}"),
            "127.0.0.1:443",
        );
        let unbound = start_unbound(host);

        host.run("mkdir conf.d");
        host.write("site.key", Fleet::KEY);
        host.write("conf.d/dns.toml", sample("toml dns.toml"));
        host.write("conf.d/web.toml", sample("toml web.toml"));
        Felis::configure(
            host,
            &sample("toml felis.toml").replace("schema = \"v1\"", ""),
        );
        let environment = format!(
            "env SSL_CERT_FILE={certificates}cert.pem {}",
            sample_for(host, "env").replace('\n', " ")
        );
        let run = format!(
            "{environment} {} run --config felis.toml",
            binary().display()
        );
        Self {
            felis: Felis::launch(host, binary(), host.line(&run)),
            environment,
            unbound: Some(unbound),
            _nginx: nginx,
        }
    }

    /// Runs the commands of a sample, and returns how the last one ended.
    fn follow(&self, info: &str) -> Finished {
        let mut last = None;
        for line in sample(info).lines() {
            let words = line.strip_prefix("felis ").unwrap();
            let finished = self.felis.cli(words);
            finished.expect(0, "");
            last = Some(finished);
        }
        last.unwrap()
    }
}

fn start_unbound(host: &Host) -> Process {
    let in_the_lab = "username: ''\nchroot: ''\ndirectory: ''\npidfile: ''\nuse-syslog: no\n";
    host.write("unbound.conf", sample("unbound") + in_the_lab);
    host.start("unbound", "unbound -d -c unbound.conf")
}

struct Tutorial {
    client: Host,
    routers: [Host; 2],
    frr: [Frr; 2],
    nodes: [Node; 3],
}

impl Tutorial {
    fn set_up() -> Self {
        let lab = Lab::new();
        let routers = ["router1", "router2"].map(|name| lab.host(name));
        let nodes = ["node1", "node2", "node3"].map(|name| lab.host(name));
        for (number, router) in (1..).zip(&routers) {
            router.act_as_router();
            for (port, node) in (1..).zip(&nodes) {
                let uplink = format!("up{number}");
                let port = format!("swp{port}");
                lab.cable((node, &uplink, ""), (router, &port, ""));
                router.run(&format!("ip link set {port} mtu 1600"));
                router.act_as_wire(&port);
                node.act_as_wire(&uplink);
            }
        }
        for node in &nodes {
            for line in sample_for(node, "sh network").lines() {
                node.run(line);
            }
        }

        let client = Self::client_behind(&lab, &routers);
        Fleet::make_certificate(&client);
        Self {
            frr: routers
                .each_ref()
                .map(|router| Frr::start(router, &sample("frr"))),
            nodes: nodes.map(|node| Node::set_up(&node, &client)),
            client,
            routers,
        }
    }

    fn client_behind(lab: &Lab, routers: &[Host; 2]) -> Host {
        let client = lab.host("client");
        client.act_as_router();
        for (number, router) in (1..).zip(routers) {
            let ends = |host| format!("198.18.{number}.{host}/24 2001:db8:{number}::{host}/64");
            lab.cable(
                (&client, &router.name, &ends(2)),
                (router, "client", &ends(1)),
            );
            client.act_as_wire(&router.name);
            router.run(&format!("ip route add default via 198.18.{number}.2"));
            router.run(&format!("ip route add default via 2001:db8:{number}::2"));
        }
        client.run("ip route add default nexthop via 198.18.1.1 nexthop via 198.18.2.1");
        client.run("ip -6 route add default nexthop via 2001:db8:1::1 nexthop via 2001:db8:2::1");
        client
    }

    /// Waits until both routers send each of these addresses to just these ports.
    #[track_caller]
    fn wait_for_routes(&self, addresses: [&str; 2], ports: &[&str]) {
        for router in &self.routers {
            for (family, address) in ["-4", "-6"].into_iter().zip(addresses) {
                let in_use = || {
                    let route = router.run(&format!("ip {family} route show {address}"));
                    let all = ["swp1", "swp2", "swp3"].into_iter();
                    all.filter(|port| route.contains(port)).collect::<Vec<_>>()
                };
                wait_eq(in_use, ports);
            }
        }
    }

    fn wait_until_whole(&self) {
        for addresses in [DNS, WEB] {
            self.wait_for_routes(addresses, &["swp1", "swp2", "swp3"]);
        }
        for Node { felis, .. } in &self.nodes {
            wait_eq(|| felis.metric("felis_default_route_next_hops"), Some(4.0));
            wait_eq(|| felis.metric("felis_site_node_up"), Some(2.0));
        }
    }

    fn busy_connections(&self) -> Connections {
        Connections::keep_busy(tls::connections(&self.client, 60))
    }

    /// How many sessions the routers have had with the nodes, in all.
    fn sessions(&self) -> u64 {
        let neighbors = self.frr.iter().map(|frr| frr.json("show bgp neighbors"));
        neighbors
            .flat_map(|all| all.as_object().unwrap().clone().into_values())
            .map(|neighbor| neighbor["connectionsEstablished"].as_u64().unwrap())
            .sum()
    }
}

#[test]
fn tutorial_works() {
    let mut site = Tutorial::set_up();
    site.wait_until_whole();
    let answers = [WEB[0], WEB[1], "is well", "is well"];
    assert_eq!(sample("sh client").lines().count(), answers.len());
    for (line, answer) in sample("sh client").lines().zip(answers) {
        let mut command = site.client.line(line);
        Finished::of(command.env("CURL_CA_BUNDLE", "cert.pem")).expect(0, answer);
    }

    connect_outwards(&site);

    site.nodes[1].unbound = None;
    site.wait_for_routes(DNS, &["swp1", "swp3"]);
    site.wait_for_routes(WEB, &["swp1", "swp2", "swp3"]);
    site.nodes[1].unbound = Some(start_unbound(&site.nodes[1].felis.host));
    site.wait_until_whole();

    // From here on, no query may be lost.
    let queries = Queries::start(&site.client, DNS[0]);
    drain(&site);
    upgrade(&mut site);
    stop_a_flood(&site);
    assert_eq!(queries.wait_until_all_are_answered(), []);
}

/// Each node's own connections come from its own addresses, so the replies find it.
fn connect_outwards(site: &Tutorial) {
    let _server = Service::http(&site.client, 80);
    for Node { felis, .. } in &site.nodes {
        assert_eq!(felis.status()["warnings"], json!([]));
        for server in ["198.18.1.2:80", "[2001:db8:1::2]:80"].repeat(6) {
            let reply = http::request(&felis.host, server, "GET /", &[], "");
            assert_eq!(reply.unwrap().status, 200);
        }
    }
}

fn drain(site: &Tutorial) {
    let first = &site.nodes[0];
    let connections = site.busy_connections();
    std::thread::scope(|scope| {
        let draining = scope.spawn(|| first.follow("sh drain"));
        site.wait_for_routes(WEB, &["swp2", "swp3"]);
        assert_eq!(connections.broken(), NONE);
        let relayed = "felis_vip_relayed_packets_total{vip=\"web\",direction=\"in\"}";
        assert!(first.felis.metric(relayed).unwrap() > 0.0);
        assert!(!draining.is_finished());
        drop(connections);
    });
    first.follow("sh undrain");
    site.wait_until_whole();
}

fn upgrade(site: &mut Tutorial) {
    let connections = site.busy_connections();
    let sessions = site.sessions();
    for node in &mut site.nodes {
        // What `felis restart` has systemd do.
        let successor = node.felis.start_successor(&node.environment);
        node.felis.hand_over_to(successor);
    }
    assert_eq!(connections.broken(), NONE);
    assert_eq!(site.sessions(), sessions);
}

fn stop_a_flood(site: &Tutorial) {
    let _flood = Flow::to_port(&site.client, DNS[1], 11211, Duration::from_micros(100));
    for node in &site.nodes {
        wait_until("the flood to show", || {
            let sources = node.felis.http("GET /api/v1/vips/dns/sources").json();
            sources["ports"][0]["name"] == "udp/11211"
        });
        let host = &node.felis.host;
        host.write("conf.d/dns.toml", sample("toml filtered"));
        node.follow("sh filter").expect(0, "dns  drop port  udp");
    }
}
