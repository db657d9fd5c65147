use std::{sync::Arc, time::Duration};

use super::*;

const HEAD: &str = "schema: v1\nrouter: { asn: 65001, router_id: 192.0.2.2 }\n\
                    bgp: { neighbors: [{ name: tor, address: 192.0.2.1, peer_asn: 65000 }] }\n";

fn inputs() -> InMemory {
    let variables = [("ASN", "65001"), ("ODD", "a\"b' #{x}: %{ASN}\\")];
    InMemory {
        variables: variables
            .map(|(name, value)| (name.into(), value.into()))
            .into(),
        ..InMemory::default()
    }
}

/// The first file is the main one.
fn read_all(files: &[(&str, &[u8])], running: Option<&Config>) -> Result<Loaded, InvalidConfig> {
    let mut inputs = inputs();
    inputs.files.extend(
        files
            .iter()
            .map(|(name, content)| (name.into(), content.to_vec())),
    );
    let context = Context {
        inputs: &mut inputs,
        format: None,
        running,
        verify: &mut |_| Ok(()),
    };
    load(files[0].0.as_ref(), context)
}

fn read(name: &str, text: impl AsRef<[u8]>) -> Result<Loaded, InvalidConfig> {
    read_all(&[(name, text.as_ref())], None)
}

/// A file with one neighbor, and these VIPs in YAML.
pub fn with_vips(vips: &str) -> Config {
    read("felis.yaml", format!("{HEAD}vips: {vips}"))
        .unwrap_or_else(|error| panic!("{error}"))
        .config
}

/// A file whose `kubernetes` has these keys too, in YAML.
pub fn with_kubernetes(keys: &str, vips: &str) -> Config {
    let section =
        "namespaces: [shop], node_name: here, pools: [198.51.100.0/28, '2001:db8:f::/64']";
    let text = format!("{HEAD}kubernetes: {{ {section}, {keys} }}\nvips: {vips}");
    let loaded = read("felis.yaml", text);
    loaded.unwrap_or_else(|error| panic!("{error}")).config
}

/// A Service with one cluster IP, and the Secret `game`.
pub fn service(name: &str, addresses: &str, annotation: Option<&str>) -> ServiceSpec {
    let key = SecretKey::parse("game/rcon").unwrap();
    let annotation = annotation.map(|text| Annotation {
        text: text.into(),
        secrets: [(key, Ok("hunter22".into()))].into(),
    });
    ServiceSpec {
        name: name.into(),
        created: jiff::Timestamp::UNIX_EPOCH,
        addresses: addresses
            .split(' ')
            .map(|text| text.parse().unwrap())
            .collect(),
        ports: vec![ProtocolPorts::port(ProtocolPorts::TCP, 80)],
        sharing: None,
        annotation: annotation.map(Arc::new),
        cluster_ips: ClusterIps {
            addresses: vec![[10, 96, 0, 5].into()],
            ports: vec![80],
            are_default_target: false,
        },
    }
}

pub fn service_vip(file: &Config, spec: &ServiceSpec) -> Result<Vip, String> {
    ServiceVips::new(file.kubernetes.as_ref().unwrap(), &mut |_| Ok(())).resolve(spec)
}

#[track_caller]
fn refusal(name: &str, text: impl AsRef<[u8]>) -> String {
    read(name, text).unwrap_err().illustrated()
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let spelled_out = "
        schema: V1
        router: { asn: '0.65001', router_id: 192.0.2.2, local_address: 0.0.0.0 }
        api: { listen: 'localhost:59179', socket: /run/felis/felis.sock, read_header_timeout: 10s, read_timeout: 0.5m,
               write_timeout: 1m, idle_timeout: 1m 60s }
        logging: { level: INFO, format: Text }
        paths: { state_dir: /var/lib/felis, procfs: /proc }
        xdp: { enabled: yes, mode: auto, pin_path: /sys/fs/bpf/felis, exempt: [] }
        bgp:
          hold_time: 1m30s
          keepalive_time: 30000ms
          listen_port: 179
          graceful_restart: true
          shutdown_wait: 5s
          neighbors: [{ name: tor, address: 192.0.2.1, peer_asn: AS65000, port: '179', passive: false, required: true,
                        auth_password: '', bfd: { enabled: false } }]
        vips:
          - name: web
            prefixes: [198.51.100.10/32]
            neighbors: [tor]
            checks_policy: http
            checks:
              - { type: HTTP, name: http, interval: 1s, timeout: 100ms, rise: 1, fall: 3,
                  http: { url: /, proto: http, host: 198.51.100.10, port: 80, method: get, response_codes: 200 } }
            policy:
              fail_action: lower-priority
              announce: { as_path_prepend: 0, local_pref: 100 }
              lower_priority: { as_path_prepend: 6, local_pref: 50, communities: [] }";

    assert_eq!(
        read("a.yml", spelled_out).unwrap().config,
        with_vips("[{ name: web, prefix: 198.51.100.10, check: { type: http } }]")
    );
}

#[test]
fn the_way_a_file_was_saved_does_not_matter() {
    for (name, text) in [
        ("a.toml", include_str!("../../dist/felis.toml")),
        ("a.YAML", include_str!("../../dist/felis.yaml")),
    ] {
        let utf16: Vec<u8> = format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for variant in [
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
            text.trim_end().into(),
            utf16,
        ] {
            assert_eq!(
                read(name, variant).unwrap().config,
                read(name, text).unwrap().config
            );
        }
    }
}

#[test]
fn yaml_shorthands() {
    let config = read("a.yaml", include_str!("../../dist/felis.yaml"))
        .unwrap()
        .config;
    let second = &config.bgp.neighbors[1];
    assert_eq!(&*second.name, "tor-b");
    assert_eq!(second.asn, PeerAsn::Exactly(Asn(65000)));
    assert_eq!(second.bfd.unwrap().transmit, Duration::from_millis(100));
    let communities = [
        Community::Standard(0xfde9_029a),
        Community::Standard(0xffff_ff01),
    ];
    assert_eq!(
        config.vips["dns"].policy.routes[Priority::Lower]
            .attributes
            .communities,
        communities.into()
    );
}

#[test]
fn placeholder_syntax() {
    let toml = "schema = 'v1' # %{NONE}\nvips = []\n\
                router = { asn = %{ASN}, router_id = '192.0.2.2' }\n\
                bgp.neighbors = \
                [{ name = '%%{ASN}', address = '192.0.2.1', peer_asn = 1.10, auth_password = \"<%{ODD}>\" }]";
    let yaml = "schema: v1 # %{NONE}\nvips: []\nrouter: { asn: %{ASN}, router_id: 192.0.2.2 }\n\
                bgp:\n  neighbors:\n  - name: %%{ASN}\n    address: 192.0.2.1\n    peer_asn: \
                1.10\n    auth_password: <%{ODD}>";
    for config in [read("a.toml", toml), read("a.yaml", yaml)].map(|loaded| loaded.unwrap().config)
    {
        let neighbor = &config.bgp.neighbors[0];
        assert_eq!(config.router.asn, Asn(65001));
        assert_eq!(neighbor.asn, PeerAsn::Exactly(Asn(65546)));
        assert_eq!(&*neighbor.name, "%{ASN}");
        assert_eq!(
            neighbor.password.as_ref().unwrap().expose(),
            "<a\"b' #{x}: %{ASN}\\>"
        );
    }
}

#[test]
fn every_error_is_reported_at_once_with_its_line() {
    let file = r#"schema = "v1"
router = { asn = "%{MY_ASN}", router_id = "%{MY_ID}" }
[bgp]
hold_time = 90
neighbors = [{ name = "tor", adress = "fe80::1", peer_asn = 0 }]
[[vips]]
name = "web"
prefix = "198.51.100.10/24"
check = { type = "ldap" }
[[vips]]
name = "web"
prefix = "203.0.113.0/24"
neighbors = ["top"]
check = { type = "tcp", interval = "50ms", tcp = { port = 80 } }
[[vips]]
name = "api"
prefix = "203.0.113.0/24"
check = { type = "always" }
checks_policy = "alway"
policy.announce.communities = ["65536:1"]
"#;
    insta::assert_snapshot!(refusal("felis.toml", file));
}

#[test]
fn what_a_paste_leaves_behind_is_named() {
    assert!(refusal("a.toml", "schema\u{a0}= 'v1'").contains("invisible U+00A0"));
    assert!(refusal("a.yaml", "schema:\u{a0}v1\n\nrouter:\n").contains("invisible U+00A0"));
    assert!(refusal("a.yaml", "```yaml\nschema: v1").contains("Markdown fence"));
}

#[test]
fn no_error_shows_a_secret() {
    let neighbor = |keys: &str| format!("bgp.neighbors = [{{ {keys}, port = 'x' }}]");
    let http = |keys: &str| {
        format!("vips = [{{ check = {{ type = 'http', http = {{ {keys}, port = 'x' }} }} }}]")
    };
    let toml = [
        neighbor("auth_password = 'hunter2'"),
        neighbor("auth_pasword = 'hunter2'"),
        neighbor("auth_password = ['hunter2']"),
        neighbor(&format!("auth_password = '{}'", "hunter2".repeat(20))),
        neighbor("auth_password = hunter2"),
        http("headers = { Authorization = \"hunter2\\n\\u0000x\" }"),
        http("headers = 'hunter2'"),
        http("url = 'htp://a:hunter2@b/', proxy = 'socks5://a:hunter2@b'"),
        "api.token = \"hunter2".into(),
        "api.token = 'hunter2 x'".into(),
        "[x]\nX-Key = hunter2".into(),
        "router.asn = 'x' # hunter2".into(),
    ];

    let yaml = [
        "api:\n  token: 'hunter2",
        "api: { token: hunter2: x }",
        "api:\n  token: a\n  token: hunter2",
        "api:\n  token:hunter2",
        "api: { token:hunter2 }",
    ];
    for (name, text) in toml
        .iter()
        .map(|text| ("a.toml", &**text))
        .chain(yaml.map(|text| ("a.yaml", text)))
    {
        assert!(
            !refusal(name, text).contains("hunter2"),
            "{}",
            refusal(name, text)
        );
    }
}

#[test]
fn only_a_possible_secret_is_hidden_under_an_unknown_key() {
    for (keys, shown) in [
        ("weight: 1000", "weight: 1000"),
        ("intervall: '5s'", "intervall: '5s'"),
        ("enable: true", "enable: true"),
        (
            "announce: { weight: 7, what: 'x' }",
            "{ weight: 7, what: *** }",
        ),
        ("pasword: 1234", "pasword: ***"),
        ("key: 'hunter2'", "key: ***"),
        ("headers: { name: 'hunter2' }", "name: ***"),
        ("url: 'http://a:hunter2@b/'", "url: ***"),
    ] {
        let text = format!("{HEAD}vips: [{{ {keys}, prefix: 1 }}]");
        let refusal = refusal("felis.yaml", text);
        assert!(refusal.contains(shown), "{refusal}");
    }
}

#[test]
fn a_shared_otlp_path_is_warned_of() {
    let warnings = |keys| {
        let loaded = read("felis.yaml", format!("{HEAD}vips: []\notel: {{ {keys} }}")).unwrap();
        loaded
            .warnings
            .iter()
            .filter(|warning| warning.message.contains("every signal"))
            .count()
    };
    assert_eq!(warnings("endpoint: 'https://a/otlp'"), 1);
    assert_eq!(warnings("endpoint: 'https://a/'"), 0);
    assert_eq!(warnings("logs: { endpoint: 'https://a/otlp/v1/logs' }"), 0);
    assert_eq!(
        warnings(
            "endpoint: 'https://a/v1/logs', traces: { enabled: false }, metrics: { enabled: false }"
        ),
        0
    );
}

#[test]
fn proxy_protocol_needs_tcp() {
    for (check, complaint) in [
        (
            "type: 'dns', dns: { names: 'a', proxy_protocol: 2 }",
            "needs a `transport`",
        ),
        (
            "type: 'http', http: { proto: 'https', version: 3, proxy_protocol: 1 }",
            "needs TCP",
        ),
        (
            "type: 'tcp', tcp: { port: 1, proxy_protocol: true }",
            "version, 1 or 2",
        ),
    ] {
        let text =
            format!("{HEAD}vips: [{{ name: 'a', prefix: '198.51.100.1', check: {{ {check} }} }}]");
        assert!(refusal("felis.yaml", text).contains(complaint), "{check}");
    }
}

#[test]
fn a_mistake_in_otel_is_an_error() {
    let loads = |more: &str| read("a.yaml", format!("{HEAD}vips: []\n{more}")).is_ok();
    assert!(loads("otel: { endpoint: 'grpc://collector.example:4317' }"));
    assert!(!loads("otel: { endpoint: 'collector.example:4317' }"));
    assert!(!loads("logging: { otel_level: loud }"));
}

#[test]
fn gobgp_api_warns_only_if_enabled() {
    let gobgp = |enabled| {
        HEAD.replace(
            "bgp: {",
            &format!("bgp: {{ gobgp_api: {{ enabled: {enabled} }},"),
        ) + "vips: []"
    };
    assert_eq!(
        [true, false].map(|enabled| read("a.yaml", gobgp(enabled)).unwrap().warnings.len()),
        [1, 0]
    );
}

#[test]
fn full_url_still_connects_to_vip() {
    let config = with_vips(
        "[{ name: a, prefix: '2001:db8:f::1', check: { type: http, http: { url: 'HTTPS://Web.example:8443?x=1' } } }]",
    );
    let CheckSpec::Http(http) = &config.vips["a"].checks[0].spec else {
        panic!()
    };
    assert_eq!(http.server.to_string(), "[2001:db8:f::1]:8443");
    assert_eq!(http.target.to_string(), "/?x=1");
    assert_eq!(
        http.tls.as_ref().unwrap().server_name.to_string(),
        "web.example"
    );
    assert_eq!(
        http.headers
            .iter()
            .find(|(name, _)| name == "host")
            .unwrap()
            .1,
        "web.example:8443"
    );
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_duration_reads_the_same_in_any_units(
        minutes in 0..999_u64,
        seconds in 0..60_u64,
        millis in 0..1000_u64,
        gap in " ?",
    ) {
        let expected = Ok(Duration::from_millis((minutes * 60 + seconds) * 1000 + millis));
        let in_parts = format!("{minutes}m{gap}{seconds}s{gap}{millis}ms");
        proptest::prop_assert_eq!(parse_duration(&in_parts), expected.clone());
        let in_seconds = format!("{}.{millis:03}S", minutes * 60 + seconds);
        proptest::prop_assert_eq!(parse_duration(&in_seconds), expected);
    }
}

#[test]
fn reload_shares_unchanged_definitions() {
    let vips = |med| {
        let policy = format!("policy: {{ announce: {{ med: {med} }} }}");
        let vip = |name, host| {
            format!("name: {name}, prefix: 198.51.100.{host}, check: {{ type: always }}")
        };
        format!(
            "[{{ {} }}, {{ {}, {policy} }}]",
            vip("same", 1),
            vip("edited", 2)
        )
    };

    let old = with_vips(&vips(1));
    let file = format!("{HEAD}vips: {}", vips(2));
    let new = read_all(&[("felis.yaml", file.as_bytes())], Some(&old))
        .unwrap()
        .config;
    assert_eq!(new, with_vips(&vips(2)));
    assert!(Arc::ptr_eq(&new.vips["same"], &old.vips["same"]));
    assert!(Arc::ptr_eq(
        &new.vips["edited"].checks[0],
        &old.vips["edited"].checks[0]
    ));
}

#[test]
fn an_error_far_into_a_long_toml_file_has_its_line() {
    let head = "schema = 'v1'\nrouter = { asn = 1, router_id = '192.0.2.2' }\n\
                bgp.neighbors = [{ name = 'tor', address = '192.0.2.1', peer_asn = 2 }]\n";
    let vip = |n: u32| {
        format!("[[vips]]\nname = 'v{n}'\nprefix = '2001:db8::{n}'\ncheck.type = 'always'\n")
    };
    let file = format!("{head}{}", (0..1000).map(vip).collect::<String>());
    assert_eq!(read("a.toml", &file).unwrap().config.vips.len(), 1000);
    for (edit, error) in [
        ("'v1'", "a.toml:3605:8: another VIP has this name"),
        ("'v900", "a.toml:3605:13: "),
    ] {
        let found = refusal("a.toml", file.replace("'v900'", edit));
        assert!(
            found.contains(error) && found.matches("error:").count() == 1,
            "{found}"
        );
    }
}

#[test]
fn secret_file_in_every_format() {
    let toml = |key: &str| {
        format!(
            "schema = 'v1'\nvips = []\nrouter = {{ asn = 1, router_id = '192.0.2.2' }}\n\
             [[bgp.neighbors]]\nname = 'tor'\naddress = '192.0.2.1'\npeer_asn = 2\n\
             auth_password = {key}\n"
        )
    };
    let yaml = |key: &str| HEAD.replace("65000", &format!("2, auth_password: {key}")) + "vips: []";
    let json = r#"{"schema": "v1", "vips": [], "router": {"asn": 1, "router_id": "192.0.2.2"},
        "bgp": {"neighbors": [{"name": "tor", "address": "192.0.2.1", "peer_asn": 2,
        "auth_password": "%{file:keys/~b.key}"}]}}"#;
    for (name, text) in [
        ("etc/a.toml", toml("'%{file:/etc/~a.key}'")),
        ("etc/a.toml", toml("%{file:keys/~b.key}")),
        ("etc/a.yaml", yaml("%{file:/etc/~a.key}")),
        ("etc/a.yaml", yaml("\"%{file:keys/~b.key}\"")),
        ("etc/a.json", json.into()),
    ] {
        let files = [
            (name, text.as_bytes()),
            ("/etc/~a.key", b" %{ASN} \n\n"),
            ("etc/keys/~b.key", "\u{feff} %{ASN} \n\r\n".as_bytes()),
        ];
        let config = read_all(&files, None).unwrap().config;
        assert_eq!(
            config.bgp.neighbors[0].password.as_ref().unwrap().expose(),
            " %{ASN} \n",
            "{text}"
        );
    }

    assert!(refusal("a.toml", toml("'%{file:none}'")).contains("a.toml:8:17: cannot read none"));
    assert!(refusal("a.toml", toml("'%{file:none'")).contains("a closing brace"));
    let empty = read_all(
        &[("a.toml", toml("'%{file:key}'").as_bytes()), ("key", b"\n")],
        None,
    );
    assert_eq!(empty.unwrap().warnings[0].message, "key is empty");
}

#[test]
fn json_equals_yaml() {
    let json = &r#"{
        "$schema": "schema.json", "schema": "v1", "api": null,
        "router": {"asn": "%{ASN}", "router_id": "192.0.2.2"},
        "bgp": {"neighbors": [{"name": "tor", "address": "192.0.2.1", "peer_asn": 65000}]},
        "vips": [{"name": "\ud83d\ude00\/", "prefix": "198.51.100.1", "check": {"type": "always"}}]
    }"#
    .replace("\n        ", "\r\n\t")
    .replace("\n    ", "\r\n");
    let yaml = with_vips("[{ name: 😀/, prefix: 198.51.100.1, check: { type: always } }]");
    assert_eq!(read("a.JSON", json).unwrap().config, yaml);

    for (from, to, error) in [
        ("65000", "0", "a.json:4:76: expected an ASN"),
        ("\"peer_asn\"", "\"asn\"", "a.json:4:64: unknown key `asn`"),
        ("\"api\"", "\"router\"", "a.json:3:2: duplicate key"),
        ("null,", "null", "a.json:3:2: expected `,` or `}`"),
        (json, " ", "the file is empty"),
    ] {
        let found = refusal("a.json", json.replace(from, to));
        assert!(found.contains(error), "{found}");
    }
    for secret in [
        "{\"api\": {\"token\": \"hunter2}}",
        "{\"api\": {\"token\":\"hunter2\" x}}",
        "{\"api\":{\"token\":\"hunter2 x\"}}",
    ] {
        assert!(!refusal("a.json", secret).contains("hunter2"), "{secret}");
    }
}

#[test]
fn the_limits_hold_for_all_files_together() {
    let main = format!("{HEAD}include: ['*.y*ml']");
    let many_prefixes = |name: u32| {
        let prefixes: Vec<_> = (0..40_000)
            .map(|n| format!("'2001:db8:{name}::{n:x}'"))
            .collect();
        format!(
            "vips: [{{ name: v{name}, prefixes: [{}], check: {{ type: always }} }}]",
            prefixes.join(",")
        )
    };

    let many_bytes = |_| format!("#{}", "x".repeat(33 << 20));
    let many_values = |_| {
        format!(
            "x-a: &a [{}]\nx-b: [{}]",
            "x,".repeat(2000),
            "*a,".repeat(1100)
        )
    };
    let cases: [(&dyn Fn(u32) -> String, &str); 3] = [
        (&many_prefixes, "65,536 prefixes"),
        (&many_bytes, "64 MiB"),
        (&many_values, "4,000,000"),
    ];
    for (content, limit) in cases {
        let [first, second] = [1, 2].map(content);
        let files = [
            ("main.yaml", main.as_bytes()),
            ("1.yml", first.as_bytes()),
            ("2.yml", second.as_bytes()),
        ];
        let errors = read_all(&files, None).unwrap_err().errors;
        assert!(
            matches!(&errors[..], [error] if error.file.ends_with("2.yml") && error.message.contains(limit)),
            "{errors:?}"
        );
    }
}

#[test]
fn patterns_are_reused_on_reload() {
    let file = format!(
        r"{HEAD}vips: [{{ name: v, prefix: 198.51.100.1, check: {{ type: http, http: {{ response_regex: '(?i)\bé\w+\b|^(?-u:\xff)$' }} }} }}]"
    );
    let old = read("a.yaml", &file).unwrap().config;
    let new = read_all(
        &[("a.yaml", file.replace("name: v", "name: w").as_bytes())],
        Some(&old),
    )
    .unwrap()
    .config;
    let [old, new] = [&old.vips["v"], &new.vips["w"]].map(|vip| match &vip.checks[0].spec {
        CheckSpec::Http(http) => http.regex.clone().unwrap(),
        other => panic!("{other:?}"),
    });
    assert!(std::ptr::eq(old.as_str(), new.as_str()));
    assert!(new.is_match("un Été".as_bytes()) && new.is_match(b"\xff"));
    assert!(!new.is_match("aété".as_bytes()));
}

#[test]
fn neighbor_inherits_key_by_key() {
    let file = |defaults: &str, second: &str| {
        let text = format!(
            "schema: v1\nrouter: {{ asn: 1, router_id: 192.0.2.2 }}\nvips: []\n\
             bgp:\n  neighbor_defaults: {{ {defaults} }}\n  neighbors: [{{ name: a, interface: \
             up1 }}, {{ name: b, {second} }}]"
        );
        read("a.yaml", &text).map(|loaded| loaded.config.bgp.neighbors)
    };
    let defaults = "peer_asn: external, bfd: { enabled: true, detection_multiplier: 5 }";
    let neighbors = file(
        defaults,
        "address: Gateway, peer_asn: internal, bfd: { strict: true }",
    )
    .unwrap();
    assert_eq!(
        neighbors
            .iter()
            .map(Neighbor::is_internal)
            .collect::<Vec<_>>(),
        [false, true]
    );
    assert!(matches!(
        neighbors[1].bfd,
        Some(Bfd {
            multiplier: 5,
            strict: true,
            ..
        })
    ));

    for (defaults, second, error) in [
        (
            "peer_asn: 2, families: []",
            "interface: up2",
            "`families` is empty",
        ),
        (
            "peer_asn: 2, name: x",
            "interface: up2",
            "unknown key `name`",
        ),
        (
            "peer_asn: 2",
            "interface: up1",
            "neighbor a has this interface too",
        ),
        ("peer_asn: 2", "address: up2", "give `interface` instead"),
        (
            "peer_asn: 2",
            "address: 'fe80::1%up2', interface: up2",
            "not both",
        ),
        ("", "interface: up2, peer_asn: 2", "`peer_asn` is required"),
    ] {
        let errors = file(defaults, second).unwrap_err().errors;
        assert!(
            matches!(&errors[..], [only] if only.message.contains(error)),
            "{errors:?}"
        );
    }
}

#[test]
fn rules_for_shared_checks() {
    let error = |rest: &str| refusal("felis.yaml", format!("{HEAD}{rest}"));
    let counting = |name: &str, number: usize, other: &str| {
        format!(
            "\n- {{ name: {name}, prefix: 198.51.100.{number}, check: {{ type: vips, vips: {{ names: {other} }} }} }}"
        )
    };
    let chain =
        (0..17).map(|number| counting(&format!("v{number}"), number, &format!("v{}", number + 1)));
    let end = "\n- { name: v17, prefix: 198.51.100.17, check: { type: always } }";
    let uses =
        |name: &str| format!("vips: [{{ name: v, prefix: 198.51.100.1, checks: [{name}] }}]");
    let database = "{ name: database, type: always }";

    for (rest, words) in [
        (
            format!("vips:{}{}", counting("a", 1, "b"), counting("b", 2, "a")),
            "felis.yaml:5:11: `vips` checks make a circle: a → b → a",
        ),
        (format!("vips:{}", counting("a", 1, "a")), "a circle: a → a"),
        (
            format!("vips:{}", counting("web", 1, "wbe")),
            "names `wbe`, which is no VIP",
        ),
        (
            format!("vips:{}{end}", chain.collect::<String>()),
            "past the limit of 16 levels",
        ),
        (
            format!("checks: [{database}]\n{}", uses("databse")),
            "no top-level check has this name; the nearest is `database`",
        ),
        (
            format!("checks: [{database}, {database}]\n{}", uses("database")),
            "another check has this name, at felis.yaml:4",
        ),
        (
            format!("checks: [{database}]\n{}", uses("database, database")),
            "two checks named `database`",
        ),
        (
            "checks: [{ type: always }]\nvips: []".into(),
            "a top-level check needs a `name`",
        ),
        (
            "checks: [{ name: a, type: tcp, tcp: { port: 1 } }]\nvips: []".into(),
            "`host` is required, because a top-level check has no VIP",
        ),
    ] {
        let error = error(&rest);
        assert!(error.contains(words), "{error}");
    }

    let unused = read(
        "felis.yaml",
        format!("{HEAD}checks: [{database}]\nvips: []"),
    )
    .unwrap();
    assert_eq!(
        unused.warnings[0].message,
        "no VIP uses this check, so it is not probed"
    );
}

#[test]
fn signal_overrides_collector() {
    let otel = "otel: { endpoint: 'grpcs://a.example', headers: { a: '1', b: '2' }, metrics: { enabled: no },
                        logs: { endpoint: 'https://[2001:db8::1]:4318/in', insecure: true, headers: { B: '3' } } }";
    let config = read("a.yaml", format!("{HEAD}vips: []\n{otel}"))
        .unwrap()
        .config;
    let described = config
        .otel
        .unwrap()
        .collectors
        .into_values()
        .map(|collector| {
            let values = collector
                .headers
                .iter()
                .map(|(_, value)| value.to_str().unwrap());
            let trust = collector.tls.unwrap().trust;
            format!(
                "{} {:?} {trust:?} {}",
                collector.server,
                collector.path,
                values.collect::<String>()
            )
        });
    assert_eq!(
        described.collect::<Vec<_>>(),
        [
            "a.example:443 None System 12",
            "[2001:db8::1]:4318 Some(/in) Anyone 31"
        ]
    );
}

#[test]
fn rules_for_quic() {
    let file = |keys: &str| {
        format!(
            "{HEAD}site: {{ nodes: 192.0.2.2, key: a key for the lab alone }}\n\
             vips: [{{ name: v, prefix: 198.51.100.1, {keys} }}]"
        )
    };
    let keeping = |keys: &str| {
        file(&format!(
            "keep_connections: true, check: {{ type: always }}, {keys}"
        ))
    };
    for (keys, ports) in [
        ("", [443, 0]),
        ("quic_ports: []", [0, 0]),
        ("quic_ports: 853", [853, 0]),
        ("quic_ports: [853, 443, 853]", [443, 853]),
    ] {
        let config = read("felis.yaml", keeping(keys)).unwrap().config;
        let vip = config.vips.values().next().unwrap();
        assert_eq!(vip.quic_ports[..2], ports, "{keys}");
    }

    let http3 = |keys: &str| {
        file(&format!(
            "check: {{ type: http, http: {{ version: 3, {keys} }} }}"
        ))
    };
    for (text, words) in [
        (
            keeping("quic_ports: [1, 2, 3, 4, 5, 6, 7, 8, 9]"),
            "limit of 8 ports",
        ),
        (keeping("quic_ports: [0]"), "65535"),
        (http3("url: /"), "HTTP/3 needs https"),
        (
            http3("proto: https, proxy: 'http://192.0.2.9'"),
            "cannot go through a `proxy`",
        ),
    ] {
        let error = refusal("felis.yaml", text);
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn digest_leaves_out_weights() {
    let digest = |weight: u32, med: u32| {
        let policy = format!("policy: {{ announce: {{ weight: {weight}, med: {med} }} }}");
        let text = format!(
            "{HEAD}site: {{ nodes: [192.0.2.2, 192.0.2.3], key: sixteen bytes of key }}\n\
             vips: [{{ name: web, prefix: 198.51.100.1, check: {{ type: always }}, {policy} }}]\n\
             kubernetes: {{ namespaces: shop, {policy}, \
             pools: [{{ addresses: 203.0.113.0/28, {policy} }}] }}"
        );
        let config = read("felis.yaml", text).unwrap().config;
        config.site.unwrap().settings.config_digest
    };
    assert_eq!(digest(100, 1), digest(200, 1));
    assert_ne!(digest(100, 1), digest(100, 2));
}
