//! How a probe ends.

use std::{borrow::Cow, io};

/// What a passing probe has to say.
pub type Detail = Cow<'static, str>;

#[derive(Debug)]
pub enum ProbeError {
    Failed(String),
    /// A helper process has found that the time is up.
    TimedOut,
    /// The probe could not be made, through this host's fault.
    Unmade(String),
    /// The probe was made, and shows nothing either way.
    Inconclusive(&'static str),
}

impl ProbeError {
    pub fn io(action: impl std::fmt::Display, error: &io::Error) -> Self {
        use libc::{EADDRINUSE, EADDRNOTAVAIL, EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM};
        let text = error.to_string();
        let cause = match text.split_once(" (os error") {
            Some((of_the_kernel, _)) => of_the_kernel.to_lowercase(),
            None => text,
        };
        match error.raw_os_error() {
            Some(EADDRINUSE | EADDRNOTAVAIL) => {
                Self::Unmade(format!("cannot {action}: no local port or address is free"))
            }
            Some(EAGAIN | EMFILE | ENFILE | ENOBUFS | ENOMEM) => {
                Self::Unmade(format!("cannot {action}: {cause}"))
            }
            _ if error.kind() == io::ErrorKind::UnexpectedEof => {
                Self::Failed(format!("cannot {action}: the server closed the connection"))
            }
            _ => Self::Failed(format!("cannot {action}: {cause}")),
        }
    }
}

pub fn failed<T>(detail: impl Into<String>) -> Result<T, ProbeError> {
    Err(ProbeError::Failed(detail.into()))
}
