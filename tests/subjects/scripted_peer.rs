//! What real routers will not do.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use felis_lab::{Bird, Site, TIMEOUT, wait_eq, wait_until};

use crate::{HEAD, assert_has, start};

pub fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [
        &[0xff; 16][..],
        &u16::try_from(19 + body.len()).unwrap().to_be_bytes(),
        &[kind],
        body,
    ]
    .concat()
}

/// An OPEN from AS 65000. `parameters` starts with its length.
pub fn open(hold: u8, parameters: &[u8]) -> Vec<u8> {
    message(
        1,
        &[&[4, 0xfd, 0xe8, 0, hold, 192, 0, 2, 1], parameters].concat(),
    )
}

pub struct Peer(pub TcpStream);

impl Peer {
    /// Connects, and takes felis's OPEN.
    pub fn connect(site: &Site) -> Self {
        felis_lab::wait_for("felis's OPEN", || {
            let stream = site
                .router
                .enter(|| TcpStream::connect("192.0.2.2:179"))
                .unwrap();
            stream
                .set_read_timeout(Some(TIMEOUT))
                .and(stream.set_nodelay(true))
                .unwrap();
            let mut peer = Self(stream);
            peer.next()
                .is_some_and(|(kind, _)| kind == 1)
                .then_some(peer)
        })
    }

    pub fn establish(site: &Site, open: &[u8]) -> Self {
        let mut peer = Self::connect(site);
        peer.0
            .write_all(&[open, &message(4, &[])].concat())
            .unwrap();
        peer
    }

    pub fn next(&mut self) -> Option<(u8, Vec<u8>)> {
        let mut header = [0; 19];
        self.0.read_exact(&mut header).ok()?;
        let mut body = vec![0; usize::from(u16::from_be_bytes([header[16], header[17]])) - 19];
        assert!(body.len() <= 4096 - 19);
        self.0.read_exact(&mut body).ok()?;
        Some((header[18], body))
    }

    pub fn next_of(&mut self, kind: u8) -> Vec<u8> {
        std::iter::from_fn(|| self.next())
            .find(|message| message.0 == kind)
            .expect("the connection ended first")
            .1
    }
}

#[test]
fn peer_without_capabilities() {
    let site = Site::new();
    let vip = Site::constant_vip("web", "198.51.100.10 2001:db8:f::10");
    let felis = start(
        &site,
        &format!("{}passive = true\n{vip}", HEAD.replace("65001", "'1.10'")),
    );
    felis.wait_for_state("web", "announced");
    let mut peer = Peer::connect(&site);
    for byte in open(0, &[0]) {
        peer.0.write_all(&[byte]).unwrap();
    }
    peer.next_of(4);
    wait_eq(
        || felis.status()["peers"][0]["session_state"].clone(),
        "openconfirm",
    );
    peer.0.write_all(&message(4, &[])).unwrap();

    let origin = [0x40, 1, 1, 0];
    let as_trans = [0x40, 2, 4, 2, 1, 0x5b, 0xa0];
    let next_hop = [0x40, 3, 4, 192, 0, 2, 2];
    let as4_path = [0xc0, 17, 6, 2, 1, 0, 1, 0, 10];
    assert_eq!(
        peer.next_of(2),
        [
            &[0, 0, 0, 27][..],
            &origin,
            &as_trans,
            &next_hop,
            &as4_path,
            &[32, 198, 51, 100, 10]
        ]
        .concat()
    );
    assert_eq!(peer.next_of(2), [0, 0, 0, 0], "End-of-RIB");
    wait_until("the note", || {
        felis.vip("web")["notes"]
            .to_string()
            .contains("the session does not carry IPv6")
    });
    assert_eq!(
        felis.status()["peers"][0]["negotiated"]["hold_time_seconds"],
        0
    );
}

#[test]
fn each_bad_message_gets_its_notification() {
    let site = Site::new();
    let _felis = start(&site, &format!("vips = []\n{HEAD}passive = true"));
    let edit = |mut message: Vec<u8>, at: usize, bytes: &[u8]| {
        message[at..at + bytes.len()].copy_from_slice(bytes);
        message
    };
    let good = open(90, &[0]);
    let keepalive = message(4, &[]);
    for (bytes, notification) in [
        (edit(good.clone(), 3, &[0]), &[1, 1][..]),
        (edit(good.clone(), 16, &[0, 18]), &[1, 2, 0, 18]),
        (edit(good.clone(), 16, &[16, 1]), &[1, 2, 16, 1]),
        (message(4, &[0]), &[1, 2, 0, 20]),
        (message(9, &[]), &[1, 3, 9]),
        (edit(good.clone(), 19, &[3]), &[2, 1, 0, 4]),
        (edit(good.clone(), 20, &[0, 1]), &[2, 2]),
        (edit(good.clone(), 24, &[0; 4]), &[2, 3]),
        (open(90, &[3, 1, 1, 0]), &[2, 4]),
        (open(2, &[0]), &[2, 6]),
        (open(90, &[4, 2, 9, 1, 4]), &[2, 0]),
        (keepalive.clone(), &[5, 1]),
        ([&good[..], &message(2, &[0; 4])].concat(), &[5, 2]),
        ([&good[..], &keepalive, &good].concat(), &[5, 3]),
        (
            [&good[..], &keepalive, &message(2, &[0, 9, 0, 0])].concat(),
            &[3, 1],
        ),
        ([open(3, &[0]), keepalive.clone()].concat(), &[4, 0]),
    ] {
        let mut peer = Peer::connect(&site);
        peer.0.write_all(&bytes).unwrap();
        assert_eq!(peer.next_of(3), notification, "{bytes:?}");
        assert!(peer.next().is_none());
    }
}

#[test]
fn unusual_opens() {
    let site = Site::new();
    let felis = start(&site, &format!("vips = []\n{HEAD}passive = true"));
    let capabilities = [
        &[200, 255][..],
        &[7; 255],
        &[1, 4, 0, 2, 0, 1],
        &[1, 4, 0x77, 0x77, 0, 0x77],
        &[65, 4, 0, 0, 0xfd, 0xe8],
    ]
    .concat();
    let length = u16::try_from(capabilities.len()).unwrap();
    let parameters = [
        &[255, 255][..],
        &(length + 3).to_be_bytes(),
        &[2],
        &length.to_be_bytes(),
        &capabilities,
    ]
    .concat();
    let mut peer = Peer::establish(&site, &open(90, &parameters));
    assert_eq!(
        peer.next_of(2),
        [0, 0, 0, 7, 0x90, 15, 0, 3, 0, 2, 1],
        "only IPv6's End-of-RIB"
    );
    wait_eq(
        || felis.status()["peers"][0]["negotiated"]["families"].to_string(),
        r#"["ipv6"]"#,
    );

    let stranger = site
        .edge
        .enter(|| TcpStream::connect("127.0.0.1:179"))
        .unwrap();
    assert!(Peer(stranger).next().is_none());
}

#[test]
fn a_million_routes_from_the_router_cost_no_memory() {
    let site = Site::new();
    let felis = start(
        &site,
        &format!(
            "bgp.install_default = true\n{HEAD}passive = true\n{}",
            Site::constant_vip("web", "198.51.100.10")
        ),
    );
    let mut peer = Peer::establish(&site, &open(90, &[4, 2, 2, 2, 0]));
    while peer.next_of(2) != [0; 4] {}

    let before = felis.process.usage().heap_bytes;
    let attributes = [
        0, 0, 0, 18, 0x40, 1, 1, 0, 0x40, 2, 4, 2, 1, 0xfd, 0xe8, 0x40, 3, 4, 192, 0, 2, 1,
    ];
    for batch in 0..1000_u32 {
        let routes =
            (0..1000).flat_map(|n| ((24 << 24) + (1 << 16) + batch * 1000 + n).to_be_bytes());
        peer.0
            .write_all(&message(
                2,
                &attributes.into_iter().chain(routes).collect::<Vec<_>>(),
            ))
            .unwrap();
    }

    // The answer to a refresh shows that all before it has been read.
    peer.0.write_all(&message(5, &[0, 1, 0, 1])).unwrap();
    assert!(peer.next_of(2).ends_with(&[32, 198, 51, 100, 10]));
    assert!(felis.process.usage().heap_bytes < before + (512 << 10));
    assert_eq!(
        site.edge.run("ip route show").lines().count(),
        1,
        "felis installs only defaults"
    );
}

#[test]
fn stalled_peer_is_cut_off() {
    let site = Site::new();
    site.router.sysctl("ipv4/tcp_rmem", "4096 4096 4096");
    let second = site.lab.host("second");
    site.lab.cable(
        (&site.edge, "eth1", "203.0.113.2/24"),
        (&second, "eth0", "203.0.113.1/24"),
    );
    let bird = Bird::start(
        &second,
        &Site::bird_config("local as 65000; neighbor 203.0.113.2 as 65001;", "", ""),
    );
    let prefixes: Vec<_> = (0..30_000).map(|n| Site::address(n).to_string()).collect();
    let vips = Site::constant_vip("many", &prefixes.join(" ")) + &Site::vip("web", "198.51.100.10");
    let other = "[[bgp.neighbors]]\nname = 'z'\naddress = '203.0.113.1'\npeer_asn = 65000\n";
    let felis = start(
        &site,
        &format!("xdp.enabled = false\n{HEAD}passive = true\n{other}{vips}"),
    );
    wait_eq(|| bird.count("edge"), 30_001);

    let mut deaf = Peer::establish(&site, &open(3, &[0]));
    let tor = || felis.http("GET /status?limit=0").json()["peers"][0].clone();
    site.service.fail("/web");
    wait_until("the other router to lose the route", || {
        deaf.0.write_all(&message(4, &[])).unwrap();
        bird.count("edge") == 30_000
    });
    assert_eq!(tor()["session_state"], "established");
    wait_until("the send hold timer", || {
        deaf.0.write_all(&message(4, &[])).is_err() && tor()["flaps"] == 1
    });
    let error = tor()["last_error"].to_string();
    assert_has(
        error.replace("the connection broke: timed out", "Send Hold Timer Expired"),
        "Send Hold Timer Expired",
    );
}

const ORIGIN: &[u8] = &[0x40, 1, 1, 0];
const PATH: &[u8] = &[0x40, 2, 4, 2, 1, 0xfd, 0xe8];
const NEXT_HOP: &[u8] = &[0x40, 3, 4, 192, 0, 2, 1];

fn update(attributes: &[&[u8]], announced: &[u8]) -> Vec<u8> {
    let attributes = attributes.concat();
    let length = u16::try_from(attributes.len()).unwrap().to_be_bytes();
    message(2, &[&[0, 0], &length[..], &attributes, announced].concat())
}

#[test]
fn malformed_update_handling() {
    let site = Site::new();
    let felis = start(
        &site,
        &format!("vips = []\nbgp.install_default = true\n{HEAD}passive = true"),
    );
    let has_default = || !site.edge.run("ip route show default").is_empty();
    let mut peer = Peer::establish(&site, &open(90, &[0]));
    let withdrawing: [&[&[u8]]; 9] = [
        &[PATH, NEXT_HOP],
        &[&[0x40, 1, 1, 3], PATH, NEXT_HOP],
        &[&[0xc0, 1, 1, 0], PATH, NEXT_HOP],
        &[ORIGIN, &[0x40, 2, 2, 2, 0], NEXT_HOP],
        &[ORIGIN, PATH, &[0x40, 3, 3, 192, 0, 2]],
        &[ORIGIN, PATH, NEXT_HOP, &[0xc0, 8, 3, 0, 0, 0]],
        &[ORIGIN, PATH, NEXT_HOP, &[0x80, 4, 9, 0]],
        // These are sound: a loop, and our own address as the next hop.
        &[
            ORIGIN,
            &[0x40, 2, 6, 2, 2, 0xfd, 0xe8, 0xfd, 0xe9],
            NEXT_HOP,
        ],
        &[ORIGIN, PATH, &[0x40, 3, 4, 192, 0, 2, 2]],
    ];
    for attributes in withdrawing {
        // A second ORIGIN, a bad AGGREGATOR and an external LOCAL_PREF are only discarded.
        let discarded: &[u8] = &[0x40, 1, 1, 9, 0xc0, 7, 1, 0, 0x40, 5, 0, 0xc0, 200, 0];
        peer.0
            .write_all(&update(&[ORIGIN, PATH, NEXT_HOP, discarded], &[8, 10, 0]))
            .unwrap();
        wait_until("the default route", has_default);
        peer.0.write_all(&update(attributes, &[0])).unwrap();
        wait_until(&format!("{attributes:?} to take it"), || !has_default());
    }
    assert_eq!(felis.metric("felis_bgp_malformed_updates_total"), Some(7.0));
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));
    drop(peer);

    let unreach: &[u8] = &[0x80, 15, 3, 0, 2, 1];
    for (bytes, code) in [
        (
            update(&[ORIGIN, PATH, NEXT_HOP], &[33, 1, 2, 3, 4, 5]),
            [3, 10],
        ),
        (update(&[unreach, unreach], &[]), [3, 1]),
        (
            update(&[ORIGIN, PATH, &[0x80, 14, 7, 0, 2, 1, 1, 9, 0, 0]], &[]),
            [3, 9],
        ),
        (
            update(&[ORIGIN, PATH, NEXT_HOP, &[0x40, 200, 0]], &[0]),
            [3, 2],
        ),
    ] {
        let mut peer = Peer::establish(&site, &open(90, &[0]));
        peer.0.write_all(&bytes).unwrap();
        assert_eq!(peer.next_of(3)[..2], code);
    }
}

#[test]
fn refused_capability_is_left_out() {
    let site = Site::new();
    let felis = start(&site, &format!("vips = []\n{HEAD}passive = true"));
    let graceful_restart = [64, 2, 0, 0];
    let mut peer = Peer::connect(&site);
    peer.0
        .write_all(&message(3, &[&[2, 7], &graceful_restart[..]].concat()))
        .unwrap();
    assert!(peer.next().is_none());

    let offer = [&[8, 2, 6, 2, 0], &graceful_restart[..]].concat();
    let _peer = Peer::establish(&site, &open(90, &offer));
    wait_eq(
        || felis.status()["peers"][0]["negotiated"]["capabilities"].to_string(),
        r#"["route-refresh"]"#,
    );
    felis.cli("status").expect(
        0,
        "refused a capability, so its session does without graceful-restart",
    );
}
