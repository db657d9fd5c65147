//! The rack of `docs/routers.md`, with a client behind both routers.

use std::path::Path;

use crate::{Bird, Felis, Fleet, Frr, Host, Lab, Process, documented, wait_eq};

pub struct Rack {
    pub lab: Lab,
    pub client: Host,
    pub tors: [Host; 2],
    pub nodes: [Host; 2],
    pub frr: Option<Frr>,
    pub bird: Bird,
    _dns: [Process; 2],
}

impl Rack {
    pub const DNS: &str = "198.51.100.53";

    #[allow(
        clippy::new_without_default,
        reason = "it changes the thread, which a default should not"
    )]
    pub fn new() -> Self {
        let lab = Lab::new();
        let client = lab.host("client");
        let nodes = ["node1", "node2"].map(|name| lab.host(name));
        let tors = ["tor1", "tor2"].map(|name| lab.host(name));
        for host in nodes.iter().chain([&client]) {
            host.hash_five_tuples();
            host.sysctl("ipv6/conf/default/accept_ra", "0");
        }
        client.run("ip address add 203.0.113.99/32 dev lo");
        for (number, tor) in (1..).zip(&tors) {
            Self::plug_in(&lab, tor, number, &client, &nodes);
        }
        Self::route_client(&client);

        let dns = nodes.each_ref().map(|node| {
            node.run(&format!(
                "ip address add {}/32 dev lo",
                Self::address_of(node)
            ));
            node.start(
                "dnsmasq",
                "dnsmasq -d --no-resolv --no-hosts --conf-file=/dev/null \
                 --host-record=example.com,192.0.2.7",
            )
        });
        Self {
            frr: Some(Frr::start(&tors[0], &documented("frr rack"))),
            bird: Bird::start(&tors[1], &documented("bird rack")),
            lab,
            client,
            tors,
            nodes,
            _dns: dns,
        }
    }

    fn plug_in(lab: &Lab, tor: &Host, number: u8, client: &Host, nodes: &[Host; 2]) {
        tor.act_as_router();
        let [near, far] = [1, 2].map(|host| format!("203.0.113.{}", 4 * number + host));
        lab.cable(
            (client, &format!("tor{number}"), &format!("{near}/30")),
            (tor, "client", &format!("{far}/30")),
        );
        tor.run(&format!("ip route add 203.0.113.99 via {near}"));

        for (port, node) in (1..).zip(nodes) {
            let is_fixed = number == 2;
            node.sysctl(
                "ipv6/conf/default/addr_gen_mode",
                if is_fixed { "1" } else { "0" },
            );
            lab.cable(
                (
                    node,
                    &format!("up{number}"),
                    if is_fixed { "fe80::2/64" } else { "" },
                ),
                (tor, &format!("down{port}"), ""),
            );
        }
    }

    fn route_client(client: &Host) {
        client.run(
            "ip route replace default src 203.0.113.99 nexthop via 203.0.113.6 nexthop via \
             203.0.113.10",
        );
    }

    fn address_of(node: &Host) -> String {
        node.name.replace("node", "192.0.2.1")
    }

    /// Puts a new FRR with other addresses, and another ASN, in the first router's place.
    pub fn swap_first_router(&mut self) {
        self.frr = None;
        for interface in ["client", "down1", "down2"] {
            self.tors[0].run(&format!("ip link delete {interface}"));
        }
        self.tors[0] = self.lab.host("spare");
        Self::plug_in(&self.lab, &self.tors[0], 1, &self.client, &self.nodes);
        Self::route_client(&self.client);
        self.frr = Some(Frr::start(
            &self.tors[0],
            &documented("frr rack").replace("65101", "65103"),
        ));
    }

    /// Starts felis on both nodes, and waits until each has its default route over both routers.
    pub fn start(&self, binary: &Path) -> [Felis; 2] {
        let daemons = self.nodes.each_ref().map(|node| {
            Felis::configure(
                node,
                &documented("toml rack").replace("schema = \"v1\"", ""),
            );
            let mut command = Felis::run_command(node, binary);
            command.env("NODE", Self::address_of(node));
            Felis::launch(node, binary, command)
        });
        for felis in &daemons {
            Self::wait_until_whole(felis);
        }
        daemons
    }

    #[track_caller]
    pub fn wait_until_whole(felis: &Felis) {
        wait_eq(|| felis.metric("felis_default_route_next_hops"), Some(4.0));
        wait_eq(|| felis.metric("felis_vip_neighbors"), Some(4.0));
    }

    /// Readies the nodes to be a site, with `Fleet::VIP` and its servers.
    pub fn site(&self) -> RackSite<'_> {
        for (number, tor) in (1..).zip(&self.tors) {
            self.client.act_as_wire(&format!("tor{number}"));
            for (port, node) in (1..).zip(&self.nodes) {
                tor.act_as_wire(&format!("down{port}"));
                node.act_as_wire(&format!("up{number}"));
            }
        }
        Fleet::make_certificate(&self.client);
        RackSite {
            nodes: &self.nodes,
            _servers: self
                .nodes
                .each_ref()
                .map(|node| Fleet::serve(node, &self.client)),
        }
    }

    /// Waits until each router spreads `Fleet::VIP` over this many nodes.
    #[track_caller]
    pub fn wait_for_next_hops(&self, count: usize) {
        for tor in &self.tors {
            wait_eq(
                || {
                    tor.run("ip route show 198.51.100.10")
                        .matches("via")
                        .count()
                },
                count,
            );
        }
    }

    /// Has the first router drop all that passes between it and the first node, or no longer.
    pub fn set_cut(&self, is_cut: bool) {
        let chain = |hook, end| {
            format!("chain {hook} {{ type filter hook {hook} priority 0; {end} down1 drop; }};")
        };
        let rules = format!(
            "table inet cut {{ {} {} }}",
            chain("prerouting", "iifname"),
            chain("postrouting", "oifname")
        );
        self.tors[0].write("cut.nft", if is_cut { &*rules } else { "flush ruleset" });
        self.tors[0].run("nft -f cut.nft");
    }
}

pub struct RackSite<'a> {
    nodes: &'a [Host; 2],
    _servers: [Process; 2],
}

impl RackSite<'_> {
    /// Starts felis on one node, and waits until it has its default routes.
    pub fn start(&self, position: usize, binary: &Path) -> Felis {
        let node = &self.nodes[position];
        let site = format!(
            "site = {{ nodes = ['192.0.2.11', '192.0.2.12'], key = '{}' }}",
            Fleet::KEY
        );
        Felis::configure(
            node,
            &(documented("toml rack").replace("schema = \"v1\"", &site) + Fleet::VIP),
        );
        let mut command = Felis::run_command(node, binary);
        command.env("NODE", Rack::address_of(node));
        let felis = Felis::launch(node, binary, command);
        wait_eq(|| felis.metric("felis_default_route_next_hops"), Some(4.0));
        felis
    }
}
