//! A service fails on one of two nodes, and recovers.

use std::{
    fmt::Write,
    path::Path,
    time::{Duration, Instant},
};

use felis_lab::{Bird, Felis, Flow, Host, Lab, Service, Sink, wait_for};

use super::narration::{quote, step};

const VIP: &str = "198.51.100.10";

struct Edge {
    felis: Felis,
    service: Service,
    sink: Sink,
}

/// Packets a second.
#[derive(Clone, Copy)]
struct Rates {
    passed: f64,
    dropped: f64,
}

pub struct Failover {
    _flow: Flow,
    edges: [Edge; 2],
    bird: Bird,
    client: Host,
}

impl Failover {
    pub fn new(binary: &Path) -> Self {
        step(
            "A lab in network namespaces: a client, BIRD with ECMP, \
             and two edge nodes that run felis",
        );
        let lab = Lab::new();
        let client = lab.host("client");
        let router = lab.host("router");
        lab.cable(
            (&client, "eth0", "203.0.113.2/24"),
            (&router, "client", "203.0.113.1/24"),
        );
        client.run("ip route add default via 203.0.113.1");
        router.act_as_router();

        let mut config = "router id 203.0.113.1; protocol device {} protocol kernel \
                          { ipv4 { export all; }; merge paths; }"
            .to_owned();
        let edges = [("edge1", 1), ("edge2", 5)].map(|(name, first)| {
            let host = lab.host(name);
            let gateway = format!("192.0.2.{first}");
            let address = format!("192.0.2.{}", first + 1);
            lab.cable(
                (&host, "eth0", &format!("{address}/30")),
                (&router, name, &format!("{gateway}/30")),
            );
            host.run(&format!("ip route add default via {gateway}"));
            write!(
                config,
                "protocol bgp {name} {{ local as 65000; neighbor {address} as 65001; \
                 ipv4 {{ import all; export none; }}; }}"
            )
            .ok();
            let service = Service::http(&host, 80);
            let felis = Felis::start(&host, binary, &edge_config(&address, &gateway));
            Edge {
                sink: Sink::open(&host, VIP),
                felis,
                service,
            }
        });

        let bird = Bird::start(&router, &config);
        Self {
            _flow: Flow::start(&client, VIP, Duration::from_micros(500)),
            edges,
            bird,
            client,
        }
    }

    pub fn play(&self) {
        let [first, second] = &self.edges;
        step(&format!(
            "Both services are healthy, so both nodes announce {VIP}"
        ));
        self.wait_for_next_hops(&["edge1", "edge2"]);
        self.show_rates(|[one, two]| one.passed > 0.0 && two.passed > 0.0);

        step("Breaking edge1's service");
        first.service.fail("/healthz");
        self.wait_for_next_hops(&["edge2"]);
        quote(&format!(
            "edge1 says: {}",
            first.felis.vip("web")["reason"]
                .as_str()
                .unwrap_or_default()
        ));
        self.show_rates(|[one, two]| one.passed + one.dropped == 0.0 && two.passed > 0.0);

        step(
            "Stragglers: a stale static route keeps sending some traffic to edge1, \
             and XDP drops it",
        );
        self.bird
            .host
            .run(&format!("ip route add {VIP} via 192.0.2.2 table 7"));
        self.bird.host.run("ip rule add iif lo table 7");
        let stragglers = Flow::start(&self.bird.host, VIP, Duration::from_millis(2));
        let delivered = first.sink.received();
        self.show_rates(|[one, _]| one.passed == 0.0 && one.dropped > 0.0);
        let sent = stragglers.stop();
        assert_eq!(
            first.sink.received(),
            delivered,
            "a straggler reached the service"
        );
        quote(&format!(
            "{sent} were sent, and {} reached the service",
            first.sink.received() - delivered
        ));
        for (map, arguments) in [
            ("vips", "dump pinned pins/vips"),
            ("counters", "lookup pinned pins/counters key 0 0 0 0"),
        ] {
            let dump = first.felis.host.run(&format!("bpftool map {arguments}"));
            assert!(dump.contains("drop"), "the {map} map shows no drop");
            quote(&format!(
                "\nedge1$ bpftool map {arguments}\n{}",
                dump.split_whitespace()
                    .collect::<Vec<_>>()
                    .join(" ")
                    .replace("},{", "},\n    {")
            ));
        }

        step("Mending edge1's service");
        first.service.mend("/healthz");
        self.wait_for_next_hops(&["edge1", "edge2"]);
        self.show_rates(|[one, two]| one.passed > 0.0 && one.dropped == 0.0 && two.passed > 0.0);
        assert_eq!(
            second
                .felis
                .metric(r#"felis_vip_transitions_total{vip="web",to="withdrawn"}"#),
            Some(0.0)
        );
        quote(&format!(
            "\nedge1$ felis status\n{}",
            first.felis.cli("status").text
        ));
    }

    fn wait_for_next_hops(&self, expected: &[&str]) {
        let started = Instant::now();
        let route = wait_for("the router's route", || {
            let route = self.bird.host.run(&format!("ip route show {VIP}"));
            ["edge1", "edge2"]
                .iter()
                .all(|edge| route.contains(edge) == expected.contains(edge))
                .then_some(route)
        });
        quote(&format!(
            "after {:.2?}, router$ ip route show {VIP}\n{route}",
            started.elapsed()
        ));
    }

    /// Waits until the packets a second that each edge passes and drops are as expected, and shows
    /// them.
    fn show_rates(&self, expected: impl Fn([Rates; 2]) -> bool) {
        let read = || {
            (
                Instant::now(),
                self.edges.each_ref().map(|edge| edge.felis.packets("web")),
            )
        };
        let rates = wait_for("the traffic", || {
            let (started, before) = read();
            std::thread::sleep(Duration::from_secs(1));
            let (ended, after) = read();
            let rate = |from: u64, to: u64| (to - from) as f64 / (ended - started).as_secs_f64();
            let rates = [0, 1].map(|edge| {
                let (passed_before, dropped_before) = before[edge];
                let (passed, dropped) = after[edge];
                Rates {
                    passed: rate(passed_before, passed),
                    dropped: rate(dropped_before, dropped),
                }
            });
            expected(rates).then_some(rates)
        });

        for (edge, Rates { passed, dropped }) in self.edges.iter().zip(rates) {
            quote(&format!(
                "{}: {passed:5.0} packets/s passed, {dropped:5.0} dropped",
                edge.felis.host.name
            ));
        }
    }

    pub fn offer(&self) {
        let first = &self.edges[0].felis;
        let on = |host: &Host| {
            format!(
                "sudo nsenter -t {} -m --net={} --wdns={}",
                first.process.id(),
                host.namespace().display(),
                host.path("").display()
            )
        };
        step("The lab stays up until Ctrl-C. In another terminal, try:");
        quote(&format!(
            "alias edge1='{}'\nalias router='{}'\nalias client='{}'",
            on(&first.host),
            on(&self.bird.host),
            on(&self.client)
        ));
        quote(&format!("alias felis='edge1 {}'", first.binary.display()));
        for command in [
            "felis top -c felis.toml",
            "felis drain --wait -c felis.toml",
            "felis undrain -c felis.toml",
        ] {
            quote(command);
        }

        quote(&format!(
            "client curl -s {VIP}\nrouter birdc -s bird.sock show route all\n\
             edge1 bpftool map dump pinned pins/vips"
        ));
        loop {
            std::thread::park();
        }
    }
}

fn edge_config(address: &str, gateway: &str) -> String {
    format!(
        r#"router = {{ asn = 65001, router_id = "{address}" }}
bgp.neighbors = [{{ name = "router", address = "{gateway}", peer_asn = 65000 }}]

[[vips]]
name = "web"
prefix = "{VIP}/32"
manage_address = true
check = {{ type = "http", interval = "250ms", timeout = "200ms", rise = 2, fall = 2, http.url = "/healthz" }}
policy = {{ fail_action = "withdraw" }}"#
    )
}
