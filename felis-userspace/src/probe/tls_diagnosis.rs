//! Finding out why a server has refused a handshake, which its alert does not say.
//!
//! felis connects again, offers more than it has, and sees what the server picks. A first handshake
//! cannot do that, since a server may prefer one of those to what both sides have. Nothing is sent
//! on these connections.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use rustls::{
    AlertDescription, ClientConfig, DigitallySignedStruct, NamedGroup, OtherError, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    client::{KeyShareSelection, KeyShareSelector},
    crypto::{ActiveKeyExchange, CryptoProvider, SupportedKxGroup},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::net::TcpStream;

use super::{
    tls::{Client, check_key},
    tls_stream::plain_text,
    tls_trust::{MISSING_SIGNATURES, PROVIDER},
};
use crate::{host::tls_error, sync::lock};

/// How long a cause stands, so that a check that keeps failing adds little to its server's load.
const LIFETIME: Duration = Duration::from_mins(1);

/// The key exchanges that felis lacks.
static MISSING_GROUPS: [MissingGroup; 9] = [
    MissingGroup(NamedGroup::secp521r1, "P-521"),
    MissingGroup(NamedGroup::X448, "X448"),
    MissingGroup(NamedGroup::X25519MLKEM768, "X25519MLKEM768"),
    MissingGroup(NamedGroup::secp256r1MLKEM768, "SecP256r1MLKEM768"),
    MissingGroup(NamedGroup::secp384r1MLKEM1024, "SecP384r1MLKEM1024"),
    MissingGroup(NamedGroup::MLKEM768, "MLKEM768"),
    MissingGroup(NamedGroup::FFDHE2048, "ffdhe2048"),
    MissingGroup(NamedGroup::FFDHE3072, "ffdhe3072"),
    MissingGroup(NamedGroup::FFDHE4096, "ffdhe4096"),
];

/// What a handshake offers. Each has all that the one before it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HandshakeOffer {
    Usual,
    MoreSignatures,
    MoreGroups,
}

/// The cause of a refusal. `None` if the server does not refuse again, or cannot be reached.
pub async fn cause<F: Future<Output = Option<TcpStream>>>(
    client: &Client,
    connect: impl Fn() -> F,
) -> Option<String> {
    if let Some((cause, found_at)) = lock(&client.diagnosis).clone()
        && found_at.elapsed() < LIFETIME
    {
        return Some(cause);
    }
    let cause = find_cause(client, connect).await?;
    *lock(&client.diagnosis) = Some((cause.clone(), Instant::now()));
    Some(cause)
}

async fn find_cause<F: Future<Output = Option<TcpStream>>>(
    client: &Client,
    connect: impl Fn() -> F,
) -> Option<String> {
    for offer in [
        HandshakeOffer::Usual,
        HandshakeOffer::MoreSignatures,
        HandshakeOffer::MoreGroups,
    ] {
        let recorder = Arc::new(SignatureRecorder {
            offer,
            used: OnceLock::new(),
        });
        let config = config(client, recorder.clone())?;
        let error = client.connect_with(config, connect().await?).await.err();
        let error = error.as_ref().and_then(tls_error::inside);

        let used = recorder.used.get();
        let missing = MISSING_SIGNATURES
            .iter()
            .find(|(scheme, _)| used == Some(scheme));
        let certificate = match (missing, error, used) {
            (Some((_, kind)), ..) => kind,
            (_, Some(rustls::Error::Other(group)), _) => {
                return Some(format!(
                    "the server wants the key exchange {group}, and felis has X25519, P-256 and P-384"
                ));
            }
            // In TLS 1.2 a signature's scheme does not name its curve.
            (.., Some(_)) if offer == HandshakeOffer::MoreSignatures => "P-521",
            // The server has taken the offer, so what it missed came later.
            (_, Some(_), Some(_)) => {
                let refusal = rustls::Error::AlertReceived(AlertDescription::BadCertificate);
                return Some(plain_text(&refusal, check_key));
            }
            (_, Some(_), None) => continue,
            (_, None, _) => return None,
        };
        return Some(format!(
            "the server has only a certificate of type {certificate}, and felis can verify RSA, \
             P-256, P-384 and Ed25519"
        ));
    }
    Some(
        "the server seems to have no cipher in common with felis, which has ECDHE with AES-GCM or ChaCha20, \
         and not CBC, DHE or RSA key exchange"
            .into(),
    )
}

fn config(client: &Client, recorder: Arc<SignatureRecorder>) -> Option<Arc<ClientConfig>> {
    let more_groups = match recorder.offer {
        HandshakeOffer::Usual => &[],
        // TLS 1.2 uses a P-521 certificate only if its curve is offered.
        HandshakeOffer::MoreSignatures => &MISSING_GROUPS[..1],
        HandshakeOffer::MoreGroups => &MISSING_GROUPS,
    };
    let mut provider = CryptoProvider::clone(&PROVIDER);
    provider.kx_groups.extend(
        more_groups
            .iter()
            .map(|group| group as &dyn SupportedKxGroup),
    );
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .ok()?
        .dangerous()
        .with_custom_certificate_verifier(recorder)
        .with_no_client_auth();
    config
        .alpn_protocols
        .clone_from(&client.shared.config.alpn_protocols);
    config.kx_selector = &FirstGroupOnly;
    Some(config.into())
}

/// Sends one key share. By default rustls would also start a post-quantum group.
#[derive(Debug)]
struct FirstGroupOnly;

impl KeyShareSelector for FirstGroupOnly {
    fn select_key_shares(
        &self,
        _: Option<usize>,
        _: &[&'static dyn SupportedKxGroup],
    ) -> KeyShareSelection {
        KeyShareSelection::new().with(0)
    }
}

/// A key exchange that can be offered, and that fails with its own name if the server picks it.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{1}")]
struct MissingGroup(NamedGroup, &'static str);

impl SupportedKxGroup for MissingGroup {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, rustls::Error> {
        Err(OtherError(Arc::new(*self)).into())
    }

    fn name(&self) -> NamedGroup {
        self.0
    }
}

/// Accepts any certificate, and notes how the server has signed.
#[derive(Debug)]
struct SignatureRecorder {
    offer: HandshakeOffer,
    used: OnceLock<SignatureScheme>,
}

impl ServerCertVerifier for SignatureRecorder {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_tls13_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.used.get_or_init(|| signature.scheme);
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = PROVIDER
            .signature_verification_algorithms
            .supported_schemes();
        if self.offer != HandshakeOffer::Usual {
            schemes.extend(MISSING_SIGNATURES.map(|(scheme, _)| scheme));
        }
        schemes
    }
}
