//! The packets between nodes, and the cutting of clients' packets into fragments.

#![no_main]

use felis::dataplane::site::{Message, fragments};
use felis_ebpf::{encap::EncapHeader, frame::Frame, ip::IpHeader};

libfuzzer_sys::fuzz_target!(|packet: &[u8]| {
    if let Some(message) = Message::decode(packet) {
        assert!(packet.starts_with(&message.encode()));
    }
    if let Some(encap_header) = packet.bytes(0).map(EncapHeader::parse) {
        assert_eq!(encap_header.head.to_le_bytes(), packet[..4]);
    }
    if let Some((mtu, packet)) = packet.split_first() {
        let mtu = usize::from(*mtu);
        for fragment in fragments::split(packet, mtu, 7).unwrap_or_default() {
            let header = IpHeader::at(&fragment[..], 0).unwrap();
            assert_eq!(usize::from(header.packet_length), fragment.len());
            assert!(fragment.len() <= mtu);
        }
    }
});
