//! TLS errors in plain words. rustls's own texts have the names of its Rust types in them.

use std::{error::Error, io};

use rustls::{AlertDescription, CertificateError, PeerIncompatible, pki_types::UnixTime};

use crate::text::some_of;

/// The setting of a TLS client that would mend an error.
#[derive(Clone, Copy)]
pub enum TlsSetting {
    TrustedCas,
    ServerName,
    ClientCertificate,
    /// Only accepting any certificate would.
    Insecure,
}

/// The TLS error that an I/O error carries, if any.
pub fn inside(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// The innermost error of a chain, which is the one that says something.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| {
        match error.downcast_ref::<io::Error>() {
            // Its `source` would skip the error that it wraps.
            Some(error) => Some(error.get_ref()?),
            None => error.source(),
        }
    });
    let innermost = chain.last().unwrap_or(error);
    match innermost.downcast_ref() {
        Some(error) => describe(error).0,
        None => innermost.to_string(),
    }
}

/// What is wrong, and the setting that mends it if there is one.
pub fn describe(error: &rustls::Error) -> (String, Option<TlsSetting>) {
    use rustls::Error::{
        AlertReceived, InvalidCertificate, InvalidMessage, PeerIncompatible as Incompatible,
    };
    let text = match error {
        InvalidCertificate(error) => return describe_certificate(error),
        AlertReceived(alert) => return describe_alert(*alert),
        Incompatible(PeerIncompatible::ServerDoesNotSupportTls12Or13) => {
            return describe_alert(AlertDescription::ProtocolVersion);
        }
        Incompatible(PeerIncompatible::NoCertificateRequestSignatureSchemesInCommon) => {
            "the server wants a client certificate with a signature that felis lacks"
        }
        Incompatible(_) => "the server needs a feature of TLS that felis lacks",
        InvalidMessage(_) => "the server does not speak TLS on this port",
        rustls::Error::NoCertificatesPresented => "the server has shown no certificate",
        rustls::Error::DecryptError => "a TLS record from the server is corrupt",
        _ => "the server has broken the rules of TLS",
    };
    (text.into(), None)
}

fn describe_certificate(error: &CertificateError) -> (String, Option<TlsSetting>) {
    use TlsSetting::{Insecure, ServerName, TrustedCas};
    let path_error = match error {
        CertificateError::Other(other) => other.0.downcast_ref::<webpki::Error>(),
        _ => None,
    };
    let (text, setting) = match (error, path_error) {
        (CertificateError::ExpiredContext { not_after, .. }, _) => {
            return (format!("certificate expired on {}", date(*not_after)), None);
        }
        (CertificateError::NotValidYetContext { not_before, .. }, _) => {
            return (
                format!("certificate is not valid until {}", date(*not_before)),
                None,
            );
        }
        (CertificateError::NotValidForNameContext { presented, .. }, _) if presented.is_empty() => {
            (
                "certificate has no subjectAltName, and a CN does not count",
                Insecure,
            )
        }
        (
            CertificateError::NotValidForNameContext {
                expected,
                presented,
            },
            _,
        ) => {
            let names = some_of(presented.iter().map(|name| bare_name(name)));
            let text = format!(
                "certificate is for {names}, and not for {}",
                expected.to_str()
            );
            return (text, Some(ServerName));
        }
        (CertificateError::UnknownIssuer | CertificateError::BadSignature, _) => {
            ("certificate is not from a trusted CA", TrustedCas)
        }
        (_, Some(webpki::Error::CaUsedAsEndEntity)) => (
            "certificate is self-signed or a CA's, and so must itself be among those that are trusted",
            TrustedCas,
        ),
        (_, Some(webpki::Error::UnsupportedCertVersion)) => (
            "certificate is of X.509 version 1, and must be made again with a subjectAltName",
            Insecure,
        ),
        (_, Some(webpki::Error::EndEntityUsedAsCa)) => (
            "certificate is signed by one that is not a CA's",
            TrustedCas,
        ),
        (
            _,
            Some(webpki::Error::NameConstraintViolation | webpki::Error::PathLenConstraintViolated),
        ) => ("certificate breaks a constraint of its CA", TrustedCas),
        (_, Some(webpki::Error::UnsupportedCriticalExtension)) => (
            "certificate has a critical extension that felis does not know",
            Insecure,
        ),
        (CertificateError::InvalidPurposeContext { .. }, _) => (
            "certificate lacks serverAuth in its extendedKeyUsage",
            Insecure,
        ),
        (
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
            _,
        ) => (
            "certificate is signed with what felis lacks, such as P-521, Ed448 or SHA-1",
            Insecure,
        ),
        _ => ("certificate is malformed", Insecure),
    };
    (text.into(), Some(setting))
}

fn date(time: UnixTime) -> jiff::Timestamp {
    jiff::Timestamp::from_second(time.as_secs().cast_signed()).unwrap_or_default()
}

/// webpki gives a certificate's names only as text such as `DnsName("web.example")`.
fn bare_name(name: &str) -> &str {
    let inside = name.split_once('(').map_or(name, |(_, rest)| rest);
    inside.trim_matches(['"', ')'])
}

/// Whether the server has found nothing in common with the client. Such an alert does not say what
/// it missed.
pub fn is_vague(alert: AlertDescription) -> bool {
    matches!(
        alert,
        AlertDescription::HandshakeFailure | AlertDescription::InsufficientSecurity
    )
}

fn describe_alert(alert: AlertDescription) -> (String, Option<TlsSetting>) {
    use AlertDescription as Alert;
    let (text, setting) = match alert {
        _ if is_vague(alert) => (
            "the server refused the TLS handshake. It may want a client certificate, or have only \
             what felis lacks: a post-quantum, P-521, X448, DHE or RSA key exchange, \
             a P-521, Ed448 or RSA-PSS certificate, or CBC ciphers",
            None,
        ),
        Alert::ProtocolVersion => (
            "the server has neither TLS 1.2 nor 1.3, and older versions are unsupported",
            None,
        ),
        Alert::NoApplicationProtocol => ("the server does not offer this version of HTTP", None),
        Alert::UnrecognisedName => (
            "the server has no certificate for this name",
            Some(TlsSetting::ServerName),
        ),
        Alert::CertificateRequired => (
            "the server wants a client certificate",
            Some(TlsSetting::ClientCertificate),
        ),
        Alert::BadCertificate
        | Alert::UnsupportedCertificate
        | Alert::CertificateRevoked
        | Alert::CertificateExpired
        | Alert::CertificateUnknown
        | Alert::UnknownCA
        | Alert::AccessDenied => (
            "the server wants a client certificate that it trusts",
            Some(TlsSetting::ClientCertificate),
        ),
        Alert::InternalError => (
            "the server had an internal error in TLS, as some do at a name that they lack",
            Some(TlsSetting::ServerName),
        ),
        other => {
            return (
                format!("the server ended TLS with alert {}", u8::from(other)),
                None,
            );
        }
    };
    (text.into(), setting)
}
