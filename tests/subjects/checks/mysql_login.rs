//! A MySQL login with a server that sends what no real one does.

use std::io::{self, Write};

use base64::{Engine, prelude::BASE64_STANDARD};
use felis_lab::Service;

use super::{expect, site};

const OK: &[u8] = &[0, 0, 0, 2, 0, 0, 0];
const USE_SHA256: &[u8] = b"\xfesha256_password\0twenty bytes of salt\0";
const USUAL_EXPONENT: &[u8] = &[1, 0, 1];

fn greeting(version: &str, nonce_length: u8) -> Vec<u8> {
    let secure_protocol_41 = [0, 0x82];
    [
        &[10],
        version.as_bytes(),
        b"\0\x01\0\0\0twenty b\0",
        &secure_protocol_41,
        &[0; 5],
        &[nonce_length],
        &[0; 10],
        b"ytes of salt\0",
    ]
    .concat()
}

fn der(tag: u8, body: &[u8]) -> Vec<u8> {
    let length = match u16::try_from(body.len()).unwrap().to_be_bytes() {
        [0, low @ ..0x80] => vec![low],
        [0, low] => vec![0x81, low],
        [high, low] => vec![0x82, high, low],
    };
    [&[tag], &length[..], body].concat()
}

fn public_key(modulus: &[u8], exponent: &[u8]) -> Vec<u8> {
    let rsa = der(6, &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 1]);
    let algorithm = der(0x30, &[rsa, der(5, &[])].concat());
    let numbers = der(0x30, &[der(2, modulus), der(2, exponent)].concat());
    let bits = der(3, &[&[0], &numbers[..]].concat());
    der(0x30, &[algorithm, bits].concat())
}

fn pem(label: &str, key: &[u8]) -> String {
    let text = BASE64_STANDARD.encode(key);
    format!("-----BEGIN {label}-----\n{text}\n-----END {label}-----\n")
}

/// Sends this text as its key, and then takes the login and a query.
fn sends(key: &str) -> Vec<Vec<u8>> {
    let key = [&[1], key.as_bytes()].concat();
    vec![
        greeting("8.4.0", 21),
        USE_SHA256.into(),
        key,
        OK.into(),
        OK.into(),
    ]
}

#[test]
fn a_mysql_server_cannot_crash_or_stall_a_login() {
    const BAD_KEY: &str = "fail: cannot log in: the server's RSA key is malformed, or not of";
    const TOO_LONG: &str = "fail: cannot log in: the password is too long for the server's RSA key";
    let with_key = |key: &[u8]| sends(&pem("PUBLIC KEY", key));
    let with_numbers = |modulus: &[u8], exponent| with_key(&public_key(modulus, exponent));
    let huge = vec![0x7f; 60_000];
    let good = public_key(&[0x7f; 256], USUAL_EXPONENT);
    let good_and_empty = pem("PUBLIC KEY", &good) + &pem("RSA PUBLIC KEY", &[]);
    let never_satisfied = [vec![greeting("8.4.0", 21)], vec![USE_SHA256.into(); 20]].concat();

    // The server's packets, the length of the password, and the result.
    let cases = [
        (with_key(&good), 6, "pass"),
        (sends(&good_and_empty), 6, "pass"),
        (vec![greeting("٨.٤.٠", 21), OK.into(), OK.into()], 6, "pass"),
        (with_key(&good), 212, "pass"),
        (with_key(&good), 214, TOO_LONG),
        (with_key(&[]), 6, BAD_KEY),
        (with_key(&good[..100]), 6, BAD_KEY),
        (with_numbers(&[0], USUAL_EXPONENT), 6, BAD_KEY),
        (with_numbers(&[0x7f; 8], USUAL_EXPONENT), 6, BAD_KEY),
        (with_numbers(&huge, USUAL_EXPONENT), 6, BAD_KEY),
        (with_numbers(&[0x7f; 256], &huge), 6, BAD_KEY),
        (
            vec![greeting("8.4.0", 0x80)],
            6,
            "fail: cannot log in: the reply is not MySQL's",
        ),
        (
            never_satisfied,
            6,
            "fail: cannot log in: the server asks for one proof after another",
        ),
    ];

    let site = site();
    let mut servers = Vec::new();
    let mut checks = Vec::new();
    for (port, (packets, password_length, result)) in (4000..).zip(cases) {
        servers.push(Service::custom(&site.edge, port, move |mut stream| {
            for packet in &packets {
                let head = u32::try_from(packet.len()).unwrap().to_le_bytes();
                stream.write_all(&[&head[..], packet].concat()).ok();
            }
            io::copy(&mut stream, &mut io::sink()).ok();
        }));
        let password = "p".repeat(password_length);
        let keys = format!("driver = 'mysql', port = {port}, user = 'u', password = '{password}'");
        checks.push((keys, result));
    }
    let checks = checks
        .iter()
        .map(|(keys, result)| ("sql", &**keys, *result));
    expect(&site.edge, "20s", &checks.collect::<Vec<_>>());
}
