//! The TLS keys that `http` and `grpc` share.

use std::{io::Read, path::PathBuf, sync::Arc};

use crate::config::{
    Host, open_regular_file,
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
    /// The CA file's content rather than its path, so that a reload sees a replaced file as a changed check.
    Pem(Arc<[u8]>),
    Anyone,
}

pub(super) struct TlsKeys {
    pub ca_cert: Key<PathBuf>,
    pub insecure: Key<bool>,
    pub server_name: Key<Host>,
}

impl TlsKeys {
    /// `name` is the server's name unless the keys give one, and `None` if the check does not use TLS.
    pub fn resolve(self, name: Option<Host>, reader: &mut Reader) -> Option<Tls> {
        let Some(name) = name else {
            let given = [
                (self.ca_cert.given, self.ca_cert.span),
                (self.insecure.is_on(), self.insecure.span),
            ];
            for (_, span) in given
                .into_iter()
                .chain([(self.server_name.given, self.server_name.span)])
                .filter(|k| k.0)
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
            Some(path) => match read_pem(path, reader) {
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

fn read_pem(path: PathBuf, reader: &mut Reader) -> std::io::Result<Arc<[u8]>> {
    const LIMIT: usize = 4 << 20;
    if let Some(known) = reader.files.get(&path) {
        return Ok(known.clone());
    }
    let mut pem = Vec::new();
    if open_regular_file(&path)?
        .take(LIMIT as u64 + 1)
        .read_to_end(&mut pem)?
        > LIMIT
    {
        return Err(std::io::Error::other("past the limit of 4 MiB"));
    }
    Ok(reader.files.entry(path).or_insert(pem.into()).clone())
}
