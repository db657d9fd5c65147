//! The probes' TLS.

use std::{collections::HashMap, io, sync::Arc};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, PeerIncompatible,
    client::Resumption,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{
    error::ProbeError,
    prober::Attempt,
    tls_trust::{PROVIDER, Verifier, validity},
};
use crate::config::{Host, Identity, Tls, Trust, Unbuildable};

/// A connection, with TLS or without.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The TLS configurations. Each is shared by all the checks that use it.
#[derive(Default)]
pub struct Configs(HashMap<Settings, Arc<ClientConfig>>);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Settings {
    trust: Trust,
    identity: Option<Arc<Identity>>,
    protocol: Option<&'static str>,
}

pub struct Client {
    pub(super) config: Arc<ClientConfig>,
    pub(super) name: ServerName<'static>,
}

impl Configs {
    /// A check's client configuration, or `None` without TLS. `protocol` is what ALPN offers.
    pub fn client(
        &mut self,
        tls: Option<&Tls>,
        protocol: Option<&'static str>,
    ) -> Result<Option<Client>, Unbuildable> {
        let Some(tls) = tls else { return Ok(None) };
        let name = match &tls.server_name {
            Host::Address(address) => ServerName::from(*address),
            Host::Name(name) => ServerName::try_from(name.clone())
                .map_err(|error| unbuildable("tls_server_name", error))?,
        };

        let settings = Settings {
            trust: tls.trust.clone(),
            identity: tls.identity.clone(),
            protocol,
        };
        if !self.0.contains_key(&settings) {
            self.0.insert(settings.clone(), settings.config()?.into());
        }
        Ok(Some(Client {
            config: self.0[&settings].clone(),
            name,
        }))
    }
}

fn unbuildable(key: &'static str, reason: impl std::fmt::Display) -> Unbuildable {
    Unbuildable {
        key,
        reason: reason.to_string(),
    }
}

impl Settings {
    fn config(&self) -> Result<ClientConfig, Unbuildable> {
        let verifier =
            Verifier::new(&self.trust).map_err(|reason| unbuildable("tls_ca_cert", reason))?;
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| unbuildable("tls", error))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some(identity) => builder
                .with_client_auth_cert(chain(identity)?, private_key(identity)?)
                .map_err(|error| match error {
                    rustls::Error::InconsistentKeys(_) => {
                        unbuildable("tls_client_key", "it is not the certificate's key")
                    }
                    rustls::Error::InvalidCertificate(_) => unbuildable(
                        "tls_client_cert",
                        "it is not an X.509 version 3 certificate",
                    ),
                    _ => unbuildable(
                        "tls_client_key",
                        "it is not an RSA, P-256, P-384 or Ed25519 key",
                    ),
                })?,
        };
        config.alpn_protocols = Vec::from_iter(self.protocol.map(Vec::from));
        // A resumed session shows no certificate, so an expired one would go unnoticed.
        config.resumption = Resumption::disabled();
        Ok(config)
    }
}

fn chain(identity: &Identity) -> Result<Vec<CertificateDer<'static>>, Unbuildable> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&identity.chain)
        .flatten()
        .collect();
    if chain.is_empty() {
        return Err(unbuildable(
            "tls_client_cert",
            "the file holds no PEM certificate",
        ));
    }
    Ok(chain)
}

fn private_key(identity: &Identity) -> Result<PrivateKeyDer<'static>, Unbuildable> {
    PrivateKeyDer::from_pem_slice(&identity.key).map_err(|_| {
        unbuildable(
            "tls_client_key",
            "the file holds no PEM key, or one with a passphrase",
        )
    })
}

/// Puts TLS on `stream` if there is a client for it.
pub async fn secure(
    client: Option<&Client>,
    stream: TcpStream,
    attempt: &mut Attempt,
) -> Result<Box<dyn Stream>, ProbeError> {
    let Some(client) = client else {
        return Ok(Box::new(stream));
    };
    // Or the request would wait for the acknowledgement of the handshake's last flight.
    stream.set_nodelay(true).ok();
    client.handshake(stream, attempt).await
}

impl Client {
    pub async fn connect<S: Stream>(&self, stream: S) -> io::Result<TlsStream<S>> {
        TlsConnector::from(self.config.clone())
            .connect(self.name.clone(), stream)
            .await
    }

    /// Completes the handshake, and notes when the server's certificate expires.
    pub async fn handshake(
        &self,
        stream: impl Stream + 'static,
        attempt: &mut Attempt,
    ) -> Result<Box<dyn Stream>, ProbeError> {
        attempt.doing = "in the TLS handshake";
        if attempt.is_local {
            attempt.stopwatch.keep_slot_while_waiting();
        }
        let handshake = Box::pin(self.connect(stream));
        let stream = handshake.await.map_err(|error| explain(&error, attempt))?;
        let (_, session) = stream.get_ref();
        note_expiry(session.peer_certificates().and_then(<[_]>::first), attempt);
        Ok(Box::new(stream))
    }
}

pub(super) fn note_expiry(certificate: Option<&CertificateDer>, attempt: &mut Attempt) {
    attempt.measurements.certificate_expiry = certificate
        .and_then(validity)
        .map(|validity| validity.not_after.as_secs());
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
        rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol) => {
            "the server does not offer this version of HTTP".into()
        }
        rustls::Error::InvalidMessage(_) => "the server does not speak TLS on this port".into(),
        _ => format!("TLS: {error}"),
    })
}
