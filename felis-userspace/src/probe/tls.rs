//! The probes' TLS.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
    time::Instant,
};

use rustls::{
    CertificateError, ClientConfig,
    client::Resumption,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{
    error::ProbeError,
    prober::Attempt,
    tls_stream::{KeyNames, PlainErrorStream, plain_error, plain_text},
    tls_trust::{PROVIDER, Verifier, validity},
};
use crate::{
    config::{Host, Identity, Tls, Trust, Unbuildable},
    host::tls_error::{self, TlsSetting},
};

/// A connection, with TLS or without.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The TLS configurations. Each is shared by all the checks that use it.
#[derive(Default)]
pub struct TlsConfigs(HashMap<Settings, Arc<TlsClientConfig>>);

pub(super) struct TlsClientConfig {
    pub config: Arc<ClientConfig>,
    #[cfg_attr(
        not(any(feature = "http3", feature = "sql")),
        allow(dead_code, reason = "only they defer verification")
    )]
    pub verifier: Arc<Verifier>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Settings {
    trust: Trust,
    identity: Option<Arc<Identity>>,
    protocol: Option<&'static str>,
}

#[derive(Clone)]
pub struct Client {
    pub(super) shared: Arc<TlsClientConfig>,
    pub(super) name: ServerName<'static>,
    /// Why the server last refused a handshake without saying, and when that was found out.
    pub(super) diagnosis: Arc<Mutex<Option<(String, Instant)>>>,
}

impl TlsConfigs {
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
            self.0.insert(settings.clone(), settings.build()?.into());
        }
        Ok(Some(Client {
            shared: self.0[&settings].clone(),
            name,
            diagnosis: Arc::default(),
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
    fn build(&self) -> Result<TlsClientConfig, Unbuildable> {
        let verifier =
            Verifier::new(&self.trust).map_err(|reason| unbuildable("tls_ca_cert", reason))?;
        let verifier = Arc::new(verifier);
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| unbuildable("tls", error))?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone());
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
        Ok(TlsClientConfig {
            config: config.into(),
            verifier,
        })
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
    stream: impl Stream + 'static,
    attempt: &mut Attempt,
) -> Result<Box<dyn Stream>, ProbeError> {
    let Some(client) = client else {
        return Ok(Box::new(stream));
    };
    let secured = client
        .handshake(client.shared.config.clone(), stream, attempt)
        .await;
    secured.map_err(|error| explain_handshake(&error, attempt))
}

impl Client {
    /// Connects for a client that is not a check, and whose keys therefore have other names.
    pub async fn connect(&self, stream: TcpStream, keys: KeyNames) -> io::Result<Box<dyn Stream>> {
        match self.connect_with(self.shared.config.clone(), stream).await {
            Ok(stream) => Ok(Box::new(PlainErrorStream { stream, keys })),
            Err(error) => Err(plain_error(error, keys)),
        }
    }

    pub(super) async fn connect_with<S: Stream>(
        &self,
        config: Arc<ClientConfig>,
        stream: S,
    ) -> io::Result<TlsStream<S>> {
        TlsConnector::from(config)
            .connect(self.name.clone(), stream)
            .await
    }

    /// Completes the handshake, and notes when the server's certificate expires.
    pub(super) async fn handshake(
        &self,
        config: Arc<ClientConfig>,
        stream: impl Stream + 'static,
        attempt: &mut Attempt,
    ) -> io::Result<Box<dyn Stream>> {
        attempt.doing = "in the TLS handshake";
        if attempt.is_local {
            attempt.stopwatch.keep_slot_while_waiting();
        }
        let stream = Box::pin(self.connect_with(config, stream)).await?;
        let (_, session) = stream.get_ref();
        note_expiry(session.peer_certificates().and_then(<[_]>::first), attempt);
        Ok(Box::new(PlainErrorStream {
            stream,
            keys: check_key,
        }))
    }
}

pub(super) fn note_expiry(certificate: Option<&CertificateDer>, attempt: &mut Attempt) {
    attempt.measurements.certificate_expiry = certificate
        .and_then(validity)
        .map(|validity| validity.not_after.as_secs());
}

pub(super) fn check_key(setting: TlsSetting) -> Option<&'static str> {
    Some(match setting {
        TlsSetting::TrustedCas => "tls_ca_cert",
        TlsSetting::ServerName => "tls_server_name",
        TlsSetting::ClientCertificate => "tls_client_cert",
        TlsSetting::Insecure => "tls_insecure",
    })
}

/// Says why a handshake has failed.
pub(super) fn explain_handshake(error: &io::Error, attempt: &mut Attempt) -> ProbeError {
    match tls_error::inside(error) {
        Some(error) => explain(error, attempt),
        None => ProbeError::io("complete the TLS handshake", error),
    }
}

pub(super) fn explain(error: &rustls::Error, attempt: &mut Attempt) -> ProbeError {
    if let rustls::Error::InvalidCertificate(CertificateError::ExpiredContext {
        not_after, ..
    }) = error
    {
        attempt.measurements.certificate_expiry = Some(not_after.as_secs());
    }
    ProbeError::Failed(plain_text(error, check_key))
}
