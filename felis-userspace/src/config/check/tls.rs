//! The TLS keys that several types of check share.

use std::{fmt, path::PathBuf, sync::Arc};

use super::scope::Scope;
use crate::config::{
    Host,
    reader::{Key, Reader},
};

/// Declares a check's table, with the TLS keys after its own.
macro_rules! table_with_tls {
    ($name:ident { $($keys:tt)* }) => {
        $crate::config::declare::table!(#[derive(Clone)] $name {
            $($keys)*
            /// A PEM file of the CAs to trust. Default: the system's.
            tls_ca_cert: std::path::PathBuf,
            /// Trust the system's CAs as well as those in `tls_ca_cert`.
            tls_system_roots: bool,
            /// Accept any certificate.
            tls_insecure: bool,
            /// The name to ask for and to verify. Default: the URL's, or the host.
            tls_server_name: $crate::config::Host,
            /// A PEM file with the certificate to show to the server, and its chain.
            tls_client_cert: std::path::PathBuf,
            /// A PEM file with its key. Default: `tls_client_cert`.
            tls_client_key: std::path::PathBuf,
        });

        impl $name {
            fn take_tls_keys(&mut self) -> $crate::config::check::tls::TlsKeys {
                $crate::config::check::tls::TlsKeys {
                    ca_cert: self.tls_ca_cert.take(),
                    system_roots: self.tls_system_roots.take(),
                    insecure: self.tls_insecure.take(),
                    server_name: self.tls_server_name.take(),
                    client_cert: self.tls_client_cert.take(),
                    client_key: self.tls_client_key.take(),
                }
            }
        }
    };
}
pub(super) use table_with_tls;

/// A check's TLS settings. It holds the files' content rather than their paths, so that a reload
/// sees a replaced file as a changed check.
#[derive(Clone, Debug, PartialEq)]
pub struct Tls {
    pub trust: Trust,
    pub server_name: Host,
    pub identity: Option<Arc<Identity>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Trust {
    System,
    Pem(Arc<[u8]>),
    PemAndSystem(Arc<[u8]>),
    Anyone,
}

/// A client certificate and its key, in PEM.
#[derive(PartialEq, Eq, Hash)]
pub struct Identity {
    pub chain: Arc<[u8]>,
    pub key: Arc<[u8]>,
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

pub(super) struct TlsKeys {
    pub ca_cert: Key<PathBuf>,
    pub system_roots: Key<bool>,
    pub insecure: Key<bool>,
    pub server_name: Key<Host>,
    pub client_cert: Key<PathBuf>,
    pub client_key: Key<PathBuf>,
}

impl TlsKeys {
    /// Resolves the keys. `name` is the server's name unless the keys give one, and `None` if the
    /// check does not use TLS.
    pub fn resolve(
        self,
        name: Option<Host>,
        scope: &mut Scope,
        reader: &mut Reader,
    ) -> Option<Tls> {
        let Some(name) = name else {
            self.warn_of_no_effect(reader);
            return None;
        };
        scope.note_key("tls_ca_cert", self.ca_cert.span);
        scope.note_key("tls_client_cert", self.client_cert.span);
        scope.note_key("tls_client_key", self.client_key.span);

        // After an error the file is refused, so what stands in for a key is never used.
        Some(Tls {
            trust: self.trust(reader).unwrap_or(Trust::Anyone),
            identity: self.identity(reader).map(Arc::new),
            server_name: self.server_name.or(name),
        })
    }

    fn warn_of_no_effect(&self, reader: &mut Reader) {
        let spans = [
            self.ca_cert.given_at(),
            self.insecure.is_on().then_some(self.insecure.span),
            self.server_name.given_at(),
            self.client_cert.given_at(),
            self.client_key.given_at(),
        ];
        for span in spans.into_iter().flatten() {
            reader.warn(
                span,
                "this has no effect, because the check does not use TLS",
            );
        }
    }

    fn trust(&self, reader: &mut Reader) -> Option<Trust> {
        match (self.ca_cert.given, self.insecure.is_on()) {
            (true, true) => reader.refuse(
                self.insecure.span,
                "give `tls_ca_cert` or `tls_insecure`, not both",
            ),
            (true, false) if self.system_roots.is_on() => {
                content(&self.ca_cert, "the CA file", reader).map(Trust::PemAndSystem)
            }
            (true, false) => content(&self.ca_cert, "the CA file", reader).map(Trust::Pem),
            (false, true) => Some(Trust::Anyone),
            (false, false) if self.system_roots.value == Some(false) => reader.refuse(
                self.system_roots.span,
                "this leaves no CA to trust; give `tls_ca_cert`",
            ),
            (false, false) => Some(Trust::System),
        }
    }

    fn identity(&self, reader: &mut Reader) -> Option<Identity> {
        if self.client_key.given && !self.client_cert.given {
            return reader.refuse(
                self.client_key.span,
                "`tls_client_key` needs `tls_client_cert`",
            );
        }
        let chain = content(&self.client_cert, "the client certificate", reader)?;
        let key = if self.client_key.given {
            content(&self.client_key, "the client key", reader)?
        } else {
            chain.clone()
        };
        Some(Identity { chain, key })
    }
}

fn content(key: &Key<PathBuf>, what: &str, reader: &mut Reader) -> Option<Arc<[u8]>> {
    let content = reader.named_file(key.value.clone()?, key.span);
    reader.accept(
        key.span,
        content.map_err(|error| format!("cannot read {what}: {error}")),
    )
}
