//! BGP framing and the session: any bytes, split anywhere, on either connection.
#![no_main]

use std::time::{Duration, Instant};

use felis::{
    config::{self, Config, Priority},
    routing::bgp::{LocalAddresses, Rib, Session, Side},
};

static CONFIG: std::sync::LazyLock<Config> = std::sync::LazyLock::new(|| {
    let file = include_str!("../../felis-userspace/dist/felis.toml");
    let mut config = config::parse("felis.toml", file).unwrap().config;
    config.bgp.install_metric = Some(20);
    config
});

// Each input is a side, whether to give the bytes a sound header, a type, the seconds that pass,
// and the bytes.
libfuzzer_sys::fuzz_target!(|inputs: Vec<(bool, bool, u8, u8, &[u8])>| {
    let mut now = Instant::now();
    let mut rib = Rib::default();
    for vip in CONFIG.vips.values() {
        rib.apply([(
            vip.prefixes[0],
            Some(vip.policy.routes[Priority::Normal].clone()),
        )]);
    }
    let mut session = Session::new(
        &CONFIG.router,
        &CONFIG.bgp,
        CONFIG.bgp.neighbors[0].clone(),
        0,
        now,
    );
    let addresses = LocalAddresses {
        local: CONFIG.router.id.into(),
        ipv4: Some(CONFIG.router.id),
        ipv4_is_configured: false,
        ipv6: None,
    };
    for side in Side::BOTH {
        session.connected(side, addresses, now);
    }
    for (is_incoming, is_framed, kind, seconds, body) in inputs {
        let side = Side::BOTH[usize::from(is_incoming)];
        if is_framed {
            session.receive(
                side,
                &[
                    &[0xff; 16][..],
                    &(19 + body.len() as u16).to_be_bytes(),
                    &[kind],
                ]
                .concat(),
                now,
            );
        }
        for chunk in body.chunks(usize::from(kind) + 1) {
            session.receive(side, chunk, now);
        }
        now += Duration::from_secs(seconds.into());
        session.handle_timeout(now);
        let count = session.transmit(side, &rib, now).len();
        session.written(side, count, now);
        while session.poll_action().is_some() {}
        assert!(
            session.poll_timeout().is_none_or(|at| at > now),
            "the driver would spin"
        );
        let error = session
            .status()
            .last_failure
            .map(|failure| failure.to_string());
        assert!(!error.unwrap_or_default().contains(char::is_control));
    }
});
