//! The smallest useful lab: one edge node and one router.

use crate::{Bird, Host, Lab, Service};

/// ```text
/// router eth0 192.0.2.1, 2001:db8::1 ── edge eth0 192.0.2.2, 2001:db8::2
/// ```
/// The router sends every VIP range to the edge whatever BGP says, as one with a stale route would.
pub struct Site {
    pub lab: Lab,
    pub edge: Host,
    pub router: Host,
    /// HTTP on the edge's port 80.
    pub service: Service,
}

impl Site {
    /// The start of a config for the edge, with the router as its neighbor `tor`. More of the
    /// neighbor's keys may follow.
    pub const HEAD: &str = "router = { asn = 65001, router_id = '192.0.2.2' }\n\
                            [[bgp.neighbors]]\nname = 'tor'\naddress = '192.0.2.1'\n\
                            peer_asn = 65000\n";

    #[allow(
        clippy::new_without_default,
        reason = "it changes the thread, which a default should not"
    )]
    pub fn new() -> Self {
        let lab = Lab::new();
        let edge = lab.host("edge");
        let router = lab.host("router");
        lab.cable(
            (&edge, "eth0", "192.0.2.2/24 2001:db8::2/64"),
            (&router, "eth0", "192.0.2.1/24 2001:db8::1/64"),
        );
        for route in [
            "198.51.100.0/24 via 192.0.2.2",
            "198.18.0.0/15 via 192.0.2.2",
            "2001:db8:f::/48 via 2001:db8::2",
        ] {
            router.run(&format!("ip route add {route}"));
        }

        let service = Service::http(&edge, 80);
        Self {
            lab,
            edge,
            router,
            service,
        }
    }

    /// BIRD on the router, with the edge as its protocol `edge`.
    pub fn bird(&self) -> Bird {
        self.bird_with("local as 65000; neighbor 192.0.2.2 as 65001;", "", "")
    }

    /// BIRD with more settings: `session` goes into the protocol, `channel` into both of its
    /// channels, and `rest` beside it.
    pub fn bird_with(&self, session: &str, channel: &str, rest: &str) -> Bird {
        Bird::start(&self.router, &Self::bird_config(session, channel, rest))
    }

    pub fn bird_config(session: &str, channel: &str, rest: &str) -> String {
        let channels = ["ipv4", "ipv6"]
            .map(|family| format!("{family} {{ import all; export none; {channel} }};"))
            .concat();
        let timers = "connect delay time 1; connect retry time 1; error wait time 1, 1;";
        format!(
            "router id 192.0.2.1; protocol device {{}} {rest}\n\
             protocol bgp edge {{ {timers} {channels} {session} }}"
        )
    }

    /// A VIP that is withdrawn as soon as the service fails at `/<name>`. `prefixes` are separated
    /// by spaces.
    pub fn vip(name: &str, prefixes: &str) -> String {
        Self::vip_with(name, prefixes, "", "fail_action = 'withdraw'")
    }

    /// Like `vip`, with more keys for the check, and with this policy.
    pub fn vip_with(name: &str, prefixes: &str, check: &str, policy: &str) -> String {
        let prefixes: Vec<_> = prefixes.split_whitespace().collect();
        let check = if check.contains("interval") {
            check.to_owned()
        } else {
            format!("interval = '200ms', timeout = '190ms', {check}")
        };
        // Not `fall = 1`: on a machine that runs many labs, one probe may be slow.
        let fall = if check.contains("fall") {
            ""
        } else {
            "fall = 3,"
        };
        let http = format!("http = {{ host = '127.0.0.1', url = '/{name}' }}");
        format!(
            "[[vips]]\nname = '{name}'\nprefixes = {prefixes:?}\ncheck = {{ type = 'http', \
             {http}, {fall} {check} }}\npolicy = {{ {policy} }}\n"
        )
    }

    /// `count` VIPs that withdraw, named from `v0` on, each at its number's address.
    pub fn numbered_vips(count: u32, check: &str) -> String {
        let vip = |number| {
            Self::vip_with(
                &format!("v{number}"),
                &Self::address(number).to_string(),
                check,
                "fail_action = 'withdraw'",
            )
        };
        (0..count).map(vip).collect()
    }

    /// A VIP that is always healthy.
    pub fn constant_vip(name: &str, prefixes: &str) -> String {
        let prefixes: Vec<_> = prefixes.split_whitespace().collect();
        format!(
            "[[vips]]\nname = '{name}'\nprefixes = {prefixes:?}\ncheck = {{ type = 'always' }}\n"
        )
    }

    /// The `number`th address of the benchmarking range.
    pub fn address(number: u32) -> std::net::Ipv4Addr {
        (0xc612_0001 + number).into()
    }
}
