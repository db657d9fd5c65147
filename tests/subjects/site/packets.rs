//! The relay, frame by frame, in the kernel's test runs.

use std::net::IpAddr;

use felis::{
    dataplane::xdp::{BlockScope, Counter, LiveNodes},
    text::Base64,
};
use felis_ebpf::encap::{Echo, EncapHeader, Kind, TagInput};
use felis_lab::{
    Fleet, Lab,
    frame::{
        ACK, SYN, TCP, UDP, frame, rewrite, rewrite_split, tcp_header, tcp_header_at, udp_datagram,
        with_tcp_checksum,
    },
};

use super::node::{DROP, Node, PASS, TX, vips};
use crate::released::{Facts, assert_still_offered};

const IPV4_NODES: [&str; 2] = ["203.0.113.1", "203.0.113.2"];
const IPV6_NODES: [&str; 2] = ["2001:db8:a::1", "2001:db8:a::2"];

fn pair(nodes: [&str; 2]) -> [Node; 2] {
    let lab = Lab::new();
    [0, 1].map(|own| Node::new(lab.host(&format!("node{own}")), &nodes, own, Fleet::KEY))
}

fn segment(tags: &[u16], vip: IpAddr, port: u16, flags: u8, length: usize) -> Vec<u8> {
    with_tcp_checksum(
        frame(tags, vip, TCP, &tcp_header(port, 80, flags), length),
        tags.len(),
    )
}

/// The kind of an untagged frame between IPv4 nodes.
fn kind(wrapped: &[u8]) -> u8 {
    wrapped[43]
}

#[test]
fn segment_round_trip() {
    for nodes in [IPV4_NODES, IPV6_NODES] {
        let [first, second] = pair(nodes);
        let mut port = 5000;
        for vip in vips() {
            let _held = second.hold(vip);
            for tags in [&[][..], &[0x8100], &[0x88a8, 0x8100]] {
                port += 1;
                let stray = segment(tags, vip, port, ACK, 200);
                let declined = second.send_on(&first.send_on(&stray));
                assert_eq!(first.run(&declined), (PASS, stray.clone()));
                assert_eq!(first.run(&stray).0, PASS, "it is sought only once");

                let mut frame = segment(tags, vip, 4000, ACK, 200);
                let original = frame.clone();
                let mut hops = 0;
                while let (TX, sent) = [&first, &second][hops % 2].run(&frame) {
                    frame = sent;
                    hops += 1;
                }
                assert_eq!(hops, if tags.is_empty() { 3 } else { 1 });
                assert_eq!(second.run(&frame).1[12..], original[12..]);
                assert_eq!(first.run(&segment(tags, vip, 4001, SYN, 200)).0, PASS);
            }
        }
    }
}

#[test]
fn only_authentic_segments_enter() {
    let [first, mut second] = pair(IPV4_NODES);
    let [vip, _] = vips();
    let _held = second.hold(vip);
    let segment = segment(&[], vip, 4000, ACK, 100);
    let delivery = first.send_on(&second.send_on(&first.send_on(&segment)));
    let is_taken =
        |node: &Node, frame: &[u8]| matches!(node.run(frame), (PASS, out) if out != frame);
    assert!(is_taken(&second, &delivery));

    // Both addresses, the port, the encapsulation header, the segment's addresses and ports, and
    // its SYN flag.
    for position in (26..34)
        .chain(36..38)
        .chain(42..45)
        .chain(46..54)
        .chain(66..78)
        .chain([87])
    {
        let mut forged = delivery.clone();
        forged[position] ^= SYN;
        assert!(!is_taken(&second, &forged), "byte {position}");
        assert_ne!(second.run(&forged).0, TX, "byte {position}");
    }
    for length in 14..88 {
        assert!(!is_taken(&second, &delivery[..length]));
    }
    let stranger = Node::new(
        second.host.clone(),
        &IPV4_NODES,
        1,
        "quite another key altogether",
    );
    assert_eq!(stranger.run(&delivery).0, DROP);

    // It goes back, is offered once more, and ends where it first came.
    second.keep_connections(false);
    let offer = first.send_on(&second.send_on(&delivery));
    assert_eq!(first.run(&second.send_on(&offer)), (PASS, segment));
}

#[test]
fn relayed_segments_are_judged_by_their_client() {
    let [first, mut second] = pair(IPV4_NODES);
    for (vip, client) in vips().into_iter().zip(["192.0.2.1/32", "2001:db8::/64"]) {
        let _held = second.hold(vip);
        let segment = segment(&[], vip, 4000, ACK, 100);
        let delivery = first.send_on(&second.send_on(&first.send_on(&segment)));
        for (blocked, expected) in [(client, DROP), ("203.0.113.0/24", PASS)] {
            let scope = BlockScope {
                destinations: None,
                sources: vec![(blocked.parse().unwrap(), 0)],
            };
            second
                .filter
                .block_writer
                .apply(vec![scope], &[].into())
                .unwrap();
            assert_eq!(second.run(&delivery).0, expected, "{blocked}");
        }
        let counts = second.filter.meter.read().unwrap().sum(&[vip.into()]);
        let counters = [
            Counter::FilteredBySource,
            Counter::FilteredBytes,
            Counter::RelayedIn,
        ];
        assert_eq!(counters.map(|counter| counts[counter]), [1, 100, 1]);
        assert_eq!(first.relay_counts(vip)[Counter::RelayedOutBytes], 100);
    }
}

#[test]
fn strays_beyond_the_budget_are_dropped() {
    let [first, second] = pair(IPV4_NODES);
    let [vip, _] = vips();
    let _held = second.hold(vip);
    let known = segment(&[], vip, 4000, ACK, 60);
    let delivery = first.send_on(&second.send_on(&first.send_on(&known)));

    let program = &*first.filter.objects.program;
    let verdicts = (5000..25_000).map(|port| rewrite(program, &segment(&[], vip, port, ACK, 60)).0);
    let verdicts: Vec<_> = verdicts.collect();
    assert_eq!(verdicts, [vec![TX; 16_384], vec![DROP; 3616]].concat());
    assert_eq!(first.relay_counts(vip)[Counter::OverBudget], 3616);
    assert_eq!(kind(&first.send_on(&known)), kind(&delivery));
}

#[test]
fn other_udp_is_never_sought() {
    let [first, _] = pair(IPV4_NODES);
    for vip in vips() {
        let verdict = |port| {
            first
                .run(&frame(
                    &[],
                    vip,
                    UDP,
                    &udp_datagram(4000, port, &[0x40; 40]),
                    0,
                ))
                .0
        };
        assert_eq!([53, 0, 443].map(verdict), [PASS, PASS, TX]);
    }
}

#[test]
fn error_about_quic_finds_the_holder() {
    let [first, second] = pair(IPV4_NODES);
    let [vip, _] = vips();
    for payload in [&[0xc0, 0, 0, 0, 1, 8, 1, 1, 1, 1], &[0x40; 10]] {
        assert_eq!(
            second
                .run(&frame(&[], vip, UDP, &udp_datagram(4000, 443, payload), 0))
                .0,
            PASS
        );
    }
    let mut quoted = frame(&[], vip, UDP, &udp_datagram(443, 4000, &[]), 0).split_off(14);
    quoted[12..20].rotate_left(4);
    let mut error = [&[3, 4, 0, 0, 0, 0, 5, 0][..], &quoted].concat();
    let sum = felis_lab::frame::checksum(&error);
    error[2..4].copy_from_slice(&sum);

    let error = frame(&[], vip, 1, &error, 0);
    let delivery = first.send_on(&second.send_on(&first.send_on(&error)));
    let (verdict, delivered) = second.run(&delivery);
    assert_eq!((verdict, &delivered[12..]), (PASS, &error[12..]));
}

#[test]
fn reused_port_finds_the_new_holder() {
    let [first, second] = pair(IPV4_NODES);
    let [vip, _] = vips();
    let at = |flags, number| {
        with_tcp_checksum(
            frame(
                &[],
                vip,
                TCP,
                &tcp_header_at(4000, 80, flags, [number; 2]),
                0,
            ),
            0,
        )
    };
    for (node, number) in [(&first, 1 << 20), (&second, 2 << 20)] {
        assert_eq!(
            [SYN, ACK].map(|flags| node.run(&at(flags, number)).0),
            [PASS; 2]
        );
    }
    let delivery = first.send_on(&second.send_on(&first.send_on(&at(ACK, 2 << 20))));
    assert_eq!(second.run(&delivery).0, PASS);
}

#[test]
fn corrupt_segment_is_not_delivered() {
    let random = &mut fastrand::Rng::with_seed(1);
    for nodes in [IPV4_NODES, IPV6_NODES] {
        // The second has the linear program.
        let [holder, other] = pair(nodes);
        let relay = other.filter.relay.as_ref().unwrap();
        relay.set_live_nodes(&LiveNodes {
            mtu: 3000,
            ..relay.live_nodes()
        });
        for vip in vips() {
            let _held = holder.hold(vip);
            let offer = other.send_on(&segment(&[], vip, 4000, ACK, 100));
            other.send_on(&holder.send_on(&offer));
            for _ in 0..100 {
                let longest = if random.bool() { 130 } else { 2800 };
                let payload = std::iter::repeat_with(|| random.u8(..)).take(longest);
                let mut tcp: Vec<_> = tcp_header(4000, 80, ACK)
                    .into_iter()
                    .chain(payload)
                    .collect();
                tcp.truncate(random.usize(21..tcp.len()));
                let sent = with_tcp_checksum(frame(&[], vip, TCP, &tcp, 0), 0);
                let mut wrapped = other.send_on(&sent);

                let first = random.usize(256..3000).min(wrapped.len());
                let deliver = |frame: &[u8]| {
                    holder
                        .host
                        .enter(|| rewrite_split(&*holder.filter.objects.program, frame, first))
                };
                assert_eq!(deliver(&wrapped).1[12..], sent[12..]);
                let position = wrapped.len() - random.usize(1..=tcp.len() - 20);
                wrapped[position] ^= 1 << random.u8(..8);
                assert_eq!(deliver(&wrapped).0, DROP);
            }
            let counts = holder.relay_counts(vip);
            assert_eq!(
                [Counter::RelayedIn, Counter::Corrupt].map(|counter| counts[counter]),
                [100, 100]
            );
        }
    }
}

#[test]
fn split_headers_are_reported_and_not_relayed() {
    let [mut node, _] = pair(IPV4_NODES);
    let [vip, _] = vips();
    let _held = node.hold(vip);
    let relay = node.filter.relay.clone().unwrap();
    let verdict = |node: &Node, port| {
        let segment = segment(&[], vip, port, ACK, 400);
        let (verdict, left) = node
            .host
            .enter(|| rewrite_split(&*node.filter.objects.program, &segment, 14));
        assert_eq!(left, segment);
        verdict
    };
    assert_eq!(verdict(&node, 4000), PASS);
    assert_eq!(relay.take_splitting_interface(), None);
    assert_eq!(verdict(&node, 4001), DROP);
    assert_eq!(relay.take_splitting_interface(), Some(1));

    node.filter.gate.set(vip.into(), true);
    assert_eq!([4000, 4001].map(|port| verdict(&node, port)), [PASS, DROP]);
}

#[test]
fn echo_that_is_cut_short_is_not_answered() {
    let [first, second] = pair(IPV4_NODES);
    // An offer has the right outer headers.
    let mut echo = first.send_on(&segment(&[], vips()[0], 4000, ACK, 1200));
    let [sender, receiver] = IPV4_NODES.map(|node| node.parse::<IpAddr>().unwrap().into());
    let body = Echo {
        sent_at: 1,
        answers: 0,
    };
    let words = body.words((echo.len() - 14).try_into().unwrap());
    let header = EncapHeader::unsigned(Kind::Echo, 0, 0).signed_with(
        first.key,
        &TagInput {
            sender,
            receiver,
            words,
        },
    );
    let fields = [
        &header.head.to_le_bytes()[..],
        &header.tag.to_le_bytes(),
        &body.sent_at.to_le_bytes(),
        &[0; 8],
    ];
    echo[42..70].copy_from_slice(&fields.concat());

    assert_eq!(second.run(&echo).0, TX);
    assert_eq!(second.run(&echo[..echo.len() - 1]).0, DROP);
}

/// The bytes were worked out from `docs/formats.md`, with other code.
#[test]
fn version_1_is_still_what_goes_on_the_wire() {
    let [first, _] = pair(IPV4_NODES);
    let offer = first.send_on(&segment(&[], vips()[0], 4000, ACK, 54));
    assert_eq!(
        offer[42..54],
        [1, 2, 0, 0, 220, 204, 225, 236, 64, 10, 14, 68]
    );
}

#[test]
fn every_released_packet_is_sent_byte_for_byte() {
    let mut facts = Facts::new();
    for (nodes, outer_headers) in [(IPV4_NODES, 42), (IPV6_NODES, 62)] {
        for vip in vips() {
            let [first, mut second] = pair(nodes);
            let _held = second.hold(vip);
            let recorded = |port| frame(&[], vip, TCP, &tcp_header(port, 80, ACK), 80);
            let stray = first.send_on(&recorded(4001));
            let decline = second.send_on(&stray);
            let offer = first.send_on(&recorded(4000));
            let claim = second.send_on(&offer);
            let delivery = first.send_on(&claim);
            second.keep_connections(false);
            let returned = second.send_on(&delivery);

            for packet in [decline, offer, claim, delivery, returned] {
                let payload = String::from(Base64(packet[outer_headers..].into()));
                facts.insert(format!("between {nodes:?} for {vip}: {payload}"));
            }
        }
    }
    assert_still_offered("packets", || facts.clone());
}
