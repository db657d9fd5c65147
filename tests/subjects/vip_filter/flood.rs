//! A VIP's `filter` on a real interface.

use std::{net::Ipv4Addr, time::Duration};

use fastrand::Rng;
use felis_lab::{
    Felis, Fleet, FleetPlan, Flow, Host, Process, Queries, Site, Terminal, frame::datagram,
    wait_eq, wait_until,
};

use crate::{HEAD, binary, start};

const VIP: &str = "198.51.100.53";

type MakeFrame = fn(&mut Rng) -> Vec<u8>;

fn filtered(felis: &Felis, reason: &str) -> f64 {
    let series = format!("felis_vip_filtered_packets_total{{vip=\"dns\",reason=\"{reason}\"}}");
    felis.metric(&series).unwrap()
}

/// unbound on the edge, and a host behind the router.
fn dns_site() -> (Site, Host, Process) {
    let site = Site::new();
    let outsider = site.lab.host("outsider");
    site.lab.cable(
        (&outsider, "eth0", "203.0.113.2/24"),
        (&site.router, "eth1", "203.0.113.1/24"),
    );
    site.router.sysctl("ipv4/ip_forward", "1");
    outsider.run("ip route add default via 203.0.113.1");
    site.edge.run("ip route add default via 192.0.2.1");
    site.edge.add_to_loopback(VIP);
    site.edge.write(
        "unbound.conf",
        format!(
            "server:\ninterface: {VIP}\naccess-control: 0.0.0.0/0 allow\nusername: ''\nchroot: ''\n\
             directory: ''\npidfile: ''\nuse-syslog: no\nso-rcvbuf: 16m\n\
             local-data: 'example.com A 192.0.2.80'\n"
        ),
    );
    let unbound = site.edge.start("unbound", "unbound -d -c unbound.conf");
    site.edge.wait_for_port(&format!("{VIP}:53"));
    (site, outsider, unbound)
}

#[test]
fn top_names_what_stops_each_flood() {
    let (site, client, _unbound) = dns_site();
    let mut file = format!(
        "{HEAD}{}filter.per_source_pps = 2000\n",
        Site::constant_vip("dns", VIP)
    );
    let felis = start(&site, &file);
    felis.wait_for_state("dns", "announced");
    let queries = Queries::start(&client, VIP);
    queries.wait_until_all_are_answered();

    let floods: [(MakeFrame, _, _); 3] = [
        (
            from_one_network,
            "source",
            "felis block 100.64.7.0/24 --vip dns",
        ),
        (
            reflected,
            "source_port",
            "filter.deny_source_ports = [\"udp/123\"]",
        ),
        (later_fragment, "fragment", "filter.fragments = \"drop\""),
    ];
    for (make, reason, remedy) in floods {
        let flood = Flow::forged(&site.router, VIP.parse().unwrap(), 6000, make);
        wait_until("the flood", || flood.sent() > 0);
        felis.cli("top --sources").expect(0, remedy);
        assert!(filtered(&felis, reason) < 1.0);
        let top = Terminal::open(&felis, "top --sources dns");
        top.wait_for(&[remedy, "udp/53"]);
        top.press("q");
        if let Some(command) = remedy.strip_prefix("felis ") {
            felis.cli(command).expect(0, "blocked");
        } else {
            file.extend([remedy, "\n"]);
            assert_eq!(felis.reload(&file)["outcome"], "applied");
        }

        queries.wait_until_all_are_answered();
        let before = queries.sent();
        wait_until(reason, || filtered(&felis, reason) > 12_000.0);
        let lost = queries.wait_until_all_are_answered().len() as u64;
        assert!(100 * lost <= queries.sent() - before, "{lost} were lost");
        let after = felis.cli("top --sources").text;
        assert!(!after.contains("to stop"), "{after}");
    }
    felis
        .cli("top --sources --by network")
        .expect(0, "203.0.113.0/24");
    felis
        .cli("status")
        .expect(0, "denies source ports udp/123; drops fragments");
}

fn to_dns(source: u32, port: u16) -> Vec<u8> {
    let to = format!("{VIP}:53").parse().unwrap();
    datagram((Ipv4Addr::from_bits(source), port).into(), to, &[0; 40])
}

fn from_one_network(random: &mut Rng) -> Vec<u8> {
    to_dns(0x6440_0700 + random.u32(..256), random.u16(1024..))
}

fn reflected(random: &mut Rng) -> Vec<u8> {
    to_dns(0x6450_0000 + random.u32(..1 << 20), 123)
}

fn later_fragment(random: &mut Rng) -> Vec<u8> {
    let mut frame = reflected(random);
    frame[21] = 185;
    frame
}

#[test]
fn unbound_answers_through_floods() {
    let (site, attacker, _unbound) = dns_site();
    let keys = "filter = { allow = ['udp/53', 'tcp/53'], per_source_pps = 1000 }";
    let mut felis = start(
        &site,
        &format!("{HEAD}{}{keys}", Site::constant_vip("dns", VIP)),
    );
    felis.wait_for_state("dns", "announced");
    let queries = Queries::start(&site.router, VIP);
    queries.wait_until_all_are_answered();

    let mut sent = Vec::new();
    for (port, reason) in [(11211, "port"), (53, "rate")] {
        let flood = Flow::to_port(&attacker, VIP, port, Duration::ZERO);
        wait_until(reason, || filtered(&felis, reason) > 20_000.0);
        felis.take_over();
        assert_eq!(queries.wait_until_all_are_answered(), []);
        let sources = felis.http("GET /api/v1/vips/dns/sources").json();
        assert_eq!(sources["sources"][0]["name"], "203.0.113.2");
        assert_eq!(sources["sources"][1]["name"], "192.0.2.1");
        assert_eq!(sources["sources"][1]["dropped_pps"], 0.0);
        assert_eq!(sources["ports"][0]["name"], format!("udp/{port}"));
        sent.push(flood.stop());
    }

    // Every one was counted, by three daemons, and none reached the kernel.
    wait_eq(|| filtered(&felis, "port"), sent[0] as f64);
    assert!(site.edge.run("nstat -asz UdpNoPorts").contains(" 0 "));
    assert_eq!(felis.packets("dns").1, 0);
    felis
        .cli("status")
        .expect(0, "allows tcp/53, udp/53; 1000/s a source");
}

#[test]
fn probe_from_vip_gets_replies() {
    let site = Site::new();
    let _service = felis_lab::Service::http(&site.router, 80);
    let _echo = site.router.start("echo", "socat UDP-RECVFROM:7,fork PIPE");
    site.edge.add_to_loopback(VIP);
    let from_vip = format!("bind={VIP}");
    let checks = format!(
        "[{{ name = 'tcp', type = 'exec', timeout = '900ms', exec.command = ['curl', '-f', \
         '--interface', '{VIP}', '192.0.2.1'] }}, {{ name = 'udp', type = 'exec', timeout = \
         '900ms', \
         exec.command = ['sh', '-c', 'echo a | socat -t 0.3 - UDP:192.0.2.1:7,{from_vip} | grep \
         a'] }}, \
         {{ type = 'ping', timeout = '900ms', ping = {{ dst_ip = '192.0.2.1', src_ip = '{VIP}' }} \
         }}]"
    );
    let vip = format!(
        "[[vips]]\nname = 'dns'\nprefix = '{VIP}'\nchecks = {checks}\nfilter.allow = 'udp/53'\n\
         policy.drop_after = 'never'\n"
    );
    let felis = start(&site, &format!("{HEAD}{vip}"));
    felis.wait_for_state("dns", "announced");

    // A server on such a port is no way in.
    let _listener = felis_lab::listen(&site.edge, 40_000);
    let _socket = site
        .edge
        .enter(|| std::net::UdpSocket::bind("0.0.0.0:40000"))
        .unwrap();
    let before = filtered(&felis, "port");
    assert!(
        site.router
            .try_run(&format!(
                "socat -u /dev/null TCP:{VIP}:40000,connect-timeout=0.3"
            ))
            .is_err()
    );
    let _flow = Flow::to_port(&site.router, VIP, 40_000, Duration::from_millis(1));
    wait_until("the drops", || filtered(&felis, "port") > before + 100.0);
}

#[test]
fn kept_connections_pass() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    for (number, felis) in (1..).zip(&fleet.nodes) {
        let file = fleet.plan.file(number) + "filter.allow = 'tcp/80'";
        assert_eq!(felis.reload(&file)["outcome"], "applied");
    }
    let connections = fleet.busy_connections(40);
    fleet.nodes[0].cli("drain --withdraw").expect(0, "drained");
    fleet.wait_for_routes_without(&[0]);
    assert_eq!(connections.broken(), [""; 0]);
    for (felis, verdict) in fleet.nodes.iter().zip(["pass relayed", "relay moved"]) {
        let lines = felis.cli("capture --count 2000");
        lines.expect(0, &format!("web  {verdict}  tcp 203.0.113.2:"));
        lines.expect(0, &format!("web  {verdict}  tcp [2001:db8:c::2]:"));
    }
}

#[test]
fn ntp_clients_are_no_reflection_flood() {
    let site = Site::new();
    let felis = start(&site, &format!("{HEAD}{}", Site::constant_vip("ntp", VIP)));
    felis.wait_for_state("ntp", "announced");
    let _clients = Flow::forged(&site.router, VIP.parse().unwrap(), 2000, |random| {
        let mut frame = reflected(random);
        frame[37] = 123;
        frame
    });
    let top = felis.cli("top --sources --by source-port");
    assert!(
        top.text.contains("udp/123") && !top.text.contains("to stop"),
        "{top:?}"
    );
}
