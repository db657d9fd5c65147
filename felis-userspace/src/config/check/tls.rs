//! The TLS keys that `http` and `grpc` share.

use std::{path::PathBuf, sync::Arc};

use crate::config::{
    Host,
    reader::{Key, Reader},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Tls {
    pub trust: Trust,
    pub server_name: Host,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Trust {
    System,
    /// The CA file's content rather than its path, so that a reload sees a replaced file as a
    /// changed check.
    Pem(Arc<[u8]>),
    Anyone,
}

pub(super) struct TlsKeys {
    pub ca_cert: Key<PathBuf>,
    pub insecure: Key<bool>,
    pub server_name: Key<Host>,
}

impl TlsKeys {
    /// `name` is the server's name unless the keys give one, and `None` if the check does not use
    /// TLS.
    pub fn resolve(self, name: Option<Host>, reader: &mut Reader) -> Option<Tls> {
        let Some(name) = name else {
            let insecure_at = self.insecure.is_on().then_some(self.insecure.span);
            for span in [
                self.ca_cert.given_at(),
                insecure_at,
                self.server_name.given_at(),
            ]
            .into_iter()
            .flatten()
            {
                reader.warn(
                    span,
                    "this has no effect, because the check does not use TLS",
                );
            }
            return None;
        };

        let trust = match self.ca_cert.value {
            Some(_) if self.insecure.is_on() => reader.refuse(
                self.insecure.span,
                "give `tls_ca_cert` or `tls_insecure`, not both",
            ),
            Some(path) => match reader.named_file(path) {
                Ok(pem) => Some(Trust::Pem(pem)),
                Err(error) => reader.refuse(
                    self.ca_cert.span,
                    format!("cannot read the CA file: {error}"),
                ),
            },
            None if self.insecure.is_on() => Some(Trust::Anyone),
            None => Some(Trust::System),
        };

        // After an error the file is refused, so what stands in for the trust is never used.
        Some(Tls {
            trust: trust.unwrap_or(Trust::Anyone),
            server_name: self.server_name.or(name),
        })
    }
}
