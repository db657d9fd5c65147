//! The manual's nftables ruleset.

use felis_lab::{Fleet, FleetPlan, Host, Site, http, samples, wait_eq};

use crate::{HEAD, bfd, binary, repository, start};

fn ruleset() -> String {
    samples(&repository().join("docs/install.md"), "nft").remove(0)
}

fn apply(host: &Host, ruleset: &str) {
    host.write("edge.nft", ruleset);
    host.run("nft -f edge.nft");
}

#[test]
fn routers_and_monitoring_get_in() {
    let site = Site::new();
    apply(&site.edge, &ruleset());
    let _other = felis_lab::listen(&site.edge, 8080);
    assert!(
        site.router
            .try_run("socat -u /dev/null tcp:192.0.2.2:8080,connect-timeout=1")
            .is_err()
    );

    for (ours, theirs) in [("192.0.2.2", "192.0.2.1"), ("2001:db8::2", "2001:db8::1")] {
        let bird = bfd::router(&site, ours, 300);
        let head = HEAD.replace("address = '192.0.2.1'", &format!("address = '{theirs}'"));
        let vip = Site::vip("web", "198.51.100.10 2001:db8:f::10");
        let config = format!(
            "api.listen = ':59179'\n{head}passive = true\n{}{vip}",
            bfd::bfd(300)
        );
        let felis = start(&site, &config);
        bfd::wait_until_up(&felis, &bird, 0.9);
        let reply = http::request(&site.router, "192.0.2.2:59179", "GET /metrics", &[], "");
        assert_eq!(reply.unwrap().status, 200);
    }
}

#[test]
fn connections_are_kept() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(3));
    for felis in &fleet.nodes {
        apply(
            &felis.host,
            &ruleset().replace("203.0.113.0/24", "198.18.0.0/16"),
        );
    }
    // New daemons must hear each other through it.
    fleet.restart_all(|file| file);
    let connections = fleet.busy_connections(60);
    fleet.nodes[0].cli("drain --withdraw").expect(0, "drained");
    fleet.wait_for_routes_without(&[0]);
    assert_eq!(connections.broken(), [""; 0]);
    wait_eq(|| fleet.metric("felis_site_node_up"), 6);
}
