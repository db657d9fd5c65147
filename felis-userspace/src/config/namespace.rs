//! Kubernetes namespaces.

use std::{collections::BTreeSet, fmt};

use super::{
    reader::{Key, Reader},
    value::Scalar,
};

/// A namespace's name, or `*`.
#[derive(Clone, Debug)]
pub struct Namespace(String);

#[derive(Clone, Debug, PartialEq)]
pub enum Namespaces {
    All,
    Only(BTreeSet<String>),
}

/// The namespace of a Service that is known as `NAMESPACE/NAME`.
pub fn namespace_of(service: &str) -> &str {
    service.split_once('/').unwrap_or_default().0
}

impl Scalar for Namespace {
    fn parse(text: &str) -> Result<Self, String> {
        let is_allowed = |c: u8| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-';
        if text == "*" || (1..64).contains(&text.len()) && text.bytes().all(is_allowed) {
            Ok(Self(text.into()))
        } else {
            Err("a namespace has up to 63 small letters, digits and hyphens; all is *".into())
        }
    }
}

impl std::str::FromStr for Namespace {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text.trim())
    }
}

impl Namespaces {
    pub(super) fn resolve(key: Key<Vec<Namespace>>, reader: &mut Reader) -> Option<Self> {
        let list = key.value?;
        if list.is_empty() {
            return reader.refuse(key.span, r#"`namespaces` is empty; all is ["*"]"#);
        }
        Some(Self::of(list))
    }

    pub fn of(list: Vec<Namespace>) -> Self {
        let names: BTreeSet<_> = list.into_iter().map(|name| name.0).collect();
        if names.contains("*") {
            Self::All
        } else {
            Self::Only(names)
        }
    }

    /// Whether a Service, known as `NAMESPACE/NAME`, is in one of these.
    pub fn has(&self, service: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.contains(namespace_of(service)),
        }
    }

    /// The namespace of each list to ask for. `None` is all namespaces.
    pub fn scopes(&self) -> Vec<Option<&str>> {
        match self {
            Self::All => vec![None],
            Self::Only(names) => names.iter().map(|name| Some(name.as_str())).collect(),
        }
    }
}

impl fmt::Display for Namespaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all namespaces"),
            Self::Only(names) => {
                let names: Vec<_> = names.iter().map(String::as_str).collect();
                let plural = if names.len() == 1 { "" } else { "s" };
                write!(f, "the namespace{plural} {}", names.join(", "))
            }
        }
    }
}
