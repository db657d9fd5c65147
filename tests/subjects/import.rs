//! `felis import`, and pathosd's small commands.

use felis_lab::{Felis, Finished, Host, Lab, Service, Signal, Site, wait_eq};
use serde_json::{Value, json};

use crate::{HEAD, assert_has, binary, cli, start};

/// Writes the result to a file, and returns it with the notes.
#[track_caller]
fn import(host: &Host, words: &str, file: &str) -> (String, String) {
    let output = host
        .command(binary())
        .arg("import")
        .args(words.split(' '))
        .output()
        .unwrap();
    let [text, notes] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{notes}");
    host.write(file, &text);
    (text, notes)
}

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
fn pathosd_paths_are_kept() {
    let site = Site::new();
    site.edge.write("pathosd.yaml", PATHOSD);
    let (text, notes) = import(&site.edge, "pathosd pathosd.yaml", "imported.toml");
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
    ] {
        assert_has(&notes, words);
    }
    assert!(!notes.contains("hunter2"));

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
    wait_eq(lengths, [2, 3]);
    assert_eq!(
        bird.wait_for_route("edge", "198.51.100.1/32").next_hop,
        "192.0.2.3"
    );
    site.service.fail("/web");
    wait_eq(lengths, [7, 9]);
}

#[test]
fn pathosd_tls_keys() {
    let host = Lab::new().host("host");
    let file = |keys| {
        format!(
            "schema = 'v1'\n{HEAD}[[vips]]\nname = 'v'\nprefix = '198.51.100.1'\n[vips.check]\ntype = 'http'\nhttp = {{ {keys} }}"
        )
    };
    host.write("ca.pem", "");
    host.write("a.toml", file("url = 'https://198.51.100.1:8443/', tls_server_name = 'web.example', tls_ca_cert = 'ca.pem'"));
    let (text, notes) = import(&host, "pathosd a.toml", "b.toml");
    assert_has(&text, "Host = \"web.example:8443\"");
    assert_has(&text, "tls_system_roots = true");
    assert_eq!(notes, "");

    host.write(
        "a.toml",
        file("url = 'http://web.example/', proxy = 'socks5://a:hunter2@192.0.2.8'"),
    );
    cli(&host, "import pathosd a.toml").expect(1, "felis would refuse the result");
    host.write("a.toml", "[router\n");
    cli(&host, "import pathosd a.toml").expect(2, "a.toml:1:");
}

const SERVICES: &str = r#"
# The team's own.
[web.example]
    check_cmd = /usr/bin/curl -sSf -m 5 -o /dev/null
        -H 'Host: web.example' http://127.0.0.1/%(path)s?load=100%%25
    path: ready
    ip_prefix = 198.51.100.1/32

[dns]
check_cmd = dig +short +time=1 @127.0.0.1 example.com SOA -p 5353
Check_Timeout = 30
ip_prefix = 2001:db8:f::53/128
ip_check_disabled = yes

[script]
check_cmd = sh -c 'test "$0" = "%%"{x}' %%{x}
ip_prefix = 198.51.100.3/32

[follows]
check_cmd = curl -L http://127.0.0.1/
ip_prefix = 198.51.100.4/32

[fixed]
check_cmd = false
check_disabled = true
on_disabled = advertise
ip_prefix = 198.51.100.5/32

[retired]
check_cmd = true
check_disabled = true
ip_prefix = 198.51.100.6/32
"#;

#[test]
fn healthchecker_services() {
    let host = Lab::new().host("host");
    let service = Service::http(&host, 80);
    host.run("mkdir services.d");
    host.write("main.conf", "\u{feff}[DEFAULT]\r\ncheck_disabled = false\r\ncheck_timeout = 9.5\r\n[daemon]\r\nipv6 = true\r\n");
    host.write("services.d/team.conf", SERVICES);
    let (text, notes) = import(
        &host,
        "anycast-healthchecker main.conf services.d",
        "vips.toml",
    );
    for words in [
        "type = \"dns\"",
        "query_type = \"SOA\"",
        "timeout = \"5s\"",
        "Host = \"web.example\"",
        "type = \"always\"",
        "fail_action = \"withdraw\"",
    ] {
        assert_has(&text, words);
    }
    for words in [
        "[daemon] is left out",
        "service dns: its timeout is cut to 9s",
        "service follows: its curl is not a simple one",
        "service retired: it is left out",
    ] {
        assert_has(&notes, words);
    }

    Felis::configure(&host, &format!("include = 'vips.toml'\n{HEAD}"));
    cli(&host, "check -c felis.toml --vip web.example").expect(1, "198.51.100.1");
    cli(&host, "check -c felis.toml --skip-local-address --vip web.example --vip script --vip follows --vip fixed").expect(0, "status 200");
    assert_eq!(service.requests("/ready?load=100%25").len(), 1);

    host.write("bad.conf", "[a]\ncheck_disabled = no\ncheck_cmd = true\n");
    cli(&host, "import anycast-healthchecker bad.conf")
        .expect(2, "service a: ip_prefix is missing");
    cli(&host, "import anycast-healthchecker none.conf").expect(2, "cannot read none.conf");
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

const METALLB: &str = "
apiVersion: v1
kind: List
items:
  - kind: BGPPeer
    metadata: { name: tor }
    spec: { myASN: 65001, peerASN: 65000, peerAddress: 192.0.2.1, peerPort: 179, holdTime: 9s,
            keepaliveTime: 0s, password: hunter2, bfdProfile: quick, disableMP: false, vrf: red }
  - kind: BGPPeer
    metadata: { name: core }
    spec: { myASN: 65002, dynamicASN: internal, peerAddress: '2001:db8::1', disableMP: true,
            passwordSecret: {}, nodeSelectors: [{ matchLabels: { rack: a } }] }
  - { kind: BFDProfile, metadata: { name: quick }, spec: { receiveInterval: 50, echoMode: false } }
---
# Nothing but a comment.
---
{ apiVersion: projectcalico.org/v3, kind: BGPPeer, metadata: { name: calico } }
---
kind: IPAddressPool
metadata: { name: public, labels: { zone: dmz } }
spec: { addresses: [198.18.0.7/23, '2001:db8:f::/64'], avoidBuggyIPs: true }
---
kind: IPAddressPool
metadata: { name: inner }
spec: { addresses: [198.51.100.1 - 198.51.100.9], serviceAllocation: { namespaces: [shop] } }
---
kind: IPAddressPool
metadata: { name: lan }
spec: { addresses: [192.0.2.240/28] }
---
kind: L2Advertisement
metadata: { name: lan }
spec: { ipAddressPools: [lan] }
---
kind: Community
metadata: { name: names }
spec: { communities: [{ name: vpn, value: 'large:1:2:3' }] }
---
kind: BGPAdvertisement
metadata: { name: dmz }
spec:
  ipAddressPoolSelectors: [{ matchExpressions: [{ key: zone, operator: In, values: [dmz] }] }]
  communities: [65000:1]
---
kind: BGPAdvertisement
metadata: { name: core }
spec: { ipAddressPools: [public, inner], peers: [core], communities: [vpn], localPref: 40 }
---
kind: BGPAdvertisement
metadata: { name: whole }
spec: { ipAddressPools: [public], aggregationLength: 23, communities: [65000:2] }
";

#[test]
fn metallb_resources_become_values() {
    let host = Lab::new().host("host");
    host.run("mkdir metallb");
    host.write("metallb/all.yml", METALLB);
    let (text, notes) = import(&host, "metallb metallb", "values.yaml");
    let script =
        "import json, sys, yaml; json.dump(yaml.safe_load(open('values.yaml')), sys.stdout)";
    let values = Finished::of(host.command("/usr/bin/python3").args(["-c", script]));
    let values: Value = values.text.parse().unwrap();

    let bgp = json!({
        "hold_time": "9s",
        "listen_port": -1,
        "neighbors": [
            { "name": "tor", "address": "192.0.2.1", "peer_asn": 65000,
              "auth_password": "%{BGP_PASSWORD_1}",
              "bfd": { "enabled": true, "required_minimum_receive": "50ms" } },
            { "name": "core", "address": "2001:db8::1", "peer_asn": "internal",
              "local_asn": 65002, "families": ["ipv6"], "required": false },
        ],
    });
    assert_eq!(values["config"]["bgp"], bgp);
    let pools = json!([
        { "name": "inner", "addresses": ["198.51.100.1 - 198.51.100.9"], "namespaces": ["shop"],
          "neighbors": ["core"],
          "policy": { "announce": { "communities": ["1:2:3"], "local_pref": 40 },
                      "lower_priority": { "local_pref": 20 } } },
        { "name": "public",
          "addresses": ["198.18.0.1-198.18.0.254", "198.18.1.1-198.18.1.254", "2001:db8:f::/64"],
          "policy": { "announce": { "communities": ["65000:1"], "local_pref": 40 },
                      "lower_priority": { "local_pref": 20 },
                      "by_neighbor": { "core": { "communities": ["1:2:3"] } } } },
    ]);
    assert_eq!(values["config"]["kubernetes"]["pools"], pools);
    for note in [
        "IPAddressPool lan is left out: layer 2 mode has no counterpart",
        "BGPAdvertisement whole: felis announces each address",
        "BGPPeer tor: vrf is left out",
        "create secret generic bgp-tor",
        "every neighbor gets the timers of BGPPeer tor",
    ] {
        assert_has(&notes, note);
    }
    assert!(!(text + &notes).contains("hunter2"));
}

#[test]
fn metallb_refusals_say_why() {
    let host = Lab::new().host("host");
    let pool = "kind: IPAddressPool\nmetadata: { name: a }\nspec: { addresses: [192.0.2.240/28] }";
    let old = "kind: ConfigMap\ndata: { config: 'address-pools: []' }";
    for (text, code, complaint) in [
        (
            format!("{pool}\n---\nkind: L2Advertisement\nmetadata: {{ name: a }}"),
            2,
            "layer 2 mode has no counterpart",
        ),
        (pool.into(), 2, "there is no BGPPeer"),
        (old.into(), 2, "before 0.13"),
        (
            METALLB.replace("myASN: 65001, ", ""),
            2,
            "BGPPeer tor: missing field `myASN`",
        ),
        (
            METALLB.replace("name: quick", "name: slow"),
            2,
            "no BFDProfile quick",
        ),
        (METALLB.replace("hunter2,", "'hunter2,"), 2, "line"),
        (
            METALLB.replace(" hunter2", "\u{a0}hunter2"),
            2,
            "no-break space",
        ),
        (METALLB.replace("[vpn]", "[vpm]"), 1, "felis would refuse"),
    ] {
        host.write("all.yaml", text);
        let mut command = host.command(binary());
        let input = std::fs::File::open(host.path("all.yaml")).unwrap();
        let finished = Finished::of(command.args(["import", "metallb", "-"]).stdin(input));
        finished.expect(code, complaint);
        assert!(!finished.text.contains("hunter2"), "{}", finished.text);
    }
}
