//! How a command ends.

use crate::config::InvalidConfig;

/// Exit status 0 or 1.
#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Yes,
    No,
    /// Another process has found the config file unusable, and its words have been shown.
    BadFile,
}

impl From<bool> for Answer {
    fn from(yes: bool) -> Self {
        if yes { Self::Yes } else { Self::No }
    }
}

/// Flags that parse and make no sense: exit status 2, as for an unusable file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

/// An error's message for standard error, and its exit status.
pub fn explain(error: &anyhow::Error) -> (String, u8) {
    match error.downcast_ref::<InvalidConfig>() {
        Some(invalid) => (invalid.illustrated(), 2),
        None if error.is::<UsageError>() => (format!("error: {error:#}"), 2),
        None => (format!("error: {error:#}"), 1),
    }
}
