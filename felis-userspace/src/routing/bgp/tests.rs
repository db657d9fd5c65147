//! Sessions on a fake clock.

use std::{
    collections::BTreeSet,
    io::ErrorKind,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use super::{
    packet::{self, Capabilities, Message, Open},
    *,
};
use crate::config::{Asn, Priority, Route, tests::with_vips};

const OURS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const ADDRESSES: LocalAddresses = LocalAddresses {
    local: std::net::IpAddr::V4(OURS),
    ipv4: Some(OURS),
    ipv4_is_configured: false,
    ipv6: None,
};

struct Bench {
    session: Session,
    rib: Rib,
    now: Instant,
}

impl Bench {
    fn new() -> Self {
        let config = with_vips("[]");
        let now = Instant::now();
        Self {
            session: Session::new(
                &config.router,
                &config.bgp,
                config.bgp.neighbors[0].clone(),
                0,
                now,
            ),
            rib: Rib::default(),
            now,
        }
    }

    fn hear(&mut self, side: Side, write: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = Vec::new();
        write(&mut bytes);
        self.session.receive(side, &bytes, self.now);
    }

    fn open(&mut self, side: Side, id: u8, hold_seconds: u16) {
        assert!(self.session.connected(side, ADDRESSES, self.now));
        let open = Open {
            asn: Asn(65000),
            hold_seconds,
            id: [192, 0, 2, id].into(),
            capabilities: Capabilities::default(),
        };
        self.hear(side, |bytes| open.encode(bytes));
    }

    fn establish(&mut self, hold_seconds: u16) {
        self.open(Side::Outgoing, 1, hold_seconds);
        self.hear(Side::Outgoing, packet::encode_keepalive);
        self.sent();
        self.sent();
    }

    fn sent(&mut self) -> Vec<Message<'static>> {
        let bytes = self
            .session
            .transmit(Side::Outgoing, &self.rib, self.now)
            .to_vec();
        self.session.written(Side::Outgoing, bytes.len(), self.now);
        let mut rest = &*bytes.leak();
        std::iter::from_fn(|| packet::decode(&mut rest).unwrap()).collect()
    }

    /// Goes to the next timer, and returns how long that was.
    fn wait(&mut self) -> Duration {
        let next = self.session.poll_timeout().unwrap();
        let waited = next - std::mem::replace(&mut self.now, next);
        self.session.handle_timeout(next);
        waited
    }

    fn actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.session.poll_action()).collect()
    }
}

#[test]
fn collision_keeps_higher_identifier() {
    for (id, loser) in [(1, Side::Incoming), (3, Side::Outgoing)] {
        let mut bench = Bench::new();
        for side in Side::BOTH {
            bench.open(side, id, 90);
        }
        assert!(
            matches!(&bench.actions()[..], [Action::Close(side, bytes)] if *side == loser && bytes.ends_with(&[3, 6, 7]))
        );
        for side in Side::BOTH {
            bench.hear(side, packet::encode_keepalive);
        }
        assert_eq!(bench.session.status().state, SessionState::Established);
        assert_eq!(bench.session.status().last_failure, None);
        assert!(
            !bench
                .session
                .connected(Side::Incoming, ADDRESSES, bench.now)
        );
    }
}

#[test]
fn double_collision_retries_soon() {
    let mut bench = Bench::new();
    bench.open(Side::Incoming, 1, 90);
    bench.open(Side::Outgoing, 1, 90);
    // The router chose the first before it heard our verdict.
    bench.hear(Side::Outgoing, |bytes| {
        packet::encode_notification(&Code::COLLISION.into(), bytes);
    });
    bench.actions();

    assert!(bench.wait() <= Duration::from_millis(200));
    assert!(matches!(bench.actions()[..], [Action::Dial]));
}

#[test]
fn backoff_grows_only_for_refusals() {
    let delays = |fail: fn(&mut Bench)| {
        let mut bench = Bench::new();
        bench.wait();
        let mut delays = Vec::new();
        for _ in 0..10 {
            fail(&mut bench);
            delays.push(bench.wait().as_secs_f64());
        }
        assert_eq!(
            bench
                .actions()
                .iter()
                .filter(|action| matches!(action, Action::Failed(_)))
                .count(),
            1,
            "it is logged once"
        );
        delays
    };

    let down = delays(|bench| {
        bench.session.dial_failed(
            Failure::Unreachable {
                cause: ErrorKind::TimedOut,
                on_link: true,
            },
            bench.now,
        );
    });

    assert!(
        down[0] <= 0.2 && down[5..].iter().all(|delay| (1.5..=2.0).contains(delay)),
        "{down:?}"
    );
    let refused = delays(|bench| {
        bench
            .session
            .connected(Side::Outgoing, ADDRESSES, bench.now);
        bench.hear(Side::Outgoing, |bytes| {
            packet::encode_notification(&Code::BAD_PEER_AS.into(), bytes);
        });
    });
    assert!(
        refused[0] >= 0.75
            && refused[5..]
                .iter()
                .all(|delay| (22.5..=30.0).contains(delay)),
        "{refused:?}"
    );
    assert!((refused[8] - refused[9]).abs() > 0.001, "no jitter");
}

#[test]
fn hold_time_negotiation() {
    let mut bench = Bench::new();
    bench.establish(9);
    let started = bench.now;
    while bench.session.status().state == SessionState::Established {
        assert!(bench.wait() <= Duration::from_secs(3));
        assert!(matches!(bench.sent()[..], [Message::Keepalive] | []));
    }
    assert_eq!(bench.now - started, Duration::from_secs(9));
    assert_eq!(
        bench.session.status().last_failure,
        Some(Failure::Sent(Code::HOLD_TIMER_EXPIRED.into()))
    );
    bench.establish(0);
    assert_eq!(bench.session.poll_timeout(), None);
}

#[test]
fn send_hold_timer() {
    let mut bench = Bench::new();
    bench.establish(9);
    let vip =
        with_vips("[{ name: v, prefix: 198.51.100.1, check: { type: always } }]").vips["v"].clone();
    let started = bench.now;
    let mut most = 0;
    while bench.session.status().state == SessionState::Established {
        for route in [Some(vip.policy.routes[Priority::Normal].clone()), None]
            .into_iter()
            .cycle()
            .take(1000)
        {
            bench.rib.apply([(vip.prefixes[0], route)]);
            most = most.max(
                bench
                    .session
                    .transmit(Side::Outgoing, &bench.rib, bench.now)
                    .len(),
            );
        }
        bench.hear(Side::Outgoing, packet::encode_keepalive);
        bench.wait();
    }

    assert_eq!(most, 46);
    assert_eq!(bench.now - started, Duration::from_secs(18));
    assert_eq!(
        bench.session.status().last_failure.unwrap().to_string(),
        "sent Send Hold Timer Expired (8/0)"
    );
}

#[test]
fn refused_capabilities_are_dropped() {
    let mut bench = Bench::new();
    bench
        .session
        .connected(Side::Outgoing, ADDRESSES, bench.now);
    bench.hear(Side::Outgoing, |bytes| {
        packet::encode_notification(&Code::UNSUPPORTED_PARAMETER.into(), bytes);
    });
    bench
        .session
        .connected(Side::Outgoing, ADDRESSES, bench.now);
    assert!(
        matches!(bench.sent()[..], [Message::Open(open)] if open.capabilities == Capabilities::default())
    );
}

#[test]
fn withdrawal_overtakes_bulk_work() {
    let mut bench = Bench::new();
    let policy =
        with_vips("[{ name: v, prefix: 198.51.100.1, check: { type: always } }]").vips["v"]
            .policy
            .clone();
    let prefix = |n: u32| ipnet::IpNet::from(std::net::IpAddr::V4((0xc612_0000 + n).into()));
    bench
        .rib
        .apply((0..65_536).map(|n| (prefix(n), Some(policy.routes[Priority::Normal].clone()))));
    bench.establish(90);
    while !bench.sent().is_empty() {}
    assert_eq!(bench.session.status().routes, 65_536);

    bench
        .rib
        .apply((0..65_536).map(|n| (prefix(n), Some(policy.routes[Priority::Drained].clone()))));
    assert!(bench.sent().len() <= 4, "a batch is bounded");
    bench.rib.apply([(prefix(77), None)]);
    let next = bench
        .session
        .transmit(Side::Outgoing, &bench.rib, bench.now);
    assert_eq!(next[18..26], [2, 0, 5, 32, 198, 18, 0, 77]);

    assert_eq!(bench.session.withdrawals_written(bench.now), Some(0));
    assert_eq!(
        bench
            .session
            .withdrawals_written(bench.now + Session::STALL),
        None
    );
    bench.sent();
    assert_eq!(
        bench.session.withdrawals_written(bench.now),
        Some(bench.rib.last_withdrawal)
    );
    assert!(bench.session.has_more(Side::Outgoing, &bench.rib));
}

#[test]
fn the_count_of_routes_follows_every_change() {
    let vips = with_vips("[{ name: v, prefix: 198.51.100.1, check: { type: always } }]").vips;
    let policy = &vips["v"].policy;
    let for_another = Route {
        neighbors: Some(["another".into()].into()),
        ..(*policy.routes[Priority::Normal]).clone()
    };
    let choices = [
        None,
        Some(policy.routes[Priority::Normal].clone()),
        Some(policy.routes[Priority::Drained].clone()),
        Some(for_another.into()),
    ];
    let prefix = |n: u32| ipnet::IpNet::from(std::net::IpAddr::V4((0xc612_0000 + n).into()));

    let mut bench = Bench::new();
    bench.establish(90);
    let mut random = fastrand::Rng::with_seed(1);
    let mut ours = BTreeSet::new();
    for step in 0..300 {
        for _ in 0..random.usize(..100) {
            let prefix = prefix(random.u32(..2000));
            let route = random.choice(&choices).unwrap().clone();
            match &route {
                Some(route) if route.neighbors.is_none() => ours.insert(prefix),
                _ => ours.remove(&prefix),
            };
            bench.rib.apply([(prefix, route)]);
        }
        let ipv4 = (random.u8(..10) > 0).then_some(OURS);
        let addresses = LocalAddresses { ipv4, ..ADDRESSES };
        bench.session.set_addresses(Side::Outgoing, addresses);
        while bench.session.has_more(Side::Outgoing, &bench.rib) {
            bench.sent();
        }
        let expected = ipv4.map_or(0, |_| ours.len());
        assert_eq!(bench.session.status().routes, expected, "step {step}");
    }
}

impl Bench {
    /// Has a new connection refused without a reason, and returns what it had offered.
    fn refuse(&mut self) -> Capabilities {
        self.session.connected(Side::Outgoing, ADDRESSES, self.now);
        let [Message::Open(open)] = self.sent()[..] else {
            panic!("no OPEN")
        };
        self.hear(Side::Outgoing, |bytes| {
            packet::encode_notification(&Code::UNSUPPORTED_CAPABILITY.into(), bytes);
        });
        open.capabilities
    }
}

#[test]
fn futile_stripping_starts_over() {
    let mut bench = Bench::new();
    let all = bench.refuse();
    let mut offers = std::iter::repeat_with(|| bench.refuse()).take(4);
    assert_ne!(offers.next(), Some(all));
    assert!(offers.any(|offer| offer == all));
}

#[test]
fn router_that_refuses_its_own_capability_gets_a_session() {
    let mut bench = Bench::new();
    let mut states = Vec::new();
    for _ in 0..2 {
        let capabilities = bench.refuse();
        bench
            .session
            .connected(Side::Outgoing, ADDRESSES, bench.now);
        let open = Open {
            asn: Asn(65000),
            hold_seconds: 90,
            id: [192, 0, 2, 1].into(),
            capabilities,
        };
        bench.hear(Side::Outgoing, |bytes| open.encode(bytes));
        bench.hear(Side::Outgoing, packet::encode_keepalive);
        states.push(bench.session.status().state == SessionState::Established);
    }
    assert_eq!(states, [false, true]);
}
