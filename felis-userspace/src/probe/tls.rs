//! TLS for `http` and `grpc`.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, LazyLock},
};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, PeerIncompatible,
    RootCertStore, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use x509_cert::der::Decode;

use super::{error::ProbeError, prober::Attempt};
use crate::config::{Host, Tls, Trust, Unbuildable};

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, and the provider that has needs CMake to build"
)]
static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| crypto::ring::default_provider().into());

/// Loaded once, and only if a check needs them.
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| roots(rustls_native_certs::load_native_certs().certs));

fn roots(certificates: Vec<CertificateDer>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    roots.into()
}

/// A connection, with TLS or without.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// One configuration for each trust and protocol, shared by all the checks that use it.
#[derive(Default)]
pub struct Configs(HashMap<(Trust, &'static str), Arc<ClientConfig>>);

pub struct Client {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
}

impl Configs {
    /// `protocol` is what ALPN offers.
    pub fn client(&mut self, tls: &Tls, protocol: &'static str) -> Result<Client, Unbuildable> {
        let name = match &tls.server_name {
            Host::Address(address) => ServerName::from(*address),
            Host::Name(name) => {
                ServerName::try_from(name.clone()).map_err(|error| Unbuildable {
                    key: "tls_server_name",
                    reason: error.to_string(),
                })?
            }
        };

        let key = (tls.trust.clone(), protocol);
        if !self.0.contains_key(&key) {
            let config = config(&tls.trust, protocol).map_err(|reason| Unbuildable {
                key: "tls_ca_cert",
                reason,
            })?;
            self.0.insert(key.clone(), config.into());
        }

        Ok(Client {
            config: self.0[&key].clone(),
            name,
        })
    }
}

fn config(trust: &Trust, protocol: &str) -> Result<ClientConfig, String> {
    let verifier = match trust {
        Trust::Anyone => Verifier {
            roots: None,
            listed: Vec::new(),
        },
        Trust::System if SYSTEM_ROOTS.is_empty() => {
            return Err("this system has no CA certificates; name a file".into());
        }
        Trust::System => Verifier {
            roots: Some(SYSTEM_ROOTS.clone()),
            listed: Vec::new(),
        },
        Trust::Pem(pem) => {
            let listed: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
            let roots = Some(roots(listed.clone())).filter(|roots| !roots.is_empty());
            Verifier {
                roots: Some(roots.ok_or("the file holds no PEM certificate")?),
                listed,
            }
        }
    };

    let builder =
        ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?.dangerous();
    let mut config = builder
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    // A resumed session shows no certificate, so an expired one would go unnoticed.
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// Puts TLS on `stream` if there is a client for it, and notes when the certificate expires.
pub async fn secure(
    client: Option<&Client>,
    stream: TcpStream,
    attempt: &mut Attempt,
) -> Result<Box<dyn Stream>, ProbeError> {
    let Some(client) = client else {
        return Ok(Box::new(stream));
    };
    attempt.doing = "in the TLS handshake";
    if attempt.is_local {
        attempt.stopwatch.keep_slot_while_waiting();
    }
    // Or the request would wait for the acknowledgement of the handshake's last flight.
    stream.set_nodelay(true).ok();
    let handshake =
        Box::pin(TlsConnector::from(client.config.clone()).connect(client.name.clone(), stream));
    let stream = handshake.await.map_err(|error| explain(&error, attempt))?;
    let (_, session) = stream.get_ref();
    let certificate = session.peer_certificates().and_then(<[_]>::first);
    attempt.measurements.certificate_expiry = certificate
        .and_then(validity)
        .map(|validity| validity.not_after.as_secs());
    Ok(Box::new(stream))
}

fn explain(error: &io::Error, attempt: &mut Attempt) -> ProbeError {
    let date = |time: &UnixTime| {
        jiff::Timestamp::from_second(time.as_secs().cast_signed()).unwrap_or_default()
    };
    let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref()) else {
        return ProbeError::io("complete the TLS handshake", error);
    };
    ProbeError::Failed(match error {
        rustls::Error::InvalidCertificate(CertificateError::ExpiredContext {
            not_after, ..
        }) => {
            attempt.measurements.certificate_expiry = Some(not_after.as_secs());
            format!("certificate expired on {}", date(not_after))
        }
        rustls::Error::InvalidCertificate(CertificateError::NotValidYetContext {
            not_before,
            ..
        }) => {
            format!("certificate is not valid until {}", date(not_before))
        }
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => "certificate is not from a trusted CA; see `tls_ca_cert`".into(),
        rustls::Error::InvalidCertificate(
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) => "the certificate's signature is unsupported: felis has RSA, P-256, \
              P-384 and Ed25519 with SHA-2, and not P-521, Ed448 or SHA-1"
            .into(),
        // The server does not say which of these it missed.
        rustls::Error::AlertReceived(
            AlertDescription::HandshakeFailure | AlertDescription::InsufficientSecurity,
        ) => "the server refused the TLS handshake. It may want a client certificate, \
              or have only what is unsupported: a P-521 or Ed448 certificate, CBC ciphers, \
              or RSA or DHE key exchange"
            .into(),
        rustls::Error::AlertReceived(AlertDescription::ProtocolVersion)
        | rustls::Error::PeerIncompatible(PeerIncompatible::ServerDoesNotSupportTls12Or13) => {
            "the server has neither TLS 1.2 nor 1.3, and older versions are unsupported".into()
        }
        rustls::Error::InvalidMessage(_) => "the server does not speak TLS on this port".into(),
        _ => format!("TLS: {error}"),
    })
}

struct Validity {
    not_before: UnixTime,
    not_after: UnixTime,
}

fn validity(certificate: &CertificateDer) -> Option<Validity> {
    let validity = x509_cert::Certificate::from_der(certificate)
        .ok()?
        .tbs_certificate
        .validity;
    let time = |time: x509_cert::time::Time| UnixTime::since_unix_epoch(time.to_unix_duration());
    Some(Validity {
        not_before: time(validity.not_before),
        not_after: time(validity.not_after),
    })
}

/// The usual verification, and two things more: `tls_insecure`, and a server whose own certificate
/// is in the CA file. webpki refuses that when it is marked as a CA, as `openssl req -x509` marks
/// it.
#[derive(Debug)]
struct Verifier {
    roots: Option<Arc<RootCertStore>>,
    listed: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        time: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = ParsedCertificate::try_from(certificate)?;
        if self.listed.iter().any(|listed| listed == certificate) {
            let Validity {
                not_before,
                not_after,
            } = validity(certificate).ok_or(CertificateError::BadEncoding)?;
            if time < not_before {
                return Err(CertificateError::NotValidYetContext { time, not_before }.into());
            }
            if time > not_after {
                return Err(CertificateError::ExpiredContext { time, not_after }.into());
            }
        } else {
            let algorithms = PROVIDER.signature_verification_algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, time, algorithms)?;
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.check_signature(|algorithms| {
            crypto::verify_tls12_signature(message, certificate, signature, algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.check_signature(|algorithms| {
            crypto::verify_tls13_signature(message, certificate, signature, algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = PROVIDER
            .signature_verification_algorithms
            .supported_schemes();
        // With `tls_insecure` no signature is checked, so any kind will do.
        if self.roots.is_none() {
            schemes.extend([
                SignatureScheme::ECDSA_NISTP521_SHA512,
                SignatureScheme::ED448,
            ]);
        }
        schemes
    }
}

impl Verifier {
    /// With `tls_insecure` a signature proves nothing, and checking it would refuse certificates
    /// that webpki cannot parse.
    fn check_signature(
        &self,
        verify: impl FnOnce(
            &crypto::WebPkiSupportedAlgorithms,
        ) -> Result<HandshakeSignatureValid, rustls::Error>,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.roots {
            Some(_) => verify(&PROVIDER.signature_verification_algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }
}
