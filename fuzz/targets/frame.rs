//! The XDP program's header parsing.
#![no_main]

use felis_ebpf::{
    client_packet::{ClientPacket, EXCERPT},
    packet::{IpPacket, Packet, end_of_link_header, parse},
    transport::{Start, Transport},
};

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    let read = |frame: &[u8]| match parse(frame, end_of_link_header(frame)).ok()? {
        Packet::Ipv4(packet) => Some((
            packet.destination().0.into(),
            packet.claimed_length(),
            packet.is_spared(frame),
        )),
        Packet::Ipv6(packet) => Some((
            packet.destination().low,
            packet.claimed_length(),
            packet.is_spared(frame),
        )),
    };
    // A packet that is too big is sought by its excerpt.
    if let Some(packet) = ClientPacket::at(frame, 0) {
        let excerpt = &frame[..frame.len().min(EXCERPT.into())];
        assert_eq!(ClientPacket::at(excerpt, 0), Some(packet));
    }

    // What has been found is the same however much follows.
    if let Some(half) = Transport::at(&frame[..frame.len() / 2], 0)
        && half.start != Start::Hidden
    {
        assert_eq!(Transport::at(frame, 0), Some(half));
    }

    // Cutting a frame short never sends it elsewhere, and never makes a spared one droppable.
    if let Some(half) = read(&frame[..frame.len() / 2]) {
        let whole = read(frame).unwrap();
        assert!((half.0, half.1) == (whole.0, whole.1) && half.2 >= whole.2);
    }
});
