//! BFD packets, and the session that takes them.
#![no_main]

use std::time::{Duration, Instant};

use felis::{
    config::Bfd,
    routing::bfd::{Packet, Session},
};

libfuzzer_sys::fuzz_target!(|inputs: Vec<(u16, &[u8])>| {
    let mut now = Instant::now();
    let interval = Duration::from_millis(50);
    let mut session = Session::new(
        Bfd {
            multihop: false,
            strict: false,
            port: 3784,
            transmit: interval,
            receive: interval,
            multiplier: 3,
        },
        std::num::NonZeroU32::MIN,
    );
    for (milliseconds, bytes) in inputs {
        if let Some(packet) = Packet::decode(bytes) {
            assert_eq!(Packet::decode(&packet.encode()), Some(packet));
            session.receive(&packet, now);
        }
        now += Duration::from_millis(milliseconds.into());
        session.handle_timeout(now);
        assert!(
            std::iter::from_fn(|| session.poll_transmit(now))
                .take(3)
                .count()
                < 3,
            "a final and one more are the most"
        );
        assert!(
            session.poll_timeout().is_none_or(|at| at > now),
            "the driver would spin"
        );
    }
});
