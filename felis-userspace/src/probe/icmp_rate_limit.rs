//! When silence from another host can be believed.
//!
//! Linux sends each peer one ICMP error a second, after a burst of six. While that allowance is
//! spent, a closed port is as silent as an open one. So felis keeps track of what it has drawn from
//! each host, and has the checks that were refused take turns, which leaves some for the others.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::sync::lock;

/// The kernel's period: a second, and a little for drift and for the round trip.
pub const PERIOD: Duration = Duration::from_millis(1100);
const BURST: u32 = 6;
/// The time between the turns of refused checks, so that together they use less than half of the
/// allowance.
const TURN: Duration = Duration::from_millis(2500);

pub struct IcmpAllowances {
    /// Until this time, a process before this one may have spent any host's allowance.
    known_from: Instant,
    by_host: Mutex<HashMap<IpAddr, IcmpAllowance>>,
}

struct IcmpAllowance {
    /// When the last datagram that was refused was sent.
    drawn_at: Instant,
    spent_until: Instant,
    last_turn: Instant,
}

impl IcmpAllowances {
    pub fn new(now: Instant) -> Self {
        Self {
            known_from: now + PERIOD,
            by_host: Mutex::default(),
        }
    }

    /// Whether the host may have had no refusal left for a datagram that was sent then.
    pub fn was_spent(&self, host: IpAddr, sent_at: Instant) -> bool {
        let covers = |allowance: &IcmpAllowance| {
            (allowance.drawn_at..allowance.spent_until).contains(&sent_at)
        };
        sent_at < self.known_from || lock(&self.by_host).get(&host).is_some_and(covers)
    }

    /// Notes that a datagram was refused. Returns when its check may send the next.
    pub fn draw(&self, host: IpAddr, sent_at: Instant) -> Instant {
        let mut by_host = lock(&self.by_host);
        // For all that we know, the first refusal is the last of a burst.
        let allowance = by_host.entry(host).or_insert(IcmpAllowance {
            drawn_at: sent_at,
            spent_until: sent_at,
            last_turn: sent_at,
        });

        let when_full = sent_at.checked_sub(PERIOD * (BURST - 1)).unwrap_or(sent_at);
        allowance.spent_until = allowance.spent_until.clamp(when_full, sent_at) + PERIOD;
        allowance.drawn_at = sent_at;
        allowance.last_turn = allowance.last_turn.max(sent_at) + TURN;
        allowance.last_turn
    }
}

#[test]
fn refused_checks_take_turns() {
    let start = Instant::now();
    let at = |milliseconds| start + Duration::from_millis(milliseconds);
    let host = IpAddr::from([192, 0, 2, 1]);
    let allowances = IcmpAllowances::new(start);
    assert!(allowances.was_spent(host, at(1000)));
    assert!(!allowances.was_spent(host, at(1200)));

    assert_eq!(allowances.draw(host, at(2000)), at(4500));
    assert_eq!(allowances.draw(host, at(2001)), at(7000));
    assert!(allowances.was_spent(host, at(3000)));
    assert!(!allowances.was_spent([192, 0, 2, 9].into(), at(3000)));

    allowances.draw(host, at(7000));
    assert!(!allowances.was_spent(host, at(7001)));
}
