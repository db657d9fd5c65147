//! A handshake that is completed whatever the certificate, and judged afterwards.
//!
//! MySQL counts a broken handshake against the client's host, and QUIC keeps only the text of a
//! verifier's error.

use std::sync::{Arc, OnceLock};

use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::{error::ProbeError, prober::Attempt, tls, tls_trust::Verifier};

/// One connection's verification. Nothing secret may be sent until `finish` has passed.
#[derive(Debug)]
pub struct DeferredVerification {
    verifier: Arc<Verifier>,
    first_error: OnceLock<rustls::Error>,
}

impl DeferredVerification {
    /// Returns the verification, and the configuration to connect with.
    pub fn begin(client: &tls::Client) -> (Arc<Self>, Arc<ClientConfig>) {
        let deferred = Arc::new(Self {
            verifier: client.shared.verifier.clone(),
            first_error: OnceLock::new(),
        });
        let mut config = ClientConfig::clone(&client.shared.config);
        config
            .dangerous()
            .set_certificate_verifier(deferred.clone());
        (deferred, config.into())
    }

    /// After the handshake, fails unless the server has proved who it is.
    pub fn finish(&self, attempt: &mut Attempt) -> Result<(), ProbeError> {
        self.first_error
            .get()
            .map_or(Ok(()), |error| Err(tls::explain(error, attempt)))
    }

    fn note<T>(&self, result: Result<T, rustls::Error>) {
        if let Err(error) = result {
            self.first_error.get_or_init(|| error);
        }
    }
}

impl ServerCertVerifier for DeferredVerification {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        time: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.note(
            self.verifier
                .verify_server_cert(certificate, chain, name, ocsp, time),
        );
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.note(
            self.verifier
                .verify_tls12_signature(message, certificate, signature),
        );
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.note(
            self.verifier
                .verify_tls13_signature(message, certificate, signature),
        );
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.verifier.supported_verify_schemes()
    }
}
