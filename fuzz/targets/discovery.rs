//! Router and neighbor advertisements.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if felis::routing::discovery::Message::decode(bytes).is_some() {
        assert!(bytes.len().is_multiple_of(8));
    }
});
