//! Two unnumbered routers, and two nodes with one file.

use felis_lab::{Queries, Rack, wait_eq, wait_until};

use crate::{assert_has, binary};

#[test]
fn silent_cut_costs_no_replies() {
    let mut rack = Rack::new();
    let [first, second] = rack.start(binary());
    for tor in &rack.tors {
        wait_eq(
            || {
                tor.run(&format!("ip route show {}", Rack::DNS))
                    .matches("via inet6 fe80::")
                    .count()
            },
            2,
        );
    }
    let queries = Queries::start(&rack.client, Rack::DNS);
    queries.wait_until_all_are_answered();
    assert!(first.packets("dns").0 > 0 && second.packets("dns").0 > 0);
    assert_eq!(first.status()["warnings"].to_string(), "[]");
    assert!(
        !rack.tors[0].run("ip -6 route show default").contains("via"),
        "no node is a gateway"
    );

    rack.set_cut(true);
    wait_eq(|| first.metric("felis_default_route_next_hops"), Some(2.0));
    assert_has(
        first.host.run("ip route show default"),
        "dev up2 proto 179 metric 20",
    );
    queries.wait_until_all_are_answered();
    first.cli("routes").expect(
        0,
        "tor1      198.51.100.53/32  dns   the session is not established",
    );
    rack.set_cut(false);
    Rack::wait_until_whole(&first);

    let before = first.status()["peers"][0]["address"].clone();
    rack.swap_first_router();
    wait_until("the new router", || {
        first.status()["peers"][0]["peer_asn"] == 65103
    });
    assert_ne!(first.status()["peers"][0]["address"], before);
    for felis in [&first, &second] {
        Rack::wait_until_whole(felis);
        felis.wait_until_ready();
    }
    queries.wait_until_all_are_answered();
}
