//! UPDATEs, as they are read for default routes, in a session that is already up.
#![no_main]

use std::{sync::LazyLock, time::Instant};

use felis::{
    config::{self, Config},
    routing::bgp::{LocalAddresses, Rib, Session, SessionState, Side},
};

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let file = include_str!("../../felis-userspace/dist/felis.toml");
    let mut config = config::parse("felis.toml", file).unwrap().config;
    config.bgp.install_metric = Some(20);
    config
});

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [
        &[0xff; 16][..],
        &(19 + body.len() as u16).to_be_bytes(),
        &[kind],
        body,
    ]
    .concat()
}

fn counted(field: &[u8]) -> Vec<u8> {
    [&(field.len() as u16).to_be_bytes(), field].concat()
}

// Whether ASNs have four bytes, and an UPDATE's three fields.
libfuzzer_sys::fuzz_target!(|input: (bool, &[u8], &[u8], &[u8])| {
    let (four_byte_asn, withdrawn, attributes, announced) = input;
    let now = Instant::now();
    let side = Side::Outgoing;
    let neighbor = CONFIG.bgp.neighbors[0].clone();
    let mut session = Session::new(&CONFIG.router, &CONFIG.bgp, neighbor, 0, now);
    let addresses = LocalAddresses {
        local: CONFIG.router.id.into(),
        ipv4: Some(CONFIG.router.id),
        ipv4_is_configured: false,
        ipv6: None,
    };
    session.connected(side, addresses, now);

    let parameters: &[u8] = if four_byte_asn {
        &[8, 2, 6, 65, 4, 0, 0, 0xfd, 0xe8]
    } else {
        &[0]
    };
    let open = message(
        1,
        &[&[4, 0xfd, 0xe8, 0, 0, 192, 0, 2, 1], parameters].concat(),
    );
    session.receive(side, &[open, message(4, &[])].concat(), now);
    assert_eq!(session.status().state, SessionState::Established);
    session.transmit(side, &Rib::default(), now);

    let update = [&counted(withdrawn)[..], &counted(attributes), announced].concat();
    if update.len() <= 4096 - 19 {
        session.receive(side, &message(2, &update), now);
        let status = session.status();
        let has_default = status.defaults != Default::default();
        assert!(
            !has_default || status.malformed_updates == 0,
            "a malformed route was taken"
        );
    }
});
