//! The client's side of SCRAM (RFC 5802 and RFC 7677), without channel binding.

use std::num::NonZeroU32;

use base64::{Engine, prelude::BASE64_STANDARD};
use ring::{
    digest, hmac, pbkdf2,
    rand::{self, SystemRandom},
};

use super::{
    error::{ProbeError, failed},
    stopwatch::Stopwatch,
};

/// The most work that a server may ask for, since nothing can interrupt it.
const MAX_ITERATIONS: u32 = 1_000_000;

#[derive(Clone, Copy)]
pub enum Hash {
    Sha256,
    #[cfg_attr(
        not(feature = "kafka"),
        allow(dead_code, reason = "PostgreSQL has only SHA-256")
    )]
    Sha512,
}

/// A user's password, and the key that was last derived from it. That takes milliseconds, and a
/// server gives the same salt each time.
pub struct Credentials {
    hash: Hash,
    user: String,
    password: String,
    derived: Option<(Salt, Vec<u8>)>,
}

#[derive(Clone, PartialEq)]
struct Salt {
    bytes: Vec<u8>,
    iterations: NonZeroU32,
}

/// One login, after the client's first message.
pub struct Exchange {
    nonce: String,
    first_bare: String,
}

/// The client's last message, and what the server must reply to show that it knows the password.
pub struct Proof {
    pub message: String,
    expected: String,
}

impl Hash {
    fn sign(self, key: &[u8], message: &str) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(self.hmac(), key), message.as_bytes())
    }

    fn hmac(self) -> hmac::Algorithm {
        match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }

    fn derive(self, password: &str, salt: &Salt) -> Vec<u8> {
        let algorithm = match self {
            Self::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
            Self::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
        };
        let mut key = vec![0; self.hmac().digest_algorithm().output_len()];
        pbkdf2::derive(
            algorithm,
            salt.iterations,
            &salt.bytes,
            password.as_bytes(),
            &mut key,
        );
        key
    }
}

impl Credentials {
    pub fn new(hash: Hash, user: &str, password: &str) -> Self {
        Self {
            hash,
            user: user.replace('=', "=3D").replace(',', "=2C"),
            password: password.into(),
            derived: None,
        }
    }

    pub fn begin(&self) -> Result<Exchange, ProbeError> {
        let random = rand::generate::<[u8; 18]>(&SystemRandom::new())
            .map_err(|_| ProbeError::Unmade("the kernel gives no random numbers".into()))?;
        Ok(Exchange::new(
            &self.user,
            BASE64_STANDARD.encode(random.expose()),
        ))
    }

    /// Answers the server's first message.
    pub async fn prove(
        &mut self,
        exchange: &Exchange,
        challenge: &[u8],
        stopwatch: &Stopwatch,
    ) -> Result<Proof, ProbeError> {
        let challenge = String::from_utf8_lossy(challenge);
        let Some((nonce, salt)) = exchange.read(&challenge) else {
            return failed("the server's SCRAM challenge is malformed");
        };
        if salt.iterations.get() > MAX_ITERATIONS {
            return failed("the server asks for more than 1,000,000 SCRAM iterations");
        }

        let hash = self.hash;
        let derived = match self.derived.take() {
            Some(derived) if derived.0 == salt => derived,
            _ => {
                let password = self.password.clone();
                stopwatch
                    .run_blocking(move || Ok((salt.clone(), hash.derive(&password, &salt))))
                    .await?
            }
        };
        let (_, key) = self.derived.insert(derived);
        Ok(exchange.proof(hash, key, &challenge, nonce))
    }
}

impl Exchange {
    fn new(user: &str, nonce: String) -> Self {
        Self {
            first_bare: format!("n={user},r={nonce}"),
            nonce,
        }
    }

    pub fn first_message(&self) -> String {
        format!("n,,{}", self.first_bare)
    }

    fn read<'a>(&self, challenge: &'a str) -> Option<(&'a str, Salt)> {
        let mut fields = challenge.split(',');
        let nonce = fields.next()?.strip_prefix("r=")?;
        let salt = Salt {
            bytes: BASE64_STANDARD
                .decode(fields.next()?.strip_prefix("s=")?)
                .ok()?,
            iterations: fields.next()?.strip_prefix("i=")?.parse().ok()?,
        };
        nonce.starts_with(&self.nonce).then_some((nonce, salt))
    }

    fn proof(&self, hash: Hash, salted_password: &[u8], challenge: &str, nonce: &str) -> Proof {
        let without_proof = format!("c=biws,r={nonce}");
        let transcript = format!("{},{challenge},{without_proof}", self.first_bare);

        let client_key = hash.sign(salted_password, "Client Key");
        let stored_key = digest::digest(hash.hmac().digest_algorithm(), client_key.as_ref());
        let signature = hash.sign(stored_key.as_ref(), &transcript);
        let pairs = client_key.as_ref().iter().zip(signature.as_ref());
        let proof: Vec<u8> = pairs.map(|(key, signature)| key ^ signature).collect();

        let server_key = hash.sign(salted_password, "Server Key");
        let server_signature = hash.sign(server_key.as_ref(), &transcript);
        Proof {
            message: format!("{without_proof},p={}", BASE64_STANDARD.encode(proof)),
            expected: format!("v={}", BASE64_STANDARD.encode(server_signature)),
        }
    }
}

impl Proof {
    pub fn verify(&self, reply: &[u8]) -> Result<(), ProbeError> {
        let reply = String::from_utf8_lossy(reply);
        match reply.strip_prefix("e=") {
            Some(error) => failed(format!("the server refused the login: {error}")),
            None if reply.split(',').next() == Some(&self.expected) => Ok(()),
            None => failed("the server's SCRAM signature is wrong: it does not know the password"),
        }
    }
}

#[test]
fn the_exchange_is_that_of_rfc_7677() {
    let exchange = Exchange::new("user", "rOprNGfwEbeRWgbNEkqO".into());
    assert_eq!(exchange.first_message(), "n,,n=user,r=rOprNGfwEbeRWgbNEkqO");

    let whole_nonce = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    let challenge = format!("r={whole_nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096");
    let (nonce, salt) = exchange.read(&challenge).unwrap();
    let key = Hash::Sha256.derive("pencil", &salt);
    let proof = exchange.proof(Hash::Sha256, &key, &challenge, nonce);
    assert_eq!(
        proof.message,
        format!("c=biws,r={whole_nonce},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=")
    );
    assert!(
        proof
            .verify(b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=")
            .is_ok()
    );
    assert!(
        proof
            .verify(b"v=7rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=")
            .is_err()
    );
    assert!(
        exchange
            .read("r=another,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096")
            .is_none()
    );
}
