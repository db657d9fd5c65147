//! Several nodes with nginx behind BIRD's ECMP, and a client.

use std::{fmt::Write, path::Path};

use crate::{Bird, Connection, Connections, Felis, Host, Lab, Process, nginx, wait_eq, wait_until};

#[derive(Clone, Copy)]
#[allow(clippy::struct_excessive_bools, reason = "each is a choice of its own")]
pub struct FleetPlan {
    pub nodes: usize,
    /// The family of `site.nodes`.
    pub over_ipv6: bool,
    /// Whether the nodes are on one bridge, rather than a link each.
    pub share_a_link: bool,
    /// Whether each node has its addresses on a bridge, `br0`, above its card.
    pub bridged: bool,
    /// Whether the nodes run the filter, and so keep connections.
    pub has_filter: bool,
    /// How many of the last nodes the caller will plug in and start.
    pub external: usize,
    /// Dotted keys for the start of each node's file.
    pub keys: &'static str,
}

impl FleetPlan {
    pub const fn of(nodes: usize) -> Self {
        Self {
            nodes,
            over_ipv6: false,
            share_a_link: false,
            bridged: false,
            has_filter: true,
            external: 0,
            keys: "",
        }
    }

    /// Nodes count from 1. Each is host `number + 1` of its subnet, and the router is host 1.
    pub fn subnet(self, number: usize) -> [String; 2] {
        let subnet = if self.share_a_link { 99 } else { number };
        [
            format!("198.18.{subnet}."),
            format!("2001:db8:a:{subnet}::"),
        ]
    }

    fn addresses(self, number: usize, host: usize) -> String {
        let [ipv4, ipv6] = self.subnet(number);
        format!("{ipv4}{host}/24 {ipv6}{host}/64")
    }

    /// A node's address, as `site.nodes` has it.
    pub fn address(self, number: usize) -> String {
        format!(
            "{}{}",
            self.subnet(number)[usize::from(self.over_ipv6)],
            number + 1
        )
    }

    pub fn file(self, number: usize) -> String {
        let [subnet, _] = self.subnet(number);
        let nodes: Vec<_> = (1..=self.nodes).map(|other| self.address(other)).collect();
        let file = format!(
            "{}\nrouter = {{ asn = 65001, router_id = '{subnet}{}' }}\n\
             bgp.neighbors = [{{ name = 'tor', address = '{subnet}1', peer_asn = 65000 }}]\n\
             site = {{ nodes = {nodes:?}, key = ['{}'] }}\n{}",
            self.keys,
            number + 1,
            Fleet::KEY,
            Fleet::VIP
        );
        if self.has_filter {
            file
        } else {
            format!(
                "xdp.enabled = false\n{}",
                file.replace("keep_connections = true", "")
            )
        }
    }
}

pub struct Fleet {
    pub lab: Lab,
    pub plan: FleetPlan,
    pub client: Host,
    pub bird: Bird,
    pub nodes: Vec<Felis>,
    _servers: Vec<Process>,
}

impl Fleet {
    pub const KEY: &str = "a key for the lab alone";
    pub const ADDRESSES: [&str; 2] = ["198.51.100.10", "2001:db8:f::10"];
    pub const VIP: &str = "[[vips]]\nname = 'web'\nprefixes = ['198.51.100.10', '2001:db8:f::10']\n\
        manage_address = true\nkeep_connections = true\ncheck = { type = 'always' }\n";

    /// Returns when the router spreads the VIP over all the nodes, and each hears the others.
    pub fn start(binary: &Path, plan: FleetPlan) -> Self {
        let lab = Lab::new();
        let router = lab.host("router");
        let client = Self::client_behind(&lab, &router);
        if plan.share_a_link {
            router.run("ip link add lan up type bridge");
            for address in plan.addresses(0, 1).split(' ') {
                router.run(&format!("ip address add {address} dev lan"));
            }
        }
        Self::make_certificate(&client);

        let mut config = "router id 203.0.113.1; protocol device {} \
            protocol kernel { ipv4 { export all; }; merge paths on limit 64; } \
            protocol kernel { ipv6 { export all; }; merge paths on limit 64; }"
            .to_owned();

        let started = plan.nodes - plan.external;
        let hosts: Vec<_> = (1..=started)
            .map(|number| Self::plug_in(&lab, &router, plan, number))
            .collect();
        for number in 1..=plan.nodes {
            write!(
                config,
                "protocol bgp node{number} {{ local as 65000; neighbor {}{} as 65001; \
                 error wait time 1, 1; \
                 ipv4 {{ import all; export none; }}; ipv6 {{ import all; export none; }}; }}",
                plan.subnet(number)[0],
                number + 1
            )
            .ok();
        }

        let bird = Bird::start(&router, &config);
        let servers = hosts
            .iter()
            .map(|host| Self::serve(host, &client))
            .collect();
        let nodes = (1..)
            .zip(&hosts)
            .map(|(number, host)| Felis::start(host, binary, &plan.file(number)));
        let fleet = Self {
            lab,
            plan,
            nodes: nodes.collect(),
            client,
            bird,
            _servers: servers,
        };
        fleet.wait_for_routes_without(&(started..plan.nodes).collect::<Vec<_>>());
        for felis in &fleet.nodes {
            wait_eq(
                || felis.metric("felis_site_node_up"),
                Some((started - 1) as f64),
            );
        }
        fleet
    }

    fn client_behind(lab: &Lab, router: &Host) -> Host {
        router.act_as_router();
        let client = lab.host("client");
        lab.cable(
            (&client, "eth0", "203.0.113.2/24 2001:db8:c::2/64"),
            (router, "client", "203.0.113.1/24 2001:db8:c::1/64"),
        );
        client.act_as_wire("eth0");
        for gateway in ["203.0.113.1", "2001:db8:c::1"] {
            client.run(&format!("ip route add default via {gateway}"));
        }
        client
    }

    fn plug_in(lab: &Lab, router: &Host, plan: FleetPlan, number: usize) -> Host {
        let mut host = lab.host(&format!("node{number}"));
        host.has_hostname = true;
        let gateway = if plan.share_a_link {
            String::new()
        } else {
            plan.addresses(number, 1)
        };
        lab.cable((&host, "eth0", ""), (router, &host.name, &gateway));
        let mut device = "eth0";
        if plan.bridged {
            device = "br0";
            host.run("ip link add br0 up type bridge");
            host.run("ip link set eth0 master br0");
        }
        for address in plan.addresses(number, number + 1).split(' ') {
            host.run(&format!("ip address add {address} dev {device}"));
        }
        if plan.share_a_link {
            router.run(&format!("ip link set {} master lan", host.name));
        }
        host.act_as_wire("eth0");
        router.act_as_wire(&host.name);
        for subnet in plan.subnet(number) {
            host.run(&format!("ip route add default via {subnet}1"));
        }
        host
    }

    /// Leaves `cert.pem` and `key.pem`, for the name `example.com`, on that host.
    pub fn make_certificate(host: &Host) {
        host.run(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab \
             -addext subjectAltName=DNS:example.com -addext basicConstraints=CA:false \
             -keyout key.pem -out cert.pem",
        );
    }

    /// nginx on ports 80 and 443, with the replies that a `Connection` expects.
    pub fn serve(host: &Host, with_certificate: &Host) -> Process {
        let server = format!(
            "server {{ listen [::]:80 ipv6only=off; listen [::]:443 ssl ipv6only=off; \
             ssl_certificate {}; ssl_certificate_key {}; {} }}",
            with_certificate.path("cert.pem").display(),
            with_certificate.path("key.pem").display(),
            Self::replies(&host.name)
        );
        nginx(host, &server, "127.0.0.1:80")
    }

    /// Gives each node a container with nginx, to which DNAT sends port 8080.
    pub fn start_containers(&self) -> Vec<(Host, Process)> {
        let start = |felis: &Felis| {
            let node = &felis.host;
            let container = self.lab.host(&format!("{}-container", node.name));
            self.lab.cable(
                (&container, "eth0", "172.16.0.2/24 fd00::2/64"),
                (node, "container", "172.16.0.1/24 fd00::1/64"),
            );
            for gateway in ["172.16.0.1", "fd00::1"] {
                container.run(&format!("ip route add default via {gateway}"));
            }
            node.act_as_router();
            node.load_rules("table inet nat { chain c { type nat hook prerouting priority dstnat; \
             tcp dport 8080 dnat ip to 172.16.0.2:80; tcp dport 8080 dnat ip6 to [fd00::2]:80; }; }");
            let server = Self::serve(&container, &self.client);
            (container, server)
        };
        self.nodes.iter().map(start).collect()
    }

    /// Caddy, with HTTP/3 on port 8443. It replies with the host's name.
    pub fn serve_http3(host: &Host, addresses: &[&str], with_certificate: &Host) -> Process {
        // On a wildcard socket it would reply from the wrong address.
        let addresses = addresses.join(" ");
        let [certificate, key] = ["cert.pem", "key.pem"].map(|name| with_certificate.path(name));
        let file = format!(
            "{{\nadmin off\nauto_https off\nservers {{\nprotocols h1 h3\n}}\n}}\n\
             :8443 {{\nbind {addresses}\ntls {} {}\nrespond {}\n}}\n",
            certificate.display(),
            key.display(),
            host.name
        );
        host.write("Caddyfile", file);
        let mut command = host.line("caddy run --config Caddyfile --adapter caddyfile");
        for variable in ["XDG_DATA_HOME", "XDG_CONFIG_HOME"] {
            command.env(variable, host.path(""));
        }
        let caddy = Process::start(command, host.path("caddy.log"));
        wait_until("Caddy's UDP port", || {
            caddy.log().contains("server running")
        });
        caddy
    }

    /// nginx's directives for those replies, on the node of this name.
    pub fn replies(name: &str) -> String {
        format!(
            "keepalive_requests 1000000; keepalive_timeout 1h; set $padding {}; \
             return 200 '{name}\\n$padding$padding\\n';",
            "d".repeat(3000)
        )
    }

    /// Where the nth connection goes: the families take turns.
    pub fn endpoint(nth: usize, port: u16) -> String {
        let address = Self::ADDRESSES[nth % 2].parse().expect("an address");
        std::net::SocketAddr::new(address, port).to_string()
    }

    /// Busy connections without TLS.
    pub fn busy_connections(&self, count: usize) -> Connections {
        let open = (0..count).map(|nth| Connection::plain(&self.client, &Self::endpoint(nth, 80)));
        Connections::keep_busy(open.collect())
    }

    /// Waits until the router sends both families to every node but these, by position.
    #[track_caller]
    pub fn wait_for_routes_without(&self, absent: &[usize]) {
        wait_until("the router's next hops", || {
            [0, 1].into_iter().all(|family| {
                let line = format!(
                    "ip {} route show {}",
                    ["-4", "-6"][family],
                    Self::ADDRESSES[family]
                );
                let route = self.bird.host.run(&line);
                (1..=self.plan.nodes).all(|number| {
                    let hop = format!("via {}{} ", self.plan.subnet(number)[family], number + 1);
                    route.contains(&hop) != absent.contains(&(number - 1))
                })
            })
        });
    }

    /// Gives each node its file as `edit` changes it, one take-over after another.
    pub fn restart_all(&mut self, edit: impl Fn(String) -> String) {
        for (number, felis) in (1..).zip(&mut self.nodes) {
            Felis::configure(&felis.host, &edit(self.plan.file(number)));
            felis.take_over();
        }
    }

    /// The sum over the nodes of the series that start so.
    #[allow(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "they are counts"
    )]
    pub fn metric(&self, series: &str) -> u64 {
        let values = self.nodes.iter().filter_map(|felis| felis.metric(series));
        values.sum::<f64>() as u64
    }
}
