//! BFD with a real router.

use std::{net::UdpSocket, time::Duration};

use felis_lab::{Bird, Felis, Flow, Signal, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, refusal, start};

pub fn bfd(milliseconds: u32) -> String {
    format!(
        "bfd = {{ enabled = true, desired_minimum_tx_interval = '{milliseconds}ms', \
         required_minimum_receive = {milliseconds}000 }}\n"
    )
}

pub fn router(site: &Site, neighbor: &str, milliseconds: u32) -> Bird {
    let protocol = format!(
        "protocol bfd bfd1 {{ interface \"*\" {{ interval {milliseconds} ms; multiplier 3; }}; }}"
    );
    site.bird_with(
        &format!("local as 65000; neighbor {neighbor} as 65001; bfd;"),
        "",
        &protocol,
    )
}

pub fn wait_until_up(felis: &Felis, bird: &Bird, detection: f64) {
    // BGP first: if both ends dial at once BIRD may start over, and take its BFD session along.
    wait_until("routes", || bird.count("edge") > 0);
    wait_eq(
        || {
            felis.http("GET /status?limit=0").json()["peers"][0]["bfd"]["detection_time_seconds"]
                .clone()
        },
        detection,
    );
    wait_until("BFD at the router", || {
        bird.ask("show bfd sessions")
            .contains(&format!("{detection:.3}"))
    });
}

pub fn times_down(felis: &Felis) -> usize {
    felis.process.log().matches("BFD down").count()
}

/// The hold time is 90 s, so only BFD can do this within the lab's timeout. `cargo xtask bench`
/// times it.
#[test]
fn silence_loses_routes() {
    let site = Site::new();
    for (ours, theirs) in [("192.0.2.2", "192.0.2.1"), ("2001:db8::2", "2001:db8::1")] {
        let bird = router(&site, ours, 50);
        let head = HEAD.replace("address = '192.0.2.1'", &format!("address = '{theirs}'"));
        let felis = start(
            &site,
            &format!(
                "{head}{}{}",
                bfd(50),
                Site::constant_vip("web", "198.51.100.10")
            ),
        );
        wait_until_up(&felis, &bird, 0.15);
        felis.process.signal(Signal::STOP);
        wait_eq(|| bird.count("edge"), 0);
        felis.process.signal(Signal::CONT);
        wait_until_up(&felis, &bird, 0.15);

        site.edge.write(
            "cut.nft",
            "table inet cut \
             { chain in { type filter hook input priority 0; iifname eth0 drop; }; }",
        );
        site.edge.run("nft -f cut.nft");
        wait_eq(|| bird.count("edge"), 0);
        wait_eq(
            || felis.status()["peers"][0]["bfd"]["last_error"].clone(),
            "no packet within the detection time",
        );
        assert_has(
            felis.cli("events").text,
            "BGP down: sent Cease: BFD Down (6/10)",
        );
        site.edge.run("nft flush ruleset");
    }
}

#[test]
fn bgp_survives_bfd_without_failure() {
    let site = Site::new();
    let bird = site.bird();
    let socket = site
        .router
        .enter(|| UdpSocket::bind("192.0.2.1:3784"))
        .unwrap();
    socket.set_read_timeout(Some(felis_lab::TIMEOUT)).unwrap();

    let felis = start(
        &site,
        &format!(
            "{HEAD}{}{}",
            bfd(300),
            Site::constant_vip("web", "198.51.100.10")
        ),
    );
    wait_eq(|| bird.count("edge"), 1);

    let hear = || {
        let mut packet = [0; 24];
        assert!(socket.recv_from(&mut packet).unwrap().1.port() >= 49152);
        packet
    };
    let first = hear();
    let minute = 60_000_000_u32.to_be_bytes();
    let packet = |flags: u8| {
        [
            &[0x20, flags, 3, 24, 0, 0, 0, 9],
            &first[4..8],
            &minute,
            &[0, 1, 0, 0],
            &[0; 4],
        ]
        .concat()
    };
    let say = |flags, ttl| {
        socket.set_ttl(ttl).unwrap();
        socket.send_to(&packet(flags), "192.0.2.2:3784").unwrap();
    };

    let state = || felis.status()["peers"][0]["bfd"]["state"].clone();
    say(0x80, 255);
    wait_eq(state, "up");
    // Down from a hop away is ignored; the final that answers the poll shows that it has been seen.
    say(0x40, 254);
    say(0xe0, 255);
    assert_eq!(
        std::iter::repeat_with(hear)
            .find(|packet| packet[1] & 0x10 != 0)
            .unwrap()[1]
            >> 6,
        3
    );
    // Its discriminator names the session, whichever address of the router's it comes from.
    site.router.run("ip address add 192.0.2.9/24 dev eth0");
    let other = site
        .router
        .enter(|| UdpSocket::bind("192.0.2.9:0"))
        .unwrap();
    other.set_ttl(255).unwrap();
    other.send_to(&packet(0x00), "192.0.2.2:3784").unwrap();
    wait_eq(state, "down");
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));
    assert_eq!(bird.changes("edge"), (1, 0));
}

#[test]
fn port_in_use_is_reported() {
    let site = Site::new();
    let _held = site.edge.enter(|| UdpSocket::bind("0.0.0.0:3784")).unwrap();
    refusal(&site.edge, &format!("vips = []\n{HEAD}{}", bfd(300)))
        .expect(1, "holds the port. Switch BFD off there");
}

#[test]
fn flood_flaps_nothing() {
    let site = Site::new();
    let bird = router(&site, "192.0.2.2", 100);
    site.service.fail("/shut");
    let config = |round: u32| {
        let churn = (0..300).map(|n| {
            Site::constant_vip(
                &format!("v{}", n + round % 2 * 300),
                &Site::address(n + round % 2 * 300).to_string(),
            )
        });
        format!(
            "{HEAD}{}{}{}",
            bfd(100),
            Site::vip("shut", "198.51.100.2"),
            churn.collect::<String>()
        )
    };

    let felis = start(&site, &config(0));
    wait_until_up(&felis, &bird, 0.3);
    let times_down_before = times_down(&felis);
    let flood = Flow::start(&site.router, "198.51.100.2", Duration::ZERO);
    std::thread::scope(|scope| {
        let reloads = scope.spawn(|| {
            for round in 1..=15 {
                assert_eq!(felis.reload(&config(round))["outcome"], "applied");
            }
        });
        while !reloads.is_finished() {
            assert_eq!(felis.http("GET /metrics").status, 200);
        }
    });

    assert!(flood.stop() > 10_000);
    assert_eq!(times_down(&felis), times_down_before);
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));
}

#[test]
fn bfd_down_warning_has_hint() {
    let site = Site::new();
    let bird = site.bird_with(
        "local 192.0.2.1 as 65001; neighbor 192.0.2.2 as 65001; bfd;",
        "",
        "protocol bfd {}",
    );
    let config = |keys| {
        format!(
            "vips = []\n{}bfd = {{ enabled = true, {keys} }}",
            HEAD.replace("65000", "65001")
        )
    };
    let felis = start(&site, &config(""));
    felis.process.wait_for_log("BGP is up and BFD is not");
    felis.cli("status").expect(0, "try `bfd.multihop = true`");
    assert_has(&felis.status()["peers"][0]["bfd"]["hint"], "iBGP");
    drop(felis);

    let felis = start(&site, &config("multihop = true"));
    wait_eq(|| felis.metric("felis_bfd_session_up"), Some(1.0));
    wait_until("BFD at the router", || {
        bird.ask("show bfd sessions").contains("Up")
    });
    assert_eq!(felis.status()["warnings"].to_string(), "[]");
}
