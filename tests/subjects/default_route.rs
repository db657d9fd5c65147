//! `bgp.install_default`.

use felis_lab::{Bird, Signal, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, start};

const OURS: &str = "default via 192.0.2.1 dev eth0 proto 179 metric 20";

fn router(site: &Site) -> Bird {
    let statics = "protocol static four \
                   { ipv4; route 0.0.0.0/0 unreachable; route 203.0.113.0/24 unreachable; }\n\
                   protocol static six { ipv6; route ::/0 unreachable; }";
    let config = Site::bird_config("local as 65000; neighbor 192.0.2.2 as 65001;", "", statics);
    Bird::start(&site.router, &config.replace("export none", "export all"))
}

fn config(keys: &str) -> String {
    format!("vips = []\nbgp.install_default = true\n{keys}\n{HEAD}")
}

fn defaults(site: &Site) -> Vec<String> {
    site.edge
        .run("ip route show default")
        .lines()
        .map(|line| line.trim().to_owned())
        .collect()
}

#[test]
fn follows_the_router() {
    let site = Site::new();
    let bird = router(&site);
    let felis = start(&site, &config(""));
    wait_eq(|| defaults(&site), [OURS]);
    wait_eq(|| felis.metric("felis_default_route_next_hops"), Some(2.0));
    assert_has(
        site.edge.run("ip -6 route show default"),
        "dev eth0 proto 179 metric 20",
    );
    assert!(!site.edge.run("ip route").contains("203.0.113"));

    site.edge.run("ip route delete default");
    wait_eq(|| defaults(&site), [OURS]);
    bird.ask("disable four");
    wait_eq(|| defaults(&site), [""; 0]);
    bird.ask("enable four");
    wait_eq(|| defaults(&site), [OURS]);

    let mut felis = felis;
    for signal in [Signal::TERM, Signal::KILL] {
        felis.process.signal(signal);
        felis.process.wait();
        bird.ask("disable edge");
        felis = start(&site, &config(""));
        wait_eq(
            || felis.status()["default_routes"][0]["adopted"].clone(),
            true,
        );
        assert_eq!(defaults(&site), [OURS]);
        felis.cli("routes").expect(0, "left by an earlier run");
        bird.ask("enable edge");
        wait_eq(
            || felis.status()["default_routes"][0]["next_hops"][0]["neighbor"].clone(),
            "tor",
        );
    }

    drop(felis);
    let _felis = start(&site, &config("bgp.install_metric = 7"));
    wait_eq(|| defaults(&site), [OURS.replace("20", "7")]);
}

#[test]
fn foreign_route_is_untouched() {
    let site = Site::new();
    let _bird = router(&site);
    site.edge
        .run("ip route add default via 192.0.2.9 metric 20");
    let felis = start(&site, &config(""));
    let warns = |words: &str| {
        wait_until(words, || {
            felis.status()["warnings"].to_string().contains(words)
        });
    };
    warns("another default route has metric 20");
    assert_eq!(
        defaults(&site),
        ["default via 192.0.2.9 dev eth0 metric 20"]
    );

    site.edge.run("ip route add default via 192.0.2.9");
    site.edge.run("ip route delete default metric 20");
    warns("another default route, with metric 0, is preferred");
    assert_eq!(defaults(&site), ["default via 192.0.2.9 dev eth0", OURS]);
}

#[test]
fn route_added_later_is_untouched() {
    let site = Site::new();
    let bird = router(&site);
    let felis = start(&site, &config(""));
    for (family, gateway, protocol) in [("-4", "192.0.2.9", "four"), ("-6", "2001:db8::9", "six")] {
        let routes = || site.edge.run(&format!("ip {family} route show default"));
        for verb in ["append", "prepend"] {
            wait_until("our route", || routes().contains("proto 179"));
            site.edge.run(&format!(
                "ip {family} route {verb} default via {gateway} metric 20"
            ));
            wait_until("the warning", || {
                felis.status()["warnings"]
                    .to_string()
                    .contains("another default route has metric 20")
            });
            bird.ask(&format!("disable {protocol}"));
            wait_eq(
                || {
                    routes()
                        .split_whitespace()
                        .take(3)
                        .collect::<Vec<_>>()
                        .join(" ")
                },
                format!("default via {gateway}"),
            );
            wait_eq(|| routes().lines().count(), 1);

            bird.ask(&format!("enable {protocol}"));
            site.edge
                .run(&format!("ip {family} route delete default via {gateway}"));
        }
    }
}

#[test]
fn normal_priority_needs_a_way_back() {
    let site = Site::new();
    let bird = router(&site);
    bird.ask("disable six");
    let vip = Site::constant_vip("web", "198.51.100.10 2001:db8:f::10");
    let mut felis = start(
        &site,
        &format!("bgp.install_default = true\n{HEAD}{vip}policy.fail_action = 'withdraw'"),
    );
    let are_normal = || {
        ["198.51.100.10/32", "2001:db8:f::10/128"]
            .map(|prefix| bird.wait_for_route("edge", prefix).path == "65001")
    };
    wait_eq(are_normal, [true, false]);
    assert_has(felis.http("GET /readyz").body, "no IPv6 default route");
    felis
        .cli("undrain --wait --timeout 1s")
        .expect(1, "no IPv6 default route");

    let changes = bird.changes("edge");
    felis.take_over();
    felis.wait_for_probes("web", 1);
    assert_eq!(bird.changes("edge"), changes);

    bird.ask("enable six");
    felis.cli("undrain --wait").expect(0, "announced to 1 of 1");
    felis.wait_until_ready();
    wait_eq(are_normal, [true, true]);

    bird.ask("disable four");
    wait_eq(are_normal, [false, true]);
    site.edge.run("ip route add unreachable default metric 500");
    site.edge
        .run("ip route add default via 192.0.2.1 metric 900");
    felis.wait_for_probes("web", 1);
    assert_eq!(are_normal(), [false, true]);
    site.edge.run("ip route delete unreachable default");
    wait_eq(are_normal, [true, true]);
}

#[test]
fn vip_is_never_normal_before_the_route() {
    let site = Site::new();
    let vip = Site::constant_vip("web", "198.51.100.10");
    let felis = start(&site, &format!("bgp.install_default = true\n{HEAD}{vip}"));
    felis.wait_for_probes("web", 1);
    assert_eq!(
        felis.metric("felis_vip_transitions_total{vip=\"web\",to=\"announced\""),
        Some(0.0)
    );
    let _bird = router(&site);
    felis.wait_for_state("web", "announced");
}

#[test]
fn sending_from_a_vip_is_reported() {
    let site = Site::new();
    site.edge.run("ip address delete 2001:db8::2/64 dev eth0");
    site.edge
        .run("ip -6 route add default via fe80::1 dev eth0");
    let vip = Site::constant_vip("web", "2001:db8:f::10");
    let felis = start(&site, &format!("{HEAD}{vip}manage_address = true"));
    let warnings = || felis.status()["warnings"].to_string();
    wait_until("the warning", || {
        warnings().contains("IPv6 connections come from 2001:db8:f::10, which is VIP web")
    });
    site.edge.add_to_loopback("2001:db8:a::11/128");
    wait_eq(warnings, "[]");
}
