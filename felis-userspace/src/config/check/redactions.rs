//! The secrets of a check, which a server or a command may repeat.

use std::{borrow::Cow, cmp::Reverse, fmt};

#[derive(Clone, Default)]
pub struct Redactions(Box<[String]>);

impl Redactions {
    /// The shortest secret that is hidden. A shorter value occurs by chance, and blanking it would
    /// only garble a detail.
    const MIN_SECRET_BYTES: usize = 4;

    pub(in crate::config) fn new(mut secrets: Vec<String>) -> Self {
        secrets.retain(|secret| secret.len() >= Self::MIN_SECRET_BYTES);
        // One secret may be part of another.
        secrets.sort_by_key(|secret| Reverse(secret.len()));
        secrets.dedup();
        Self(secrets.into())
    }

    pub fn blank<'a>(&self, mut text: Cow<'a, str>) -> Cow<'a, str> {
        for secret in &self.0 {
            if text.contains(secret) {
                text = text.replace(secret, "***").into();
            }
        }
        text
    }
}

/// How a value came into the file is no part of a check's meaning.
impl PartialEq for Redactions {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Redactions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}
