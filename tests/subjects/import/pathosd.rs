//! From pathosd, and what stands in for its small commands.

use felis_lab::{Felis, Finished, Lab, Signal, Site, wait_eq, wait_until};

use super::import;
use crate::{HEAD, assert_has, binary, cli, start};

const PATHOSD: &str = r#"
schema: v1
router: { asn: 65001, router_id: 192.0.2.3 }
logging: { level: info, timestamps: false }
otel: { endpoint: "grpc://192.0.2.9:4317", headers: { key: hunter2 } }
bgp:
  hold_time: 0s
  neighbors:
    - name: tor
      address: 192.0.2.1
      peer_asn: "%{ROUTER_ASN}"
      enable_multihop: true
      bfd: { enabled: true }
x-check: &check
  type: http
  interval: 200ms
  timeout: 190ms
  http: { host: 127.0.0.1, url: /web, headers: { X-Format: "%%{literal} 007" } }
vips:
  - { name: web, prefix: 198.51.100.1/32, check: *check }
  - name: standby
    prefix: 198.51.100.2/32
    check: *check
    policy: { announce: { as_path_prepend: 2, communities: ["65001:100"] } }
"#;

#[test]
fn defaults_are_spelled_out() {
    let host = Lab::new().host("host");
    host.write("pathosd.yaml", PATHOSD);
    let (text, notes) = import(&host, "pathosd pathosd.yaml", "imported.toml");
    for words in [
        "peer_asn = \"%{ROUTER_ASN}\"",
        "X-Format = \"%%{literal} 007\"",
        "hold_time = \"90s\"",
        "port = 3784",
        "service_name = \"pathosd\"",
        "required_minimum_receive = \"1s\"",
        "local_pref = 100",
        "listen = \":59179\"",
    ] {
        assert_has(&text, words);
    }
    for words in [
        "logging.timestamps is left out",
        "run `felis validate` on the node",
        "Look at one on the router",
        "an ASN is a placeholder",
    ] {
        assert_has(&notes, words);
    }
    assert!(!notes.contains("hunter2"));
}

/// Runs the import of `file`, and sees the lengths of its two VIPs' paths, healthy and then failed.
fn see_paths(file: &str, flags: &str, healthy: [usize; 2], failed: [usize; 2]) {
    let site = Site::new();
    site.edge.write("pathosd.yaml", file);
    let (text, _) = import(
        &site.edge,
        &format!("pathosd pathosd.yaml{flags}"),
        "imported.toml",
    );
    let bird = site.bird();
    let paths = [
        "[api]\nsocket = 'felis.sock'\n",
        "[paths]\nstate_dir = 'state'\n[xdp]\nenabled = false\n",
    ];
    site.edge
        .write("felis.toml", text.replace("[api]\n", paths[0]) + paths[1]);
    let mut command = Felis::run_command(&site.edge, binary());
    command.env("ROUTER_ASN", "65000");
    let _felis = Felis::launch(&site.edge, binary(), command);
    let lengths = || {
        ["198.51.100.1/32", "198.51.100.2/32"]
            .map(|prefix| bird.wait_for_route("edge", prefix).path.split(' ').count())
    };
    wait_eq(lengths, healthy);
    assert_eq!(
        bird.wait_for_route("edge", "198.51.100.1/32").next_hop,
        "192.0.2.3"
    );
    site.service.fail("/web");
    wait_eq(lengths, failed);
}

#[test]
fn paths_are_kept() {
    see_paths(PATHOSD, "", [1, 3], [7, 9]);
}

#[test]
fn older_paths_are_kept() {
    see_paths(PATHOSD, " --asn-twice", [2, 3], [7, 9]);
}

#[test]
fn an_ibgp_neighbor_ends_the_prepends() {
    let internal = "  neighbors:\n    - { name: core, address: 192.0.2.77, peer_asn: 65001, required: false }\n";
    see_paths(
        &PATHOSD.replace("  neighbors:\n", internal),
        "",
        [1, 1],
        [7, 7],
    );
}

#[test]
fn checks_send_the_host_that_pathosd_sent() {
    let host = Lab::new().host("host");
    host.run("ip route add local 198.51.100.0/24 dev lo");
    host.run("ip address add 2001:db8:f::1 dev lo nodad");
    let server = "server { listen 80; listen [::]:80; listen 8080; return 200 $http_host; }";
    let _nginx = felis_lab::nginx(&host, server, "127.0.0.1:8080");
    for (prefix, keys, sent, has_note) in [
        ("198.51.100.1/32", "", "198.51.100.1:80", false),
        (
            "2001:db8:f::1/128",
            "url: '/?a=%{PATH}'",
            "[2001:db8:f::1]:80",
            false,
        ),
        (
            "198.51.100.1/32",
            "url: 'http://web.example/'",
            "198.51.100.1:80",
            true,
        ),
        (
            "198.51.100.1/32",
            "url: 'http://web.example:8080', host: localhost",
            "localhost:8080",
            true,
        ),
        (
            "198.51.100.1/32",
            "headers: { host: web.example }",
            "198.51.100.1:80",
            true,
        ),
        (
            "198.51.100.1/32",
            "url: 'https://web.example/', proto: http",
            "198.51.100.1:80",
            true,
        ),
        (
            "198.51.100.1/32",
            "tls_server_name: web.example",
            "web.example:80",
            false,
        ),
    ] {
        let http = format!(
            "{{ response_regex: '^{}$', {keys} }}",
            sent.replace('[', "\\[")
        );
        let vip =
            format!("{{ name: v, prefix: '{prefix}', check: {{ type: http, http: {http} }} }}");
        host.write("a.yaml", format!("{ON_LOOPBACK}vips: [{vip}]"));
        let (_, notes) = import(&host, "pathosd a.yaml", "b.toml");
        assert_eq!(
            notes.contains("did not send the `Host`"),
            has_note,
            "{keys}"
        );
        cli(&host, "check -c b.toml --timeout 10s").expect(0, "status 200");
    }
}

/// A router on the same host, as in pathosd's own example.
const ON_LOOPBACK: &str = "
schema: v1
router: { asn: 65001, router_id: 192.0.2.3, local_address: 127.0.0.1 }
bgp:
  listen_port: 1179
  neighbors: [{ name: frr, address: 127.0.0.2, peer_asn: 65000, local_address: 127.0.0.1 }]
";

#[test]
fn a_router_on_loopback_gets_the_routes() {
    let host = Lab::new().host("host");
    let vip = "vips: [{ name: v, prefix: 198.51.100.1/32, check: { type: always } }]";
    host.write("a.yaml", format!("{ON_LOOPBACK}{vip}"));
    let (text, _) = import(&host, "pathosd a.yaml", "b.toml");
    host.write(
        "bird.conf",
        "router id 192.0.2.254; protocol device {}
         protocol bgp { local 127.0.0.2 as 65000; neighbor 127.0.0.1 as 65001; multihop; passive;
                        ipv4 { import all; export none; }; }",
    );
    let _bird = host.start("bird", "bird -f -c bird.conf -s bird.sock");
    host.wait_for_port("127.0.0.2:179");
    host.write(
        "felis.toml",
        text.replace("[api]\n", "[api]\nsocket = 'felis.sock'\n")
            + "[paths]\nstate_dir = 'state'\n",
    );
    let _felis = Felis::launch(&host, binary(), Felis::run_command(&host, binary()));
    wait_until("the route", || {
        host.run("birdc -s bird.sock show route all")
            .contains("BGP.next_hop: 127.0.0.1")
    });
}

#[test]
fn what_is_missing_here_hides_no_mistake() {
    let host = Lab::new().host("host");
    let file = |rise| {
        let http = "{ proto: https, tls_ca_cert: /no/ca.pem, headers: { Key: '%{NOT_SET}' } }";
        let check = format!("{{ type: http, rise: {rise}, http: {http} }}");
        host.write(
            "a.yaml",
            format!("{ON_LOOPBACK}vips: [{{ name: v, prefix: 198.51.100.1/32, check: {check} }}]"),
        );
    };
    file(1);
    cli(&host, "import pathosd a.yaml").expect(0, "run `felis validate` on the node");
    file(-1);
    cli(&host, "import pathosd a.yaml").expect(1, "felis would refuse the result");
}

#[test]
fn tls_keys() {
    let host = Lab::new().host("host");
    let file = |keys| {
        format!(
            "schema = 'v1'\n{HEAD}[[vips]]\nname = 'v'\nprefix = '198.51.100.1'\n[vips.check]\ntype = 'http'\nhttp = {{ {keys} }}"
        )
    };
    host.write("ca.pem", "");
    host.write("a.toml", file("url = 'https://198.51.100.1:8443/', tls_server_name = 'web.example', tls_ca_cert = 'ca.pem'"));
    let (text, _) = import(&host, "pathosd a.toml", "b.toml");
    assert_has(&text, "Host = \"web.example:8443\"");
    assert_has(&text, "tls_system_roots = true");
    host.write("a.toml", file("url = 'https://192.0.2.9/'"));
    let (text, _) = import(&host, "pathosd a.toml", "b.toml");
    assert_has(&text, "tls_server_name = \"198.51.100.1\"");

    host.write(
        "a.toml",
        file("url = 'http://web.example/', proxy = 'socks5://a:hunter2@192.0.2.8'"),
    );
    cli(&host, "import pathosd a.toml").expect(1, "felis would refuse the result");
    host.write("a.toml", "[router\n");
    cli(&host, "import pathosd a.toml").expect(2, "a.toml:1:");
}

#[test]
fn jq_test() {
    let host = Lab::new().host("host");
    host.write("reply.json", r#"{"lag": 3, "nodes": ["a", "b"]}"#);
    let run = |filter| {
        Finished::of(
            host.command(binary())
                .args(["jq-test", filter, "-f", "reply.json"]),
        )
    };
    assert_eq!(run(".lag < 30").text, "true\n");
    run(".nodes[]").expect(0, "\"a\"\n\"b\"\na check would fail");
    run("error(\"no\")").expect(1, "the filter failed");
    run("nosuch").expect(2, "jq has no `nosuch`");
    cli(&host, "jq-test .").expect(1, "the input is not JSON");
}

#[test]
fn healthcheck_flags() {
    let site = Site::new();
    let felis = start(&site, &format!("vips = []\n{HEAD}"));
    for (words, status) in [("healthcheck -q --live", 0), ("healthcheck -q", 1)] {
        let ran = felis.cli(words);
        assert_eq!((ran.code, &*ran.text), (status, ""));
    }
    felis.process.signal(Signal::STOP);
    felis
        .cli("healthcheck --live --timeout 50ms")
        .expect(1, "did not answer within 50ms");
    assert_eq!(felis.cli("healthcheck -q --timeout 50ms").text, "");
}
