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
