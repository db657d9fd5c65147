//! BGP with BIRD, FRR and `GoBGP`, judged by what each router holds.

use felis_lab::{Bird, Felis, Frr, Signal, Site, wait_eq, wait_for, wait_until};
use serde_json::{Value, json};

use crate::{HEAD, assert_has, binary, documented, refusal, start};

const V4: &str = "198.51.100.10/32";
const V6: &str = "2001:db8:f::10/128";
const SESSION: &str = "local as 65000; neighbor 192.0.2.2 as 65001;";

fn web() -> String {
    let announce = "as_path_prepend = 2, med = 7, local_pref = 150, communities = ['65001:100', \
                    '65001:1:2', 'no-export']";
    Site::constant_vip("web", &format!("{V4} {V6}"))
        + &format!("policy.announce = {{ {announce} }}\n")
}

fn head(address: &str, more: &str) -> String {
    format!(
        "{}{more}\n",
        HEAD.replace("address = '192.0.2.1'", &format!("address = '{address}'"))
    )
}

fn peer(felis: &Felis) -> Value {
    felis.status()["peers"][0].clone()
}

#[test]
fn bird_holds_every_attribute() {
    let site = Site::new();
    let bird = Bird::start(&site.router, &documented("bird router"));
    let felis = start(
        &site,
        &format!("{HEAD}{}{}", "auth_password = 'correct horse'\n", web()),
    );
    for prefix in [V4, V6] {
        let route = bird.wait_for_route("edge1", prefix);
        assert_eq!(route.path, "65001 65001 65001");
        assert_eq!(route.med, "7");
        assert_eq!(route.communities, "(65001,100) (65535,65281)");
        assert_eq!(route.large_communities, "(65001, 1, 2)");
    }
    assert_has(
        site.router.run("ip route show 198.51.100.10"),
        "via 192.0.2.2",
    );
    bird.ask("reload in edge1");
    wait_eq(|| bird.changes("edge1"), (4, 0));
    let negotiated = &peer(&felis)["negotiated"];
    assert_eq!(negotiated["families"], json!(["ipv4", "ipv6"]));
    assert_eq!(negotiated["hold_time_seconds"], json!(90));

    bird.ask("disable edge1 \"back at \x07noon\"");
    wait_eq(
        || peer(&felis)["last_error"].clone(),
        r#"received Cease: Administrative Shutdown (6/2): "back at \u{7}noon""#,
    );
}

#[test]
fn ibgp_attributes() {
    let site = Site::new();
    let bird = site.bird_with(
        "local as 65001; neighbor 192.0.2.2 as 65001; direct;",
        "",
        "",
    );
    let felis = start(
        &site,
        &format!("{}{}", HEAD.replace("65000", "65001"), web()),
    );
    let route = bird.wait_for_route("edge", V4);
    assert_eq!(route.path, "");
    assert_eq!(route.local_pref, "150");
    felis.cli("drain").expect(0, "drained the node");
    wait_eq(|| bird.wait_for_route("edge", V6).local_pref, "50");
    assert_eq!(bird.routes("edge")[V6].path, "");
}

#[test]
fn ipv4_routes_over_ipv6() {
    let site = Site::new();
    site.edge.run("ip address add fe80::2/64 dev eth0");
    site.router.run("ip address add fe80::1/64 dev eth0");
    for (ours, theirs, channel, next_hop) in [
        ("2001:db8::2", "2001:db8::1", "", "192.0.2.2"),
        (
            "2001:db8::2",
            "2001:db8::1",
            "extended next hop;",
            "2001:db8::2",
        ),
        (
            "fe80::2 % 'eth0'",
            "fe80::1%eth0",
            "extended next hop;",
            "2001:db8::2 fe80::2",
        ),
    ] {
        let bird = site.bird_with(
            &format!("local as 65000; neighbor {ours} as 65001;"),
            channel,
            "",
        );
        let source = format!("local_address = '{}'", ours.split(' ').next().unwrap());
        let felis = start(&site, &(head(theirs, &source) + &web()));
        assert_eq!(bird.wait_for_route("edge", V4).next_hop, next_hop);
        assert_has(bird.wait_for_route("edge", V6).next_hop, "2001:db8::2");
        felis.cli("drain --withdraw").expect(0, "withdrawn");
        wait_eq(|| bird.count("edge"), 0);
        felis.cli("undrain").expect(0, "undrained");
    }
}

#[test]
fn md5_with_gtsm() {
    let site = Site::new();
    for (ours, theirs) in [("192.0.2.2", "192.0.2.1"), ("2001:db8::2", "2001:db8::1")] {
        for we_dial in [true, false] {
            let passive = if we_dial { "passive;" } else { "" };
            let session = format!(
                "local as 65000; neighbor {ours} as 65001; password \"s3 cret\"; ttl security; \
                 {passive}"
            );
            let bird = site.bird_with(&session, "", "");
            let keys = format!(
                "auth_password = 's3 cret'\nttl_security = true\npassive = {}",
                !we_dial
            );
            let _felis = start(&site, &(head(theirs, &keys) + &web()));
            wait_eq(|| bird.count("edge"), 2);
        }
    }
}

#[test]
fn silent_failures_get_hints() {
    let site = Site::new();
    for (session, keys, error, hint) in [
        (
            format!("{SESSION} password \"right\";"),
            "auth_password = 'wrong'",
            "cannot connect: timed out",
            "a wrong MD5 key",
        ),
        (
            SESSION.replace("65000", "65009") + "passive;",
            "",
            "the router is AS 65009",
            "`peer_asn` is not the router's",
        ),
        (
            SESSION.replace("65001", "65009") + "passive;",
            "",
            "received OPEN Message Error: Bad Peer AS (2/2)",
            "expects another ASN",
        ),
        (
            format!("{SESSION} passive;"),
            "passive = true",
            "null",
            "if it is passive too",
        ),
    ] {
        let bird = site.bird_with(&session, "", "");
        let felis = start(&site, &format!("vips = []\n{HEAD}{keys}"));
        wait_until(hint, || peer(&felis)["hint"].to_string().contains(hint));
        assert_has(&peer(&felis)["last_error"], error);
        felis.cli("status").expect(0, hint);
        if error.contains("AS 65009") {
            wait_until("another try", || {
                bird.process.log().matches("Bad peer AS").count() >= 2
            });
            assert_eq!(felis.process.log().matches("no BGP session").count(), 1);
        }
    }
}

#[test]
fn a_router_two_hops_away_needs_multihop() {
    let site = Site::new();
    let far = site.lab.host("far");
    site.lab.cable(
        (&site.router, "eth1", "203.0.113.1/24"),
        (&far, "eth0", "203.0.113.9/24"),
    );
    site.router.sysctl("ipv4/ip_forward", "1");
    site.edge.run("ip route add default via 192.0.2.1");
    far.run("ip route add default via 203.0.113.1");
    let session =
        "local 203.0.113.9 as 65000; neighbor 192.0.2.2 as 65001; multihop 2; ttl security; bfd;";
    let bird = Bird::start(
        &far,
        &Site::bird_config(
            session,
            "",
            "protocol bfd { multihop { interval 300 ms; }; }",
        ),
    );
    let felis = start(&site, &(head("203.0.113.9", "") + &web()));
    wait_until("the hint", || {
        peer(&felis)["hint"]
            .to_string()
            .contains("set `enable_multihop`")
    });
    drop(felis);

    let keys =
        "enable_multihop = true\nmultihop_ttl = 2\nttl_security = true\nbfd = { enabled = true }";
    let felis = start(&site, &(head("203.0.113.9", keys) + &web()));
    wait_eq(|| bird.count("edge"), 2);
    wait_eq(|| peer(&felis)["bfd"]["state"].clone(), "up");
}

#[test]
fn bird_on_the_same_host() {
    let site = Site::new();
    let bird = Bird::start(&site.edge, &documented("bird same-host"));
    let config = documented("toml same-host").replace("schema = \"v1\"", "");
    refusal(
        &site.edge,
        &config.replace("listen_port = -1", "listen_port = 179"),
    )
    .expect(1, "holds the port. Change bgp.listen_address");
    let _felis = Felis::start(&site.edge, binary(), &config);
    assert_eq!(
        bird.wait_for_route("felis", "198.51.100.10/32").path,
        "65001"
    );
}

#[test]
fn frr_holds_the_routes() {
    let site = Site::new();
    let frr = Frr::start(&site.router, &documented("frr router"));
    let felis = start(
        &site,
        &format!(
            "{HEAD}auth_password = 'correct-horse'\nbfd = {{ enabled = true }}\n{}",
            web()
        ),
    );
    frr.wait_for_bfd();
    for prefix in [V4, V6] {
        let route = wait_for("a route", || {
            Some(frr.route(prefix)).filter(|route| !route.is_null())
        });
        assert_eq!(route["aspath"]["string"], json!("65001 65001 65001"));
        assert_eq!(route["metric"], json!(7));
        assert_eq!(&route["community"]["string"], "65001:100 no-export");
        assert_eq!(&route["largeCommunity"]["string"], "65001:1:2");
    }

    wait_eq(|| felis.metric("felis_bfd_session_up"), Some(1.0));
    assert_has(
        &peer(&felis)["negotiated"]["capabilities"],
        "graceful-restart",
    );
    felis.process.signal(Signal::KILL);
    wait_eq(
        || [frr.route(V4), frr.route(V6)],
        [Value::Null, Value::Null],
    );
}

#[test]
fn gobgp_holds_the_routes() {
    let site = Site::new();
    let family = |name| {
        format!(
            "[[neighbors.afi-safis]]\nconfig.afi-safi-name = '{name}'\n\
             mp-graceful-restart.config.enabled = true\n"
        )
    };
    let neighbor = "[[neighbors]]\nconfig = { neighbor-address = '192.0.2.2', peer-as = 65001 }\n\
                    graceful-restart.config = { enabled = true, restart-time = 120 }\n";
    let global = "[global.config]\nas = 65000\nrouter-id = '192.0.2.1'\n";
    site.router.write(
        "gobgpd.toml",
        [
            global,
            neighbor,
            &family("ipv4-unicast"),
            &family("ipv6-unicast"),
        ]
        .concat(),
    );

    let _gobgpd = site
        .router
        .start("gobgpd", "gobgpd -f gobgpd.toml --pprof-disable");
    let felis = start(&site, &format!("{HEAD}{}", web()));
    let rib = |family| {
        site.router
            .try_run(&format!("gobgp global rib -a {family}"))
            .unwrap_or_default()
    };
    for (family, prefix, next_hop) in [("ipv4", V4, "192.0.2.2"), ("ipv6", V6, "2001:db8::2")] {
        wait_until(prefix, || rib(family).contains(prefix));
        for part in [
            next_hop,
            "65001 65001 65001",
            "Med: 7",
            "65001:100, no-export",
            "65001:1:2",
        ] {
            assert_has(rib(family), part);
        }
    }
    felis.process.signal(Signal::KILL);
    wait_eq(|| [rib("ipv4"), rib("ipv6")], ["Network not in table\n"; 2]);
}

#[test]
fn large_updates_fit() {
    let site = Site::new();
    let bird = site.bird();
    let prefixes: Vec<_> = (0..3000)
        .flat_map(|n| [Site::address(n).to_string(), format!("2001:db8:f::{n:x}")])
        .collect();
    let communities = |count| (0..count).map(|n| format!("65001:{n}")).collect::<Vec<_>>();
    let heavy = |count| {
        Site::constant_vip("heavy", "2001:db8:f:1::1")
            + &format!("policy.announce.communities = {:?}\n", communities(count))
    };
    refusal(&site.edge, &format!("{HEAD}{}", heavy(946)))
        .expect(2, "a 4,096-byte UPDATE has room for");

    let _felis = start(
        &site,
        &format!(
            "{HEAD}{}{}",
            Site::constant_vip("many", &prefixes.join(" ")),
            heavy(945)
        ),
    );
    wait_eq(|| bird.count("edge"), 6001);
}

#[test]
fn extended_next_hop_outlasts_a_misconfigured_router() {
    let site = Site::new();
    let config = |channel: &str| {
        format!(
            "router id 192.0.2.1; protocol device {{}} flow4 table flows; protocol bgp edge {{ local as 65000; \
             neighbor 2001:db8::2 as 65001; passive; error wait time 0, 0; {channel} }}"
        )
    };
    let bird = Bird::start(&site.router, &config("flow4 { import all; export none; };"));
    let head = HEAD.replace("192.0.2.1'", "2001:db8::1'");
    let felis = start(
        &site,
        &format!("{head}{}", Site::constant_vip("web", "198.51.100.10")),
    );
    wait_until("felis to leave it out", || {
        felis.status()["peers"][0]["refused_capabilities"]
            .to_string()
            .contains("extended-next-hop")
    });

    site.router.write(
        "bird.conf",
        config("ipv4 { import all; export none; extended next hop; };"),
    );
    bird.ask("configure");
    assert_has(
        bird.wait_for_route("edge", "198.51.100.10/32").next_hop,
        "2001:db8::2",
    );
}

#[test]
fn automatic_router_id_is_the_hosts_own() {
    let mut site = Site::new();
    let _bird = site.bird();
    let config = format!("vips = []\n{}", HEAD.replace("'192.0.2.2'", "'auto'"));
    let id_of = |site: &Site| {
        let felis = start(site, &config);
        felis.wait_until_ready();
        felis.status()["router_id"].take()
    };
    let first = id_of(&site);
    assert_eq!(id_of(&site), first);
    site.edge.has_hostname = true;
    assert_ne!(id_of(&site), first);
}
