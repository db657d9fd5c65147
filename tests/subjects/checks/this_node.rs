//! A verdict is about this node's service, and no other's.

use std::net::UdpSocket;

use felis_lab::{Host, Service, Site, wait_eq, wait_until};

use super::expect;
use crate::{HEAD, assert_has, cli, start};

const VIPS: [&str; 2] = ["198.51.100.10", "2001:db8:f::10"];

/// A VIP for each family, `0` and `1`, that any one of three types of check would announce.
fn eager_vips() -> String {
    let vip = |(name, address)| {
        let timing = "interval = '300ms', timeout = '290ms'";
        format!(
            "[[vips]]\nname = '{name}'\nprefix = '{address}'\nchecks_policy = 'any'\nchecks = [\
             {{ type = 'http', {timing} }}, {{ type = 'ping', {timing} }}, \
             {{ type = 'udp', {timing}, udp = {{ port = 7, require_reply = true }} }}]\n"
        )
    };
    VIPS.iter().enumerate().map(vip).collect()
}

fn serve_vips(host: &Host) -> Service {
    for vip in VIPS {
        host.add_to_loopback(vip);
        let socket = host.enter(|| UdpSocket::bind((vip, 7))).unwrap();
        std::thread::spawn(move || {
            while let Ok((_, from)) = socket.recv_from(&mut [0]) {
                socket.send_to(b"echo", from).ok();
            }
        });
    }
    Service::http(host, 80)
}

fn assert_no_check_passes(site: &Site) {
    let felis = start(site, &format!("{HEAD}{}", eager_vips()));
    for vip in ["0", "1"] {
        felis.wait_for_probes(vip, 12);
        let status = felis.vip(vip);
        assert_eq!(status["state_name"], "withdrawn");
        for check in status["checks"].as_array().unwrap() {
            assert_has(
                &check["last_detail"],
                "another node's answer does not count",
            );
        }
    }
}

fn add_default_routes(host: &Host, ipv4: &str, ipv6: &str) {
    host.run(&format!("ip route add default via {ipv4}"));
    host.run(&format!("ip -6 route add default via {ipv6}"));
}

/// A host behind the edge's `inside`, as a container is.
fn container(site: &Site) -> Host {
    let container = site.lab.host("container");
    site.lab.cable(
        (&site.edge, "inside", "203.0.113.1/24 2001:db8:c::1/64"),
        (&container, "eth0", "203.0.113.2/24 2001:db8:c::2/64"),
    );
    add_default_routes(&container, "203.0.113.1", "2001:db8:c::1");
    container
}

#[test]
fn other_node_earns_no_route() {
    let site = Site::new();
    let node = site.lab.host("other");
    site.lab.cable(
        (&site.router, "eth1", "203.0.113.1/24 2001:db8:c::1/64"),
        (&node, "eth0", "203.0.113.2/24 2001:db8:c::2/64"),
    );
    add_default_routes(&node, "203.0.113.1", "2001:db8:c::1");
    add_default_routes(&site.edge, "192.0.2.1", "2001:db8::1");
    site.router.sysctl("ipv4/ip_forward", "1");
    site.router.sysctl("ipv6/conf/all/forwarding", "1");
    let _service = serve_vips(&node);
    for (vip, gateway) in VIPS.into_iter().zip(["203.0.113.2", "2001:db8:c::2"]) {
        site.router
            .run(&format!("ip route add {vip} via {gateway}"));
        site.edge
            .wait_for_port(&std::net::SocketAddr::new(vip.parse().unwrap(), 80).to_string());
    }
    assert_no_check_passes(&site);
}

#[test]
fn node_on_the_routers_link_earns_no_route() {
    let site = Site::new();
    add_default_routes(&site.edge, "192.0.2.1", "2001:db8::1");
    let _service = serve_vips(&site.router);
    site.edge.wait_for_port("198.51.100.10:80");
    assert_no_check_passes(&site);
}

#[test]
fn local_targets_pass() {
    let site = Site::new();
    add_default_routes(&site.edge, "192.0.2.1", "2001:db8::1");
    let container = container(&site);
    let _service = serve_vips(&container);
    site.edge.run("ip route add 198.51.100.10 via 203.0.113.2");
    site.edge
        .run("ip route add 2001:db8:f::10 via 2001:db8:c::2");
    site.edge.run("ip route add local 198.18.0.1 dev lo");
    site.edge.run("ip route add local 2001:db8:f::11 dev lo");
    site.edge.write(
        "nat.nft",
        "table ip t \
         { chain c { type nat hook output priority 0; ip daddr 198.18.0.2 dnat to 203.0.113.2; ip \
         daddr 198.18.0.3 redirect; }; }",
    );
    site.edge.run("nft -f nat.nft");

    let others = ["198.18.0.1", "2001:db8:f::11", "198.18.0.2", "198.18.0.3"].map(|vip| {
        format!(
            "[[vips]]\nname = '{vip}'\nprefix = '{vip}'\ncheck = {{ type = 'http', \
             timeout = '900ms' }}\n"
        )
    });
    let felis = start(&site, &format!("{HEAD}{}{}", eager_vips(), others.concat()));
    wait_eq(|| felis.metric("felis_check_healthy"), Some(10.0));
}

#[test]
fn name_passes_with_any_address() {
    let site = Site::new();
    site.edge.sysctl("ipv6/conf/all/disable_ipv6", "1");
    site.edge.write(
        "hosts",
        "127.0.0.1 localhost\n::1 localhost\n192.0.2.99 two\n192.0.2.2 two\n",
    );
    site.edge.run("mount --bind hosts /etc/hosts");
    expect(
        &site.edge,
        "2s",
        &[
            (
                "tcp",
                "host = 'localhost', port = 81",
                "fail: cannot connect to 127.0.0.1:81: connection refused",
            ),
            (
                "tcp",
                "host = '::1', port = 80",
                "fail: cannot connect to [::1]:80: this host has no address to send from",
            ),
            ("tcp", "host = 'two', port = 80", "pass"),
        ],
    );
}

fn udp_vip(number: u32, port: u32) -> String {
    format!(
        "[[vips]]\nname = 'v{number}'\nprefix = '{}'\npolicy.fail_action = 'withdraw'\n\
         check = {{ type = 'udp', interval = '200ms', udp = {{ host = '203.0.113.2', \
         port = {port} }} }}\n",
        Site::address(number)
    )
}

#[test]
fn icmp_rate_limit_fools_no_check() {
    let site = Site::new();
    let container = container(&site);
    let open = container.enter(|| UdpSocket::bind("0.0.0.0:500")).unwrap();
    // So that the first probes already meet silence.
    felis_lab::Flow::burst(&site.edge, "203.0.113.2", 20, 1);

    let vips: String = (0..4).map(|number| udp_vip(number, 500 + number)).collect();
    let felis = start(&site, &format!("{HEAD}{vips}"));
    felis.process.wait_for_log("silence passes a `udp` check");
    felis.wait_for_state("v0", "announced");
    wait_until("every closed port to be found", || {
        ["v1", "v2", "v3"]
            .iter()
            .all(|vip| felis.vip(vip)["health_name"] == "unhealthy")
    });
    felis.wait_for_probes("v1", 15);
    assert_eq!(felis.metric("felis_vip_transitions_total"), Some(1.0));

    drop(open);
    let _opened = container.enter(|| UdpSocket::bind("0.0.0.0:501")).unwrap();
    felis.wait_for_state("v0", "withdrawn");
    felis.wait_for_state("v1", "announced");
}

#[test]
fn a_check_takes_no_port_for_longer_than_it_runs() {
    let site = Site::new();
    site.edge.sysctl("ipv4/tcp_tw_reuse", "0");
    site.edge.sysctl("ipv4/ip_local_port_range", "40000 40049");
    let (ending, endings) = std::sync::mpsc::channel();
    let _service = Service::custom(&site.router, 81, move |mut stream| {
        ending
            .send(std::io::Read::read(&mut stream, &mut [0]).ok())
            .ok();
    });

    let check = "{ type = 'tcp', interval = '20ms', timeout = '19ms', fall = 99, tcp = { host = \
                 '192.0.2.1', port = 81 } }";
    let felis = start(
        &site,
        &format!("{HEAD}[[vips]]\nname = 'web'\nprefix = '198.51.100.10'\ncheck = {check}"),
    );
    for _ in 0..150 {
        assert_eq!(
            endings.recv_timeout(felis_lab::TIMEOUT),
            Ok(Some(0)),
            "the server reads an orderly end"
        );
    }
    assert_eq!(felis.vip("web")["state_name"], "announced");
}

#[test]
fn check_matches_daemon() {
    let site = Site::new();
    site.edge.run("cp /bin/true capable");
    site.edge.run("setcap cap_net_raw+ep capable");
    let check = "{ type = 'exec', interval = '9s', timeout = '8s', exec.command = ['sh', '-c', \
                 './capable && echo $(id -u) $(grep Cap /proc/self/status)'] }";
    let felis = start(
        &site,
        &format!("{HEAD}[[vips]]\nname = 'web'\nprefix = '198.51.100.10'\ncheck = {check}"),
    );
    felis.wait_for_state("web", "announced");
    let detail = felis.vip("web")["checks"][0]["last_detail"]
        .as_str()
        .unwrap()
        .replace("\\t", " ");
    cli(&site.edge, "check --config felis.toml").expect(0, &detail);

    // As under the unit, whose user owns the state directory.
    site.edge.run("chown 65534 state");
    felis.cli("check").expect(0, "65534 CapInh");
}
