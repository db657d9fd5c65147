//! From bytes to text, and from text to a tree.

use std::{borrow::Cow, path::Path};

use serde::{Deserialize, Serialize};

use super::{
    json, toml,
    tree::{Malformed, Node, Size},
    yaml,
};

/// The text of a file as editors save it: UTF-8 with or without a BOM, or UTF-16 with one.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let before = text
            .split(char::REPLACEMENT_CHARACTER)
            .next()
            .unwrap_or_default();
        let line = before.split('\n').count();
        return Err(format!(
            "line {line} is not {}; save the file as UTF-8",
            encoding.name()
        ));
    }
    Ok(text)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Toml,
    #[value(alias = "yml")]
    Yaml,
    Json,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        clap::ValueEnum::from_str(path.extension()?.to_str()?, true).ok()
    }

    /// Parses `source`, and hands the tree to `read`. The tree borrows from a copy of `source` that
    /// lives only that long. `before` is the size of the files that have been read so far.
    pub(in crate::config) fn parse<T>(
        self,
        source: &str,
        before: Size,
        read: impl FnOnce(&Document) -> T,
    ) -> Result<T, Malformed> {
        let finish = |root: Node, size: Size| {
            let bytes = size.bytes.max(before.bytes + source.len());
            read(&Document {
                root,
                size: Size { bytes, ..size },
                is_zero_length: source.is_empty(),
            })
        };
        match self {
            Self::Toml => toml::parse(source, before, finish),
            Self::Yaml => yaml::parse(source, before, finish),
            Self::Json => json::parse(source, before, finish),
        }
    }
}

pub(in crate::config) struct Document<'a> {
    pub root: Node<'a>,

    /// The size of this file and those before it.
    pub size: Size,
    pub is_zero_length: bool,
}
