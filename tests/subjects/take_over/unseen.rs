//! With the same file, nobody can tell.

use std::{
    io::Write,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use felis_lab::{Flow, Frr, Process, Queries, Rack, Sink, Site, Usage, http, wait_eq, wait_until};
use serde_json::json;

use super::record_of;
use crate::{
    HEAD,
    bfd::{bfd, wait_until_up},
    binary,
    scripted_peer::{Peer, message, open},
    start,
};

const FRR: &str = "bfd\n profile quick\n  receive-interval 50\n  transmit-interval 50\n\
    router bgp 65000\n no bgp ebgp-requires-policy\n neighbor 203.0.113.2 remote-as 65001\n \
    neighbor 203.0.113.2 password second\n neighbor 203.0.113.2 bfd profile quick\n";

#[test]
fn two_hundred_in_a_row() {
    // BFD at 50 ms leaves no room for waiting behind the other labs.
    rustix::process::nice(-10).unwrap();
    let site = Site::new();
    let second = site.lab.host("second");
    site.lab.cable(
        (&site.edge, "eth1", "203.0.113.2/24"),
        (&second, "eth0", "203.0.113.1/24"),
    );
    let frr = Frr::start(&second, FRR);
    let bird = site.bird_with(
        "local as 65000; neighbor 192.0.2.2 as 65001; bfd; password \"first\"; debug { events };",
        "",
        "protocol bfd { interface \"*\" { interval 50 ms; multiplier 3; }; }",
    );
    let quick = bfd(50);
    let file = |max_prefixes: u32| {
        format!(
            "xdp.max_prefixes = {max_prefixes}\n{HEAD}auth_password = 'first'\n{quick}\
             [[bgp.neighbors]]\nname = 'z'\naddress = '203.0.113.1'\npeer_asn = 65000\n\
             auth_password = 'second'\n{quick}{}manage_address = true\n{}manage_address = true\n",
            Site::constant_vip("up", "198.51.100.10"),
            Site::vip("down", "198.51.100.11"),
        )
    };
    site.service.fail("/down");
    let mut felis = start(&site, &file(2));
    wait_until_up(&felis, &bird, 0.15);
    frr.wait_for_bfd();
    wait_eq(
        || frr.json("show bfd peers")[0]["remote-transmit-interval"].clone(),
        50,
    );
    wait_until("FRR's route", || !frr.route("198.51.100.10/32").is_null());
    let at_frr = || {
        let neighbor = &frr.json("show bgp neighbors")["203.0.113.2"];
        let bfd = &frr.json("show bfd peers counters")[0];
        let counters = [
            &neighbor["connectionsEstablished"],
            &neighbor["connectionsDropped"],
            &neighbor["messageStats"]["updatesRecv"],
            &bfd["session-up"],
            &bfd["session-down"],
        ];
        counters.map(|counter| counter.as_u64().unwrap())
    };
    let before = (record_of(&bird, "edge"), at_frr());
    let flaps = felis.metric("felis_bgp_session_flaps_total");

    let addresses = ["198.51.100.10", "198.51.100.11"];
    let sinks = addresses.map(|address| Sink::open(&site.edge, address));
    let flows =
        addresses.map(|address| Flow::start(&site.router, address, Duration::from_micros(300)));

    let monitor = site.edge.start("monitor", "ip monitor address route");
    let is_over = AtomicBool::new(false);
    let mut usages = Vec::new();
    std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                let reply = http::request(&site.edge, "127.0.0.1:59179", "GET /readyz", &[], "");
                assert_eq!(reply.unwrap().body, "ok\n");
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let _stop = SetOnDrop(&is_over);
        for round in 0..200 {
            felis_lab::Felis::configure(&site.edge, &file(2 + round % 2 * 1000));
            felis.take_over();
            assert!(!client.is_finished());
            if round % 20 == 1 {
                usages.push(felis.process.usage());
            }
        }
    });

    let [to_up, to_down] = flows.map(Flow::stop);
    wait_eq(
        || [felis.packets("up"), felis.packets("down")],
        [(to_up, 0), (0, to_down)],
    );
    wait_eq(|| sinks.each_ref().map(Sink::received), [to_up, 0]);
    let pinned = felis.pinned("counters");
    let per_cpu = pinned
        .iter()
        .flat_map(|slot| slot["values"].as_array().unwrap());
    assert_eq!(
        per_cpu
            .map(|cpu| cpu["value"]["dropped_packets"].as_u64().unwrap())
            .sum::<u64>(),
        to_down
    );

    assert_eq!((record_of(&bird, "edge"), at_frr()), before);
    assert_eq!(monitor.log(), "");
    assert_eq!(felis.metric("felis_take_overs_total"), Some(200.0));
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), flaps);
    assert_eq!(felis.metric("felis_vip_transitions_total"), Some(1.0));

    assert_flat(&usages);
}

fn assert_flat(usages: &[Usage]) {
    // A client or a probe may hold a descriptor at any one look.
    let (early, late) = usages.split_at(usages.len() / 2);
    let least = |some: &[Usage], figure: fn(&Usage) -> u64| some.iter().map(figure).min().unwrap();
    let growth = |figure| least(late, figure).saturating_sub(least(early, figure));
    assert!(growth(|usage| usage.descriptors as u64) <= 4, "{usages:?}");
    assert!(growth(|usage| usage.heap_bytes) <= 1 << 20, "{usages:?}");
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn state_carries_on() {
    let site = Site::new();
    let bird = site.bird();
    let file = |check: &str| {
        let hourly = "interval = '1h', timeout = '5s'";
        let web = Site::vip_with("web", "198.51.100.10", &format!("{hourly}, {check}"), "");
        format!(
            "{HEAD}{web}{}",
            Site::constant_vip("other", "198.51.100.11")
        )
    };
    let mut felis = start(&site, &file("rise = 1"));
    wait_eq(|| bird.count("edge"), 2);
    felis.cli("drain other --reason disk").expect(0, "drained");
    assert_eq!(felis.reload(&file("rise = 4"))["pending"], json!(["web"]));
    let passes =
        |felis: &felis_lab::Felis| felis.vip("web")["checks"][1]["consecutive_passes"].clone();
    wait_eq(|| passes(&felis), 1);
    wait_eq(|| bird.changes("edge"), (3, 0));
    let before = felis.status();
    let events = felis.http("GET /api/v1/events").json()["events"].clone();
    let follower = Process::start(
        felis.command("events --follow"),
        site.edge.path("follow.log"),
    );
    follower.wait_for_log("disk");

    // The second finds the governing definition in a file that the first never read from the disk.
    for count in [2, 3] {
        felis.take_over();
        wait_eq(|| passes(&felis), count);
    }
    let after = felis.status();
    assert_eq!(after["config"]["generation"], 2);
    assert_eq!(after["config"]["pending_vips"], json!(["web"]));
    assert_eq!(after["drains"], before["drains"]);
    assert_eq!(after["vips"][0]["reason"], "drained: disk");
    let later = felis.http("GET /api/v1/events").json()["events"].clone();
    assert!(
        later
            .as_array()
            .unwrap()
            .starts_with(events.as_array().unwrap())
    );
    wait_eq(|| follower.log().matches("took over from").count(), 2);
    assert_eq!(follower.log().matches("reload applied").count(), 1);

    felis.http("POST /api/v1/vips/web/check");
    assert_eq!(felis.vip("web")["pending"], false);
    assert_eq!(bird.changes("edge"), (3, 0));
    felis.cli("undrain other").expect(0, "undrained");
    wait_eq(|| bird.changes("edge"), (4, 0));
}

#[test]
fn slow_router_gets_each_prefix_once() {
    let site = Site::new();
    site.router.sysctl("ipv4/tcp_rmem", "4096 4096 4096");
    site.edge.sysctl("ipv4/tcp_wmem", "4096 4096 4096");
    let prefixes: Vec<_> = (0..10_000).map(|n| Site::address(n).to_string()).collect();
    let mut felis = start(
        &site,
        &format!(
            "{HEAD}passive = true\n{}",
            Site::constant_vip("many", &prefixes.join(" "))
        ),
    );
    felis.wait_for_state("many", "announced");

    let mut peer = Peer::connect(&site);
    let greeting = [open(0, &[0]), message(4, &[])].concat();
    peer.0.write_all(&greeting[..7]).unwrap();
    felis.take_over();
    peer.0.write_all(&greeting[7..]).unwrap();

    let mut announced = Vec::new();
    let mut take_overs = 0;
    loop {
        let update = peer.next_of(2);
        if update == [0; 4] {
            break;
        }
        assert_eq!(update[..2], [0, 0], "a withdrawal");
        announced.extend(
            update[4 + usize::from(update[3])..]
                .chunks(5)
                .map(<[u8]>::to_vec),
        );
        if announced.len() < 6000 {
            assert_eq!(
                felis.http("GET /status?limit=0").json()["peers"][0]["up_to_date"],
                false
            );
            felis.take_over();
            take_overs += 1;
        }
    }
    assert!(take_overs >= 5);
    assert_eq!(announced.len(), 10_000);
    announced.sort();
    announced.dedup();
    assert_eq!(announced.len(), 10_000);
    wait_eq(
        || felis.metric("felis_bgp_routes_advertised"),
        Some(10_000.0),
    );
}

#[test]
fn unnumbered_routers_stay() {
    let rack = Rack::new();
    let [mut first, _second] = rack.start(binary());
    let queries = Queries::start(&rack.client, Rack::DNS);
    queries.wait_until_all_are_answered();
    let monitor = first.host.start("monitor", "ip monitor route");

    for _ in 0..3 {
        first.hand_over_to(first.start_successor("env NODE=192.0.2.11"));
        first.wait_for_probes("dns", 1);
    }
    Rack::wait_until_whole(&first);
    assert_eq!(first.metric("felis_bgp_session_flaps_total"), Some(0.0));
    assert_eq!(monitor.log(), "");
    assert_eq!(first.status()["warnings"], json!([]));

    rack.set_cut(true);
    wait_eq(|| first.metric("felis_default_route_next_hops"), Some(2.0));
    wait_until("the change of route", || monitor.log().contains("default"));
}
