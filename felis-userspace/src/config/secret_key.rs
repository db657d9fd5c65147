//! What `%{secret:NAME/KEY}` names.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

/// Each value, or why it cannot be had. A Secret that is yet to be read is absent.
pub type SecretValues = BTreeMap<SecretKey, Result<String, String>>;

/// `NAME/KEY`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SecretKey(String);

impl SecretKey {
    /// Parses `NAME/KEY`. The name goes into a URL, so nothing but a name may pass.
    pub fn parse(reference: &str) -> Result<Self, String> {
        let is_name = |name: &str| {
            (1..=253).contains(&name.len())
                && name != "."
                && name != ".."
                && name
                    .bytes()
                    .all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c))
        };
        match reference.trim().split_once('/') {
            Some((name, key)) if is_name(name) && is_name(key) => Ok(Self(format!("{name}/{key}"))),
            _ => {
                Err("expected `%{secret:NAME/KEY}`, a Secret of the Service's own namespace".into())
            }
        }
    }

    pub fn name_and_key(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }
}

impl fmt::Display for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, key) = self.name_and_key();
        write!(f, "the key {key} of the Secret {name}")
    }
}
