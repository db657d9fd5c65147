//! What is made from `site.key`, and the packets that prove it.

use std::net::IpAddr;

use felis_ebpf::{
    encap::{self, Echo, EncapHeader, Kind, TagInput},
    frame::field,
};
use ring::hmac;

use super::message::{Message, octets};
use crate::{config::Site, dataplane::xdp::RelayOptions};

const SIGNATURE_LENGTH: usize = 32;

/// The site's keys. The first signs.
pub struct Keys(Vec<Key>);

struct Key {
    daemons: hmac::Key,
    filters: [u64; 2],
}

/// Who sends a packet to whom.
#[derive(Clone, Copy)]
pub(super) struct NodePair {
    pub sender: IpAddr,
    pub receiver: IpAddr,
}

impl Key {
    fn derive(secret: &str) -> Self {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        let daemons = hmac::sign(&secret, b"felis daemons 1");
        let mut filters = [0; SIGNATURE_LENGTH];
        filters.copy_from_slice(hmac::sign(&secret, b"felis filters 1").as_ref());
        Self {
            daemons: hmac::Key::new(hmac::HMAC_SHA256, daemons.as_ref()),
            filters: [field::<0, _, _>(&filters), field::<8, _, _>(&filters)]
                .map(u64::from_le_bytes),
        }
    }
}

impl Keys {
    pub fn of(site: &Site) -> Self {
        Self(
            site.keys
                .iter()
                .map(|secret| Key::derive(secret.expose()))
                .collect(),
        )
    }

    pub fn relay_options(site: &Site, nodes: Vec<IpAddr>) -> RelayOptions {
        RelayOptions {
            nodes,
            port: site.port,
            keys: Self::of(site).0.iter().map(|key| key.filters).collect(),
        }
    }

    pub(super) fn seal(&self, message: &Message, pair: NodePair) -> Vec<u8> {
        let body = message.encode();
        let signature = hmac::sign(&self.0[0].daemons, &signed_text(&body, pair));
        [&body, signature.as_ref()].concat()
    }

    /// The packet without its signature, if any key has made that.
    pub(super) fn open<'a>(&self, packet: &'a [u8], pair: NodePair) -> Option<&'a [u8]> {
        let (body, signature) = packet.split_last_chunk::<SIGNATURE_LENGTH>()?;
        let text = signed_text(body, pair);
        let is_authentic = |key: &Key| hmac::verify(&key.daemons, &text, signature).is_ok();
        self.0.iter().any(is_authentic).then_some(body)
    }

    /// The payload of a first echo whose IP packet has this length.
    pub(super) fn echo(&self, pair: NodePair, sent_at: u64, length: u16) -> Vec<u8> {
        let echo = Echo {
            sent_at,
            answers: 0,
        };
        let mut payload = self.encap_header(Kind::Echo, pair, echo.words(length));
        payload.extend(echo.sent_at.to_le_bytes());
        payload.extend(echo.answers.to_le_bytes());
        let headers = encap::overhead(pair.sender.is_ipv6()) - EncapHeader::LENGTH;
        payload.resize(usize::from(length) - headers, 0);
        payload
    }

    /// The start of a packet that this daemon sends to another node's filter.
    pub(super) fn encap_header(&self, kind: Kind, pair: NodePair, words: [u64; 5]) -> Vec<u8> {
        let tag_input = TagInput {
            sender: pair.sender.into(),
            receiver: pair.receiver.into(),
            words,
        };

        let header = EncapHeader::unsigned(kind, 0, 0).signed_with(self.0[0].filters, &tag_input);
        [&header.head.to_le_bytes()[..], &header.tag.to_le_bytes()].concat()
    }
}

fn signed_text(body: &[u8], pair: NodePair) -> Vec<u8> {
    [&octets(pair.sender), &octets(pair.receiver), body].concat()
}

/// The bytes were worked out from `docs/formats.md`, with other code.
#[test]
fn question_wire_format() {
    let keys = Keys(vec![Key::derive("a key for the lab alone")]);
    let pair = NodePair {
        sender: [203, 0, 113, 1].into(),
        receiver: [203, 0, 113, 2].into(),
    };
    let question = Message::Question {
        nonce: 7,
        prefixes: vec!["198.51.100.10/32".parse().unwrap()],
    };
    let packet = keys.seal(&question, pair);
    assert_eq!(
        String::from(crate::text::Base64(packet.clone())),
        "ARAHAAAAAAAAAAQgxjNkCs/04huQilmM0VMgXyMe3/ZR5OFcZwyPoRf68eSDlhke"
    );
    assert_eq!(
        keys.open(&packet, pair).and_then(Message::decode),
        Some(question)
    );
}

#[test]
fn answer_wire_format() {
    let keys = Keys(vec![Key::derive("a key for the lab alone")]);
    let pair = NodePair {
        sender: "2001:db8::1".parse().unwrap(),
        receiver: "2001:db8::2".parse().unwrap(),
    };
    let question = Message::Question {
        nonce: 7,
        prefixes: vec!["2001:db8:f::/48".parse().unwrap()],
    };
    let answer = Message::Answer {
        nonce: 7,
        served: super::ServedPrefixes {
            healthy: 5,
            routed: Some(7),
        },
    };
    let packets = [
        keys.seal(&question, pair),
        keys.seal(&answer, pair),
        keys.echo(pair, 9, 80),
    ];
    assert_eq!(
        packets.map(|packet| String::from(crate::text::Base64(packet))),
        [
            "ARAHAAAAAAAAAAYwIAENuAAPAAAAAAAAAAAAAJ97yYIyvT0fTNgDbjfUlF5xb56ey0pGmv8ulgFkwoKe",
            "AREHAAAAAAAAAAUAAAAAAAAABwAAAAAAAABoIjHQAVcw+f6JyIcAZyGywzG6ERIOMfExLYUy46dacA==",
            "AQEAADPTRPph5XpzCQAAAAAAAAAAAAAAAAAAAAAAAAA="
        ]
    );
}

#[test]
fn answer_without_routed_bits() {
    let keys = Keys(vec![Key::derive("a key for the lab alone")]);
    let pair = NodePair {
        sender: "2001:db8::1".parse().unwrap(),
        receiver: "2001:db8::2".parse().unwrap(),
    };
    let packet = "AREHAAAAAAAAAAUAAAAAAAAAx9Ra9nWLNYhsocTYMAwxe/o0eciRu4plpHgdbF2uwQo=";
    let packet = crate::text::Base64::try_from(packet.to_owned()).unwrap();
    let served = super::ServedPrefixes {
        healthy: 5,
        routed: None,
    };
    assert_eq!(
        keys.open(&packet.0, pair).and_then(Message::decode),
        Some(Message::Answer { nonce: 7, served })
    );
}

/// The bytes were worked out from `docs/formats.md`, with other code.
#[test]
fn lookup_wire_format() {
    use felis_ebpf::{client_packet::Flow, flow_table::FlowKeys};

    let tcp = Flow::tcp(
        ([203, 0, 113, 77], 4000).into(),
        ([198, 51, 100, 10], 443).into(),
    );
    let udp = Flow {
        is_udp: true,
        ..tcp
    };
    let quic = FlowKeys::of(&udp, 0x0102_0304);
    let lookup = Message::Lookup {
        nonce: 7,
        keys: vec![FlowKeys::of(&tcp, 0).tuple, quic.tuple, quic.connection_id],
    };
    let answer = Message::LookupAnswer { nonce: 7, known: 5 };
    for (message, packet) in [
        (lookup, "ARIHAAAAAAAAAGlGeoYbUJtYWOkC+M0ciSIMxsoRgiUxaA=="),
        (answer, "ARMHAAAAAAAAAAUAAAAAAAAAAAAAAAAAAAA="),
    ] {
        let encoded = message.encode();
        assert_eq!(String::from(crate::text::Base64(encoded.clone())), packet);
        assert_eq!(Message::decode(&encoded), Some(message));
    }
}
