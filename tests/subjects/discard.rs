//! A forwarding host, and the unused addresses of a covering prefix.

use felis_lab::{Felis, Flow, Host, Signal, Sink, Site, wait_eq, wait_until};

use crate::{HEAD, start};

const UNUSED: [&str; 2] = ["198.51.100.77", "2001:db8:f::77"];

fn file() -> String {
    format!(
        "{HEAD}{}",
        Site::constant_vip("cover", "198.51.100.0/24 2001:db8:f::/48")
    )
}

fn site_with_default_routes() -> Site {
    let site = Site::new();
    site.router.act_as_router();
    site.edge.run("ip route add default via 192.0.2.1");
    site.edge.run("ip route add default via 2001:db8::1");
    site
}

fn rules(host: &Host) -> usize {
    (host.run("ip -4 rule") + &host.run("ip -6 rule"))
        .matches("proto 179")
        .count()
}

fn discards(host: &Host) -> usize {
    host.run("ip route show table all type blackhole")
        .lines()
        .count()
}

/// Adds a guest behind the edge, with an address from each prefix.
fn add_guest(site: &Site) -> Host {
    let guest = site.lab.host("guest");
    site.lab.cable(
        (&guest, "eth0", "198.51.100.130/25 2001:db8:f:1::2/64"),
        (&site.edge, "guest", "198.51.100.129/25 2001:db8:f:1::1/64"),
    );
    guest.run("ip route add default via 198.51.100.129");
    guest.run("ip route add default via 2001:db8:f:1::1");
    guest
}

fn start_forwarding(site: &Site) -> Felis {
    site.edge.act_as_router();
    let felis = start(site, &file());
    felis.wait_for_state("cover", "announced");
    wait_eq(|| rules(&site.edge), 4);
    felis
}

#[test]
fn unused_address_does_not_loop() {
    let site = site_with_default_routes();
    let felis = start(&site, &file());
    felis.wait_for_state("cover", "announced");
    assert_eq!(rules(&site.edge), 0);

    // As when Docker starts.
    site.edge.act_as_router();
    felis.wait_for_probes("cover", 3);
    for address in UNUSED {
        Flow::burst(&site.router, address, 1, 22);
    }
    felis.wait_for_probes("cover", 1);
    assert_eq!(felis.packets("cover"), (2, 0));
}

#[test]
fn guests_are_still_reached() {
    let site = site_with_default_routes();
    let guest = add_guest(&site);
    let _felis = start_forwarding(&site);
    for address in ["198.51.100.130", "2001:db8:f:1::2"] {
        let sink = Sink::open(&guest, address);
        let _flow = Flow::start(&site.router, address, std::time::Duration::from_millis(5));
        wait_until("a packet at the guest", || sink.received() > 0);
    }
}

#[test]
fn other_nodes_are_still_reached() {
    let site = site_with_default_routes();
    let guest = add_guest(&site);
    let _felis = start_forwarding(&site);
    for address in UNUSED {
        site.router.add_to_loopback(address);
        let sink = Sink::open(&site.router, address);
        for (sent, sender) in (1..).zip([&site.edge, &guest]) {
            Flow::burst(sender, address, 1, 22);
            wait_eq(|| sink.received(), sent);
        }
    }
}

#[test]
fn nothing_is_left_behind() {
    let site = site_with_default_routes();
    let state = || (rules(&site.edge), discards(&site.edge));
    let mut felis = start_forwarding(&site);
    felis.take_over();
    assert_eq!(state(), (4, 2));
    site.edge.run("ip rule flush protocol 179");
    wait_eq(state, (4, 2));

    felis.reload(&format!(
        "{HEAD}{}",
        Site::constant_vip("cover", "198.51.100.0/24")
    ));
    wait_eq(state, (2, 1));
    felis.process.signal(Signal::TERM);
    felis.process.wait();
    assert_eq!(state(), (0, 0));

    let mut felis = start_forwarding(&site);
    felis.process.signal(Signal::KILL);
    felis.process.wait();
    let _felis = start(&site, &format!("vips = []\n{HEAD}"));
    wait_eq(state, (0, 0));
}
