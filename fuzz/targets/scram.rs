//! A server's two SCRAM messages. Without the password, it must never be believed.
#![no_main]

use std::{sync::LazyLock, time::Duration};

use felis::probe::{
    scram::{Credentials, Hash},
    stopwatch::Stopwatch,
};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().build().expect("a runtime"));

libfuzzer_sys::fuzz_target!(|parts: (bool, bool, &[u8], &[u8])| {
    let (is_sha512, repeats_nonce, challenge, reply) = parts;
    let hash = if is_sha512 {
        Hash::Sha512
    } else {
        Hash::Sha256
    };
    let mut credentials = Credentials::new(hash, "felis", "secret");
    let exchange = credentials.begin().expect("random numbers");

    // The nonce is random, and a challenge without it gets no further.
    let first = exchange.first_message();
    let nonce = first
        .rsplit(',')
        .next()
        .filter(|_| repeats_nonce)
        .unwrap_or_default();
    let challenge = [nonce.as_bytes(), challenge].concat();
    let stopwatch = Stopwatch::new(Duration::from_secs(1), None);
    if let Ok(proof) = RUNTIME.block_on(credentials.prove(&exchange, &challenge, &stopwatch)) {
        assert!(proof.verify(reply).is_err());
    }
});
