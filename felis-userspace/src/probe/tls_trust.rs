//! Which servers' certificates a check accepts.

use std::sync::{Arc, LazyLock};

use rustls::{
    CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use x509_cert::der::Decode;

use crate::config::Trust;

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, and the provider that has needs CMake to build"
)]
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| crypto::ring::default_provider().into());

/// The signatures that felis cannot verify, each with the kind of certificate that makes it.
pub const MISSING_SIGNATURES: [(SignatureScheme, &str); 6] = [
    (SignatureScheme::ECDSA_NISTP521_SHA512, "P-521"),
    (SignatureScheme::ED448, "Ed448"),
    // rsa_pss_pss_sha256 (RFC 8446, section 4.2.3).
    (SignatureScheme::Unknown(0x0809), "RSA-PSS"),
    (SignatureScheme::ML_DSA_44, "ML-DSA"),
    (SignatureScheme::ML_DSA_65, "ML-DSA"),
    (SignatureScheme::ML_DSA_87, "ML-DSA"),
];

/// The system's CAs. They are loaded once, and only if a check needs them.
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| roots(rustls_native_certs::load_native_certs().certs));

fn roots(certificates: Vec<CertificateDer>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    roots.into()
}

pub struct Validity {
    not_before: UnixTime,
    pub not_after: UnixTime,
}

pub fn validity(certificate: &CertificateDer) -> Option<Validity> {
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
pub struct Verifier {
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
            schemes.extend(MISSING_SIGNATURES.map(|(scheme, _)| scheme));
        }
        schemes
    }
}

impl Verifier {
    pub fn new(trust: &Trust) -> Result<Self, &'static str> {
        let mut listed = Vec::new();
        let roots = match trust {
            Trust::Anyone => None,
            Trust::System if SYSTEM_ROOTS.is_empty() => {
                return Err("this system has no CA certificates; name a file");
            }
            Trust::System => Some(SYSTEM_ROOTS.clone()),
            Trust::Pem(pem) | Trust::PemAndSystem(pem) => {
                listed.extend(CertificateDer::pem_slice_iter(pem).flatten());
                let mut roots = roots(listed.clone());
                if roots.is_empty() {
                    return Err("the file holds no PEM certificate");
                }
                if matches!(trust, Trust::PemAndSystem(_)) {
                    Arc::make_mut(&mut roots).extend(SYSTEM_ROOTS.roots.iter().cloned());
                }
                Some(roots)
            }
        };
        Ok(Self { roots, listed })
    }

    /// Verifies a signature. With `tls_insecure` it proves nothing, and checking it would refuse
    /// certificates that webpki cannot parse.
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
