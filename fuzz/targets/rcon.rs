//! RCON packets.
#![no_main]

use felis::probe::rcon::Packet;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut rest = bytes;
    while let Ok(Some(packet)) = Packet::decode(&mut rest) {
        assert_eq!(Packet::decode(&mut &packet.encode()[..]), Ok(Some(packet)));
    }
});
