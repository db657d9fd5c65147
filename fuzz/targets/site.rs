//! The packets between nodes.

#![no_main]

use felis::dataplane::site::Message;
use felis_ebpf::{encap::EncapHeader, frame::Frame};

libfuzzer_sys::fuzz_target!(|packet: &[u8]| {
    if let Some(message) = Message::decode(packet) {
        assert!(packet.starts_with(&message.encode()));
    }
    if let Some(encap_header) = packet.bytes(0).map(EncapHeader::parse) {
        assert_eq!(encap_header.head.to_le_bytes(), packet[..4]);
    }
});
