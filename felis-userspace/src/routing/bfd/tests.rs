//! Two sessions joined in memory, on a fake clock.

use std::{
    num::NonZeroU32,
    time::{Duration, Instant},
};

use super::*;
use crate::config::Bfd;

struct Pair {
    ends: [Session; 2],
    now: Instant,
    /// What the first end has sent, and what it has reported.
    sent: Vec<(Instant, Packet)>,
    changes: Vec<(Instant, Change)>,
}

impl Pair {
    fn new(milliseconds: [u64; 2]) -> Self {
        let session = |at: usize, discriminator| {
            let interval = Duration::from_millis(milliseconds[at]);
            Session::new(
                Bfd {
                    multihop: false,
                    strict: false,
                    port: 3784,
                    transmit: interval,
                    receive: interval,
                    multiplier: 3,
                },
                discriminator,
            )
        };

        let ends = [session(0, NonZeroU32::MIN), session(1, NonZeroU32::MAX)];
        Self {
            ends,
            now: Instant::now(),
            sent: Vec::new(),
            changes: Vec::new(),
        }
    }

    fn run(&mut self, seconds: u64, connected: bool) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            let now = self.now;
            if let Some(change) = self.ends[0].handle_timeout(now) {
                self.changes.push((now, change));
            }
            self.ends[1].handle_timeout(now);
            while let Some((from, packet)) =
                (0..2).find_map(|from| Some((from, self.ends[from].poll_transmit(now)?)))
            {
                if from == 0 {
                    self.sent.push((now, packet));
                }
                if !connected {
                    continue;
                }
                let packet = Packet::decode(&packet.encode()).unwrap();
                if let Some(change) = self.ends[1 - from].receive(&packet, now)
                    && from == 1
                {
                    self.changes.push((now, change));
                }
            }
            self.now = self
                .ends
                .iter()
                .filter_map(Session::poll_timeout)
                .min()
                .unwrap();
        }
    }

    /// The gaps between the packets since the last call, in milliseconds.
    fn gaps(&mut self) -> Vec<u128> {
        std::mem::take(&mut self.sent)
            .windows(2)
            .map(|pair| (pair[1].0 - pair[0].0).as_millis())
            .collect()
    }
}

#[test]
fn transmit_interval_negotiation() {
    let mut pair = Pair::new([50, 100]);
    pair.run(10, false);
    assert!(pair.gaps().iter().all(|gap| (750..=1000).contains(gap)));
    pair.run(3, true);
    assert!(
        pair.sent.iter().any(|(_, packet)| packet.poll)
            && pair.sent.iter().all(|(_, p)| !(p.poll && p.is_final))
    );
    pair.gaps();
    pair.run(10, true);
    assert!(
        pair.sent
            .iter()
            .all(|(_, packet)| packet.state == State::Up && !packet.poll)
    );
    let gaps = pair.gaps();
    assert_eq!(gaps.iter().min(), Some(&75));
    assert_eq!(gaps.iter().max(), Some(&99));
}

#[test]
fn detection_timeout() {
    let mut pair = Pair::new([50, 50]);
    pair.run(3, true);
    let cut_at = pair.now;
    pair.run(2, false);
    let [(_, Change::Up), (failed_at, Change::Failed(_))] = pair.changes[..] else {
        panic!("{:?}", pair.changes)
    };
    assert!((100..=150).contains(&(failed_at - cut_at).as_millis()));

    pair.run(3, true);
    pair.ends[1].stop();
    pair.run(5, true);
    assert!(matches!(
        pair.changes[2..],
        [(_, Change::Up), (_, Change::Disabled)]
    ));
}

#[test]
fn unsound_packets_are_discarded() {
    let good = Pair::new([50, 50]).ends[0]
        .poll_transmit(Instant::now())
        .unwrap()
        .encode();
    assert!(Packet::decode(&good).is_some() && Packet::decode(&good[..23]).is_none());

    // The version, authentication, multipoint, up with nobody, the multiplier, the length, and the
    // discriminator.
    for (at, byte) in [
        (0, 0x40),
        (1, 0x44),
        (1, 0x41),
        (1, 0xc0),
        (2, 0),
        (3, 23),
        (3, 25),
        (7, 0),
    ] {
        let mut bad = good.clone();
        bad[at] = byte;
        assert_eq!(Packet::decode(&bad), None, "byte {at}");
    }
}
