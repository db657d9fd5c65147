//! Each neighbor as it needs, and `felis routes`.

use felis_lab::{Bird, Flow, Site, wait_eq, wait_until};
use serde_json::json;

use crate::{HEAD, assert_has, bfd, start};

const KEYS: &str = "local_asn = 65009\nnext_hop = '192.0.2.77'\nnext_hop_ipv6 = '2001:db8::77'\n\
                    announce.as_path_prepend = 2\n";

fn web() -> String {
    Site::constant_vip("web", "198.51.100.10 2001:db8:f::10")
        + "policy.announce = { communities = '65001:1', med = 7 }\n"
}

#[test]
fn per_neighbor_keys_at_gobgp() {
    let site = Site::new();
    let families = ["ipv4-unicast", "ipv6-unicast"]
        .map(|name| format!("[[neighbors.afi-safis]]\nconfig.afi-safi-name = '{name}'\n"));
    let config = "[global.config]\nas = 65000\nrouter-id = '192.0.2.1'\n[[neighbors]]\n\
                  config = { neighbor-address = '192.0.2.2', peer-as = 65009 }\n";
    site.router
        .write("gobgpd.toml", config.to_owned() + &families.concat());
    let _gobgpd = site
        .router
        .start("gobgpd", "gobgpd -f gobgpd.toml --pprof-disable");
    let rib = |family| {
        site.router
            .try_run(&format!("gobgp global rib -a {family}"))
            .unwrap_or_default()
    };

    let defaults = "bgp.neighbor_defaults = \
                    { peer_asn = 'external', announce = { communities = ['65001:2', '1:2:3'], \
                    as_path_prepend = 9 } }";
    let head = format!(
        "{defaults}\n{}{KEYS}",
        HEAD.replace("peer_asn = 65000\n", "")
    );
    let felis = start(&site, &(head.clone() + &web()));
    for (family, next_hop) in [("ipv4", "192.0.2.77"), ("ipv6", "2001:db8::77")] {
        wait_until(next_hop, || rib(family).contains(next_hop));
        for part in [" 65009 65009 65009  ", "65001:1, 65001:2", "1:2:3"] {
            assert_has(rib(family), part);
        }
    }
    let sent = json!({
        "neighbor": "tor", "prefix": "198.51.100.10/32", "vip": "web",
        "next_hop": "192.0.2.77", "next_hop_link_local": null, "as_path": [65009, 65009, 65009],
        "communities": ["65001:1", "65001:2", "1:2:3"], "med": 7, "origin": "igp", "local_pref": null,
        "weight": null,
    });
    assert_eq!(felis.http("GET /api/v1/routes").json()["routes"][0], sent);
    felis.cli("routes --neighbor tor").expect(
        0,
        "65009 65009 65009  igp     7    -           65001:1 65001:2 1:2:3",
    );
    felis
        .cli("routes --neighbor nor")
        .expect(1, "there is no neighbor named `nor`");
    assert_eq!(felis.status()["peers"][0]["peer_asn"], 65000);
    drop(felis);

    let felis = start(&site, &format!("{head}families = 'ipv6'\n{}", web()));
    wait_eq(|| felis.metric("felis_bgp_routes_advertised"), Some(1.0));
    wait_until("the IPv6 route alone", || {
        rib("ipv6").contains("2001:db8::77") && rib("ipv4") == "Network not in table\n"
    });
    felis
        .cli("routes")
        .expect(0, "its family is not among the neighbor's `families`");
    assert_eq!(felis.vip("web")["notes"], json!([]));
}

#[test]
fn strict_bfd_withholds_routes() {
    let site = Site::new();
    let bird = bfd::router(&site, "192.0.2.2", 300);
    let felis = start(
        &site,
        &format!("{HEAD}bfd = {{ enabled = true, strict = true }}\n{}", web()),
    );
    bfd::wait_until_up(&felis, &bird, 0.9);
    assert_eq!(felis.metric("felis_vip_neighbors"), Some(1.0));

    site.router.write(
        "mute.nft",
        "table ip t { chain c { type filter hook output priority 0; udp dport 3784 drop; }; }",
    );
    site.router.run("nft -f mute.nft");
    wait_eq(
        || felis.http("GET /readyz").body,
        "neighbor tor is sent no routes: BFD is not up, and `bfd.strict` is set\n",
    );
    felis.cli("routes").expect(0, "No route has been sent");
    assert_eq!(felis.metric("felis_vip_neighbors"), Some(0.0));
    assert_eq!(bird.count("edge"), 0);

    site.router.run("nft flush ruleset");
    wait_eq(|| bird.count("edge"), 2);
}

/// A second session with the same router, over IPv6.
const SECOND: &str =
    "[[bgp.neighbors]]\nname = 'west'\naddress = '2001:db8::1'\npeer_asn = 65000\n";

fn router_with_two_sessions(site: &Site, first: &str, second: &str) -> Bird {
    let session = |name, address, channel| {
        format!(
            "protocol bgp {name} {{ local as 65000; neighbor {address} as 65001; {channel} {{ import all; export none; }}; }}"
        )
    };
    let sessions = [
        session("tor", "192.0.2.2", first),
        session("west", "2001:db8::2", second),
    ];
    Bird::start(
        &site.router,
        &format!(
            "router id 192.0.2.1; protocol device {{}} {}",
            sessions.concat()
        ),
    )
}

#[test]
fn one_prefix_is_steered_at_one_provider() {
    let site = Site::new();
    let bird = router_with_two_sessions(&site, "ipv6", "ipv6");
    let file = |steering: &str| {
        let vips = [("other", "2001:db8:e::/48"), ("block", "2001:db8:f::/48")];
        let vips = vips.map(|(name, prefix)| Site::constant_vip(name, prefix));
        format!(
            "{HEAD}{SECOND}announce.as_path_prepend = 16\n{}{steering}",
            vips.concat()
        )
    };
    let mut felis = start(&site, &file(""));
    let hops = |neighbor, prefix| {
        bird.wait_for_route(neighbor, prefix)
            .path
            .split(' ')
            .count()
    };
    assert_eq!(hops("west", "2001:db8:f::/48"), 17);

    let steering = "policy.by_neighbor.west = { as_path_prepend = 16, communities = '65000:80' }\n";
    felis.reload(&file(steering));
    wait_eq(|| hops("west", "2001:db8:f::/48"), 33);
    assert_eq!(
        bird.routes("west")["2001:db8:f::/48"].communities,
        "(65000,80)"
    );
    assert_eq!(
        [
            hops("tor", "2001:db8:f::/48"),
            hops("west", "2001:db8:e::/48")
        ],
        [1, 17]
    );
    felis.cli("routes --neighbor west").expect(0, "65000:80");

    let changes = bird.changes("west");
    felis.take_over();
    // The longest path that a file can ask for needs two bytes for its length.
    let longest =
        "policy.announce.as_path_prepend = 16\npolicy.lower_priority.as_path_prepend = 16";
    assert_eq!(bird.changes("west"), changes);
    felis.reload(&file(&format!("{steering}{longest}")));
    felis.cli("drain block").expect(0, "drained");
    wait_eq(|| hops("west", "2001:db8:f::/48"), 65);

    let unknown = felis.reload(&file(&steering.replace("west", "wets")));
    assert_has(&unknown["error"], "no neighbor has this name");
}

#[test]
fn inner_address_is_announced_to_nobody() {
    let site = Site::new();
    let bird = site.bird();
    let inner = Site::constant_vip("web", "198.51.100.10") + "neighbors = []\n";
    let felis = start(
        &site,
        &format!(
            "{HEAD}{inner}{}",
            Site::constant_vip("block", "198.51.100.0/24")
        ),
    );
    felis.cli("undrain --wait").expect(0, "announced to 1 of 1");
    bird.wait_for_route("edge", "198.51.100.0/24");
    assert_eq!(bird.prefixes("edge"), ["198.51.100.0/24"]);
    assert_eq!(
        (
            &felis.vip("web")["notes"],
            &felis.status()["totals"]["unheld"]
        ),
        (&json!([]), &json!(0))
    );
    assert_eq!(felis.metric("felis_vip_neighbors{vip=\"web\""), None);

    Flow::burst(&site.router, "198.51.100.10", 5, 22);
    wait_eq(|| felis.packets("web"), (5, 0));
}

#[test]
fn family_on_another_session_is_no_concern() {
    let site = Site::new();
    let bird = router_with_two_sessions(&site, "ipv4", "ipv6");
    let felis = start(&site, &format!("{HEAD}{SECOND}{}", web()));
    wait_eq(|| felis.metric("felis_bgp_routes_advertised"), Some(2.0));
    assert_eq!(felis.vip("web")["notes"], json!([]));

    bird.ask("disable west");
    wait_until("the note", || {
        felis.vip("web")["notes"]
            .to_string()
            .contains("cannot be sent to tor")
    });
}
