use super::{
    tests::{service, service_vip, with_kubernetes},
    *,
};

fn annotated(text: &str) -> Result<Vip, String> {
    service_vip(
        &with_kubernetes("", "[]"),
        &service("shop/a", "198.51.100.1", Some(text)),
    )
}

#[test]
fn a_service_can_name_nothing_beyond_itself() {
    let http = |keys: &str| format!("check: {{ type: http, http: {{ {keys} }} }}");
    let secret = |reference: &str| http(&format!("body: '%{{secret:{reference}}}'"));
    let cases = [
        (
            "check: { type: exec, exec: { command: [id] } }".into(),
            "cannot run a command",
        ),
        ("policy: { on_change: [id] }".into(), "cannot run a command"),
        (
            "policy: { lower_priority_file: /etc/shadow }".into(),
            "cannot name a file",
        ),
        (
            "check: { type: listen, listen: { port: 22 } }".into(),
            "the node's sockets",
        ),
        (
            "check: { type: vips, vips: { names: [dns] } }".into(),
            "other VIPs",
        ),
        ("checks: [database]".into(), "the node's own checks"),
        (
            "check: { type: ping, ping: { src_ip: 192.0.2.2 } }".into(),
            "src_ip",
        ),
        (
            "check: { type: ping, ping: { dst_ip: 192.0.2.1 } }".into(),
            "only to its own",
        ),
        (
            "check: { type: dns, dns: { names: a, resolver: 192.0.2.1 } }".into(),
            "only to its own",
        ),
        (
            "check: { type: tcp, interval: 20ms, timeout: 5ms, tcp: { port: 1 } }".into(),
            "100ms",
        ),
        ("prefix: 198.51.100.9".into(), "unknown key"),
        ("manage_address: true".into(), "unknown key"),
        (http("host: 127.0.0.1"), "only to its own"),
        (http("host: example.com"), "only to its own"),
        (
            http("host: 10.96.0.5, port: 22"),
            "the Service's ports there: 80",
        ),
        (
            http("unix_socket: /run/felis/felis.sock"),
            "cannot name a socket",
        ),
        (
            http("url: 'http://example.com/', proxy: 'http://10.244.0.2'"),
            "cannot name a proxy",
        ),
        (
            http("proto: https, tls_ca_cert: /etc/ca.pem"),
            "cannot name a file",
        ),
        (
            http("proto: https, tls_client_cert: /etc/key.pem"),
            "cannot name a file",
        ),
        (http("body: '%{file:/etc/shadow}'"), "cannot name a file"),
        (http("body: '%{PATH}'"), "cannot name a variable"),
        (http("response_jq: env"), "cannot run a jq filter"),
        (
            secret("kube-system/token/key"),
            "the Service's own namespace",
        ),
        (secret("../key"), "the Service's own namespace"),
        (secret("other/key"), "has not been read"),
        (
            format!("checks: [{}]", "{ type: always },".repeat(9)),
            "8 checks",
        ),
        (format!("# {}", "x".repeat(17_000)), "16 KiB"),
    ];
    for (text, complaint) in cases {
        let error = annotated(&text).unwrap_err();
        assert!(error.contains(complaint), "{text}: {error}");
    }
}

#[test]
fn check_goes_to_each_endpoint() {
    let file = with_kubernetes("", "[]");
    let text = "check: { type: http, http: { url: 'http://example.com:8080/' } }";
    let vip = service_vip(&file, &service("shop/a", "198.51.100.1", Some(text))).unwrap();
    let mut targets = ["10.244.0.2", "fd00::2"].map(|address| ProbeTarget {
        address: address.parse().unwrap(),
        allowed_ports: None,
    });
    let check = vip.checks[0].at(&targets).unwrap();
    let servers = check.each_address.iter().map(|target| match &target.spec {
        CheckSpec::Http(http) => http.server.to_string(),
        other => panic!("{other:?}"),
    });
    assert_eq!(
        servers.collect::<Vec<_>>(),
        ["10.244.0.2:8080", "[fd00::2]:8080"]
    );

    targets[1].allowed_ports = Some(vec![8081]);
    assert!(
        vip.checks[0]
            .at(&targets)
            .unwrap_err()
            .contains("also the node's")
    );
}

#[test]
fn bare_secret_is_never_shown() {
    let vip = annotated("check: { type: rcon, rcon: { password: %{secret:game/rcon} } }").unwrap();
    let CheckSpec::Rcon(rcon) = &vip.checks[0].spec else {
        panic!("{vip:?}");
    };
    assert_eq!(rcon.password.expose(), "hunter22");
    for keys in [
        "host: '%{secret:game/rcon}', port: 1",
        "port: '%{secret:game/rcon}'",
    ] {
        let error = annotated(&format!("check: {{ type: tcp, tcp: {{ {keys} }} }}")).unwrap_err();
        assert!(!error.contains("hunter22"), "{error}");
    }
}

#[test]
fn service_policy_overrides_defaults() {
    let defaults = "policy: { drop_after: 5s, announce: { communities: no-export, med: 3 }, \
                    lower_priority: { as_path_prepend: 2 } }";
    let text = "policy: { announce: { communities: '65000:7', as_path_prepend: 1 } }";
    let spec = service("shop/a", "198.51.100.1", Some(text));
    let policy = service_vip(&with_kubernetes(defaults, "[]"), &spec)
        .unwrap()
        .policy;

    assert_eq!(policy.fail_action, FailAction::Withdraw);
    assert_eq!(policy.drop_after.delay(true).unwrap().as_secs(), 5);
    let lower = &policy.routes[Priority::Lower].attributes;
    assert_eq!(
        (lower.prepend, lower.med, lower.communities.len()),
        (3, Some(3), 2)
    );
}

#[test]
fn pools_are_prefixes_or_ranges_that_do_not_overlap() {
    let read = |pools: &str| {
        let head = "schema: v1\nrouter: { asn: 1, router_id: 192.0.2.2 }\n\
                    bgp: { neighbors: [{ name: a, address: 192.0.2.1, peer_asn: 2 }] }";
        let text = format!("{head}\nkubernetes: {{ namespaces: '*', pools: [{pools}] }}");
        parse("felis.yaml", text).map(|loaded| loaded.config.kubernetes.unwrap())
    };
    let section = read("198.51.100.0/30, 198.51.100.9 - 198.51.100.11, '2001:db8::/32'").unwrap();
    let sizes: Vec<_> = section
        .pools
        .iter()
        .map(|pool| pool.ranges[0].size())
        .collect();
    assert_eq!(sizes, [4, 3, 1 << 96]);
    assert_eq!(section.expected_addresses(), 7 + 8192);

    for (pools, complaint) in [
        ("", "is empty"),
        ("198.51.100.0/24, 198.51.100.7", "overlaps 198.51.100.0/24"),
        ("198.51.100.9-198.51.100.1", "rises"),
        ("'198.51.100.1-2001:db8::1'", "one family"),
        ("0.0.0.0/0", "can be routed"),
    ] {
        assert!(
            read(pools).unwrap_err().to_string().contains(complaint),
            "{pools}"
        );
    }
}

/// A file with these top-level keys, and these more in `kubernetes`.
fn file(top: &str, section: &str) -> Result<Config, String> {
    let text = format!(
        "schema: v1\nrouter: {{ asn: 1, router_id: 192.0.2.2 }}\nbgp: {{ neighbors: [\
         {{ name: a, address: 192.0.2.1, peer_asn: 2 }}, \
         {{ name: b, address: 192.0.2.9, peer_asn: 2 }}] }}\n{top}\n\
         kubernetes: {{ namespaces: '*', {section} }}"
    );
    let loaded = parse("felis.yaml", text).map_err(|error| error.to_string())?;
    Ok(loaded.config)
}

const NAMED_POOLS: &str =
    "policy: { announce: { med: 3 } }, pools: [198.51.100.0/28, '2001:db8::/64',
    { name: inner, addresses: 198.18.0.0/28, namespaces: shop, neighbors: b,
      policy: { announce: { communities: no-export } } }]";

#[test]
fn service_has_the_routes_of_its_pool() {
    let file = file("", NAMED_POOLS).unwrap();
    let text = "policy: { announce: { communities: '65000:7' } }";
    let vip = service_vip(&file, &service("shop/a", "198.18.0.1", Some(text))).unwrap();
    let route = &vip.policy.routes[Priority::Normal];
    assert_eq!(
        (route.attributes.med, route.attributes.communities.len()),
        (Some(3), 2)
    );
    assert!(route.is_for("b") && !route.is_for("a"));

    for (name, addresses, complaint) in [
        ("other/a", "198.18.0.1", "not for its namespace"),
        ("shop/a", "198.18.0.1 2001:db8::1", "of two pools"),
    ] {
        let error = service_vip(&file, &service(name, addresses, None)).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn operator_reads_no_policy() {
    let pools = NAMED_POOLS.replace("no-export", "'%{ONLY_ON_NODES}'");
    let mut inputs = InMemory::default();
    let text = format!("kubernetes: {{ namespaces: '*', keep_connections: true, {pools} }}");
    inputs.files.insert("felis.yaml".into(), text.into());
    let config = load_for_operator("felis.yaml".as_ref(), None, &mut inputs).unwrap();
    let [first, second, inner] = &config.pools[..] else {
        panic!("{:?}", config.pools);
    };
    assert!(first.pairs_with(second) && !inner.pairs_with(second));
}

#[test]
fn section_mistakes_are_named() {
    let site = |keys: &str| format!("site: {{ key: sixteen-bytes-or-more, {keys} }}");
    let named = "pools: [{ name: a, addresses: 198.18.0.1 }, { name: a, addresses: 198.18.0.2 }]";
    let pool = "pools: 198.18.0.1";
    for (top, section, complaint) in [
        (String::new(), named, "another pool has this name"),
        (String::new(), "pools: [{ addresses: [] }]", "is empty"),
        (
            String::new(),
            "pools: [{ addresses: 198.18.0.1, neighbors: c }]",
            "neighbor",
        ),
        (
            String::new(),
            "pools: 198.18.0.1, keep_connections: true",
            "needs `site`",
        ),
        (site(""), pool, "`nodes` is required"),
        (site("nodes: 192.0.2.2, node_selector: a"), pool, "not both"),
        (
            site("node_selector: 'a: b'"),
            pool,
            "expected a label selector",
        ),
        (
            site("node_selector: 'a in b'"),
            pool,
            "expected a label selector",
        ),
    ] {
        let error = file(&top, section).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn site_is_picked_by_labels() {
    for (given, meant) in [
        (
            "'zone in (a, b), !spare, x != 1'",
            "zone in (a, b), !spare, x != 1",
        ),
        (
            "{ kubernetes.io/os: linux, edge: '' }",
            "edge=,kubernetes.io/os=linux",
        ),
    ] {
        let site = format!("site: {{ key: sixteen-bytes-or-more, node_selector: {given} }}");
        let file = file(&site, "pools: 198.18.0.1, keep_connections: true").unwrap();
        let selector = file.site.as_ref().unwrap().node_selector.as_ref();
        assert_eq!(selector.unwrap().to_string(), meant);

        let vip = |text| service_vip(&file, &service("a/b", "198.18.0.1", text)).unwrap();
        assert!(vip(None).keeps_connections && vip(None).quic_ports[0] == 443);
        assert_eq!(vip(Some("quic_ports: 8443")).quic_ports[..2], [8443, 0]);
        assert!(!vip(Some("keep_connections: false")).keeps_connections);
    }
    let error = annotated("keep_connections: true").unwrap_err();
    assert!(error.contains("needs `site`"), "{error}");
}
