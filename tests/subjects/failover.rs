//! The main job: checks drive routes at a real router.

use felis_lab::{Bird, Flow, Signal, Sink, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, start};

const BOTH: &str = "198.51.100.10/32 2001:db8:f::10/128";

#[test]
fn failure_then_recovery() {
    let site = Site::new();
    site.edge.run("ip address add 198.51.100.10/32 dev lo");
    let bird = site.bird();
    let sink = Sink::open(&site.edge, "198.51.100.10");
    let felis = start(&site, &format!("{HEAD}{}", Site::vip("web", BOTH)));
    wait_eq(
        || bird.prefixes("edge"),
        ["198.51.100.10/32", "2001:db8:f::10/128"],
    );
    let routes = bird.routes("edge");
    assert_eq!(&*routes["198.51.100.10/32"].path, "65001");
    assert_eq!(&*routes["198.51.100.10/32"].next_hop, "192.0.2.2");
    assert_eq!(routes["2001:db8:f::10/128"].next_hop, "2001:db8::2");
    felis.wait_until_ready();
    Flow::burst(&site.router, "198.51.100.10", 10, 22);
    wait_eq(|| sink.received(), 10);

    site.service.fail("/web");
    wait_eq(|| bird.count("edge"), 0);
    felis.wait_for_state("web", "withdrawn");
    assert_eq!(
        felis.vip("web")["last_transition_reason"],
        "check http is unhealthy: status 503, expected 200"
    );
    Flow::burst(&site.router, "198.51.100.10", 7, 22);
    Flow::burst(&site.router, "2001:db8:f::10", 3, 22);
    wait_eq(|| felis.packets("web"), (10, 10));
    assert_eq!(sink.received(), 10);
    assert_eq!(
        felis.metric(r#"felis_vip_bytes_total{vip="web",prefix="198.51.100.10/32",action="drop"}"#),
        Some(7.0 * 64.0)
    );

    site.service.mend("/web");
    wait_eq(|| bird.count("edge"), 2);
    Flow::burst(&site.router, "198.51.100.10", 5, 22);
    wait_eq(|| sink.received(), 15);
    felis.wait_for_probes("web", 5);
    assert_eq!(
        bird.changes("edge"),
        (4, 2),
        "an UPDATE goes out only when something changed"
    );
}

#[test]
fn pessimized_only_after_health() {
    let site = Site::new();
    let bird = site.bird();
    site.service.fail("/never");
    let policy = "announce = { as_path_prepend = 1, communities = ['65001:100'] }, \
                  lower_priority = { as_path_prepend = 2, communities = ['65001:666'] }";
    let vips = Site::vip_with("web", "198.51.100.10", "", policy)
        + &Site::vip_with("never", "198.51.100.11", "", "");
    let felis = start(&site, &format!("{HEAD}{vips}"));
    let route = bird.wait_for_route("edge", "198.51.100.10/32");
    assert_eq!(&*route.path, "65001 65001");
    assert_eq!(&*route.communities, "(65001,100)");

    site.service.fail("/web");
    wait_eq(
        || bird.wait_for_route("edge", "198.51.100.10/32").path,
        "65001 65001 65001 65001",
    );
    assert_eq!(
        bird.routes("edge")["198.51.100.10/32"].communities,
        "(65001,100) (65001,666) (65535,0)"
    );
    Flow::burst(&site.router, "198.51.100.10", 4, 22);
    wait_eq(|| felis.packets("web"), (4, 0));
    assert_eq!(felis.vip("never")["state_name"], "withdrawn");
    assert_eq!(bird.changes("edge"), (2, 0));
}

#[test]
fn drop_after() {
    let site = Site::new();
    let vip = |name, prefix, delay| {
        Site::vip_with(
            name,
            prefix,
            "",
            &format!("fail_action = 'withdraw', drop_after = '{delay}'"),
        )
    };
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}{}",
            vip("late", "198.51.100.1", "3s"),
            vip("never", "198.51.100.2", "never")
        ),
    );
    for name in ["late", "never"] {
        felis.wait_for_state(name, "announced");
        site.service.fail(&format!("/{name}"));
    }

    felis.wait_for_state("late", "withdrawn");
    Flow::burst(&site.router, "198.51.100.1", 1, 22);
    wait_eq(|| felis.vip("late")["dropping"].clone(), true);
    Flow::burst(&site.router, "198.51.100.1", 2, 22);
    Flow::burst(&site.router, "198.51.100.2", 3, 22);
    wait_eq(
        || [felis.packets("late"), felis.packets("never")],
        [(1, 2), (3, 0)],
    );
    assert_eq!(felis.vip("never")["state_name"], "withdrawn");
}

#[test]
fn routes_return_after_restart() {
    let site = Site::new();
    let second = site.lab.host("second");
    site.lab.cable(
        (&site.edge, "eth1", "203.0.113.2/24"),
        (&second, "eth0", "203.0.113.1/24 2001:db8:1::1/64"),
    );
    let session = |address| format!("local as 4200000000; neighbor {address} as 4200000001;");
    let first = site.bird_with(&session("192.0.2.2"), "", "");
    let config = Site::bird_config(&session("203.0.113.2"), "", "");
    let other = Bird::start(
        &second,
        &config.replace("router id 192.0.2.1", "router id 203.0.113.1"),
    );
    let neighbor = |name, address| {
        format!(
            "[[bgp.neighbors]]\nname = '{name}'\naddress = '{address}'\npeer_asn = 4200000000\n"
        )
    };
    let neighbors = neighbor("a", "192.0.2.1") + &neighbor("b", "203.0.113.1");
    let vips = Site::constant_vip("both", BOTH)
        + &Site::constant_vip("only-b", "198.51.100.11")
        + "neighbors = ['b']";
    let felis = start(
        &site,
        &format!("router = {{ asn = 4200000001, router_id = '192.0.2.2' }}\n{neighbors}{vips}"),
    );

    wait_eq(
        || first.prefixes("edge"),
        ["198.51.100.10/32", "2001:db8:f::10/128"],
    );
    wait_eq(
        || other.prefixes("edge"),
        ["198.51.100.10/32", "198.51.100.11/32"],
    );
    assert_eq!(other.routes("edge")["198.51.100.10/32"].path, "4200000001");
    assert_has(
        &felis.vip("both")["notes"],
        "cannot be sent to b: no IPv6 next hop",
    );
    assert!(site.edge.has_xdp("eth0") && site.edge.has_xdp("eth1"));

    // A next hop that comes late is used.
    site.edge.run("ip address add 2001:db8:1::2/64 dev eth1");
    assert_eq!(
        other.wait_for_route("edge", "2001:db8:f::10/128").next_hop,
        "2001:db8:1::2"
    );

    drop(first);
    wait_until("the loss to be seen", || {
        felis
            .http("GET /readyz")
            .body
            .contains("neighbor a is not established")
    });
    assert_eq!(felis.http("GET /healthz").status, 200);
    let first = site.bird_with(&session("192.0.2.2"), "", "");
    wait_eq(|| first.count("edge"), 2);
    assert_eq!(
        felis.metric(r#"felis_bgp_session_flaps_total{neighbor="a"}"#),
        Some(1.0)
    );
}

#[test]
fn nothing_outlives_the_daemon() {
    let site = Site::new();
    let bird = site.bird_with(
        "local as 65000; neighbor 192.0.2.2 as 65001; graceful restart on; \
         long lived graceful restart on;",
        "",
        "",
    );
    for signal in [Signal::KILL, Signal::TERM] {
        let mut felis = start(&site, &format!("{HEAD}{}", Site::constant_vip("web", BOTH)));
        wait_eq(|| bird.count("edge"), 2);
        assert!(site.edge.has_xdp("eth0"));
        felis.process.signal(signal);
        assert_eq!(felis.process.wait().success(), signal == Signal::TERM);
        wait_eq(|| bird.count("edge"), 0);
        wait_until("the filter to go", || !site.edge.has_xdp("eth0"));
    }

    assert_has(
        bird.ask("show protocols all edge"),
        "felis is shutting down",
    );
    assert!(!site.edge.path("pins/vips").exists() && !site.edge.path("felis.sock").exists());
}
