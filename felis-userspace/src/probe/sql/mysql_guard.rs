//! Stops what `mysql_common` would panic on, or work on for minutes, before it gets there.

use std::ops::RangeInclusive;

use base64::{Engine, prelude::BASE64_STANDARD};
use mysql_common::{io::ParseBuf, packets::HandshakePacket};
use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};
use x509_cert::{
    der::{Decode, asn1::UintRef},
    spki::SubjectPublicKeyInfoRef,
};

use super::wire::Error;

/// In a greeting, from the end of the server's version to the length of its nonce.
const NONCE_LENGTH_OFFSET: usize = 20;

const MODULUS_BYTES: RangeInclusive<usize> = 128..=1024;
const MAX_EXPONENT_BYTES: usize = 4;
/// OAEP's padding, the password's final NUL, and the modulus's first byte, which may be nearly empty.
const OVERHEAD_BYTES: usize = 42 + 1 + 1;

/// Parses the server's greeting. The library takes the length of the nonce for a signed number, and
/// overflows.
pub fn greeting(packet: &[u8]) -> Option<HandshakePacket<'_>> {
    let after_version = packet.get(1..)?.splitn(2, |byte| *byte == 0).nth(1)?;
    i8::try_from(*after_version.get(NONCE_LENGTH_OFFSET)?).ok()?;
    ParseBuf(packet).parse(()).ok()
}

/// The key with which to encrypt the password. It is written anew, so that the library finds nothing
/// in it but what was checked.
pub(super) fn server_key(pem: &[u8], password: &str) -> Result<String, Error> {
    let unusable =
        || Error::broken("the server's RSA key is malformed, or not of 1,024 to 8,192 bits");
    let key = SubjectPublicKeyInfoDer::from_pem_slice(pem).map_err(|_| unusable())?;
    let modulus_bytes = modulus_bytes(&key).ok_or_else(unusable)?;
    if password.len() + OVERHEAD_BYTES > modulus_bytes {
        return Err(Error::broken(
            "the password is too long for the server's RSA key; use `tls`",
        ));
    }
    Ok(format!(
        "-----BEGIN PUBLIC KEY-----\n{}\n-----END PUBLIC KEY-----",
        BASE64_STANDARD.encode(key)
    ))
}

/// The length of a key's modulus. `None` unless the key is well formed, and quick to encrypt with.
fn modulus_bytes(key: &[u8]) -> Option<usize> {
    let info = SubjectPublicKeyInfoRef::from_der(key).ok()?;
    let numbers = Vec::<UintRef>::from_der(info.subject_public_key.as_bytes()?).ok()?;
    let [modulus, exponent] = numbers[..] else {
        return None;
    };
    let bytes = modulus.as_bytes().len();
    (MODULUS_BYTES.contains(&bytes) && exponent.as_bytes().len() <= MAX_EXPONENT_BYTES)
        .then_some(bytes)
}
