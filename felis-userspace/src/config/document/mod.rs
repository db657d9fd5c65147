//! A file as a tree of text that remembers where everything stood. Past here, TOML and YAML are the same.

mod pieces;
pub mod placeholder;
mod toml;
mod yaml;

use std::{borrow::Cow, ops::Range, path::Path, rc::Rc};

use super::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Toml,
    Yaml,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "toml" => Some(Self::Toml),
            "yaml" | "yml" => Some(Self::Yaml),
            _ => None,
        }
    }

    /// Hands the tree to `read`. The tree borrows from a copy of `source` that lives only that long.
    pub(super) fn parse<T>(
        self,
        source: &str,
        read: impl FnOnce(&Document) -> T,
    ) -> Result<T, Malformed> {
        match self {
            Self::Toml => toml::parse(source, read),
            Self::Yaml => yaml::parse(source, |root| {
                read(&Document {
                    root,
                    unparsed: toml::Unparsed::default(),
                })
            }),
        }
    }
}

pub(super) struct Document<'a> {
    /// Some tables of its `vips` list may only hold the place of others: use `each_vip`.
    pub root: Node<'a>,
    unparsed: toml::Unparsed<'a>,
}

impl Document<'_> {
    /// Hands over each item of the `vips` list, in order.
    pub fn each_vip(&self, mut visit: impl FnMut(&Node)) -> Result<(), Malformed> {
        for listed in self.root.vips() {
            match self.unparsed.parse_at(listed.span)? {
                Some(piece) => piece.vips().iter().for_each(&mut visit),
                None => visit(listed),
            }
        }
        Ok(())
    }
}

/// The text of a file as editors save it: UTF-8 with or without a BOM, or UTF-16 with one.
pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let text = char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit))
            .collect::<Result<String, _>>();
        text.map(Cow::Owned)
            .map_err(|_| "the file is not valid UTF-16; save it as UTF-8".to_owned())
    };
    match bytes {
        _ if bytes.len() > limits::FILE_BYTES => Err(limits::TOO_LARGE.into()),
        [0xff, 0xfe, text @ ..] => utf16(text, u16::from_le_bytes),
        [0xfe, 0xff, text @ ..] => utf16(text, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => {
            str::from_utf8(text).map(Cow::Borrowed).map_err(|error| {
                let line = text[..error.valid_up_to()]
                    .split(|byte| *byte == b'\n')
                    .count();
                format!("line {line} is not UTF-8; save the file as UTF-8")
            })
        }
    }
}

/// Byte offsets into the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

impl From<Range<usize>> for Span {
    fn from(range: Range<usize>) -> Self {
        let offset = |offset| u32::try_from(offset).unwrap_or(u32::MAX);
        Self {
            start: offset(range.start),
            end: offset(range.end),
        }
    }
}

/// The file is not TOML or YAML, or is too much of it.
pub(super) struct Malformed {
    pub span: Span,
    pub message: String,
}

impl Malformed {
    fn new(span: impl Into<Span>, message: impl Into<String>) -> Self {
        Self {
            span: span.into(),
            message: message.into(),
        }
    }
}

#[derive(Clone)]
pub struct Node<'a> {
    pub span: Span,
    pub kind: Kind<'a>,
}

#[derive(Clone)]
pub enum Kind<'a> {
    Null,
    /// Any scalar. The key decides what it means, so `65001:100` or `no` is never taken for something else.
    Text(Cow<'a, str>),
    List(Rc<[Node<'a>]>),
    Table(Rc<[(Node<'a>, Node<'a>)]>),
}

impl Node<'_> {
    /// The text as it stands in the file, placeholders and all.
    pub fn raw(&self) -> Option<&str> {
        match &self.kind {
            Kind::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Kind::Table(entries) = &self.kind else {
            return None;
        };
        entries
            .iter()
            .find(|(name, _)| name.raw() == Some(key))
            .map(|(_, value)| value)
    }

    fn vips(&self) -> &[Self] {
        if let Some(Kind::List(items)) = self.get("vips").map(|list| &list.kind) {
            items
        } else {
            &[]
        }
    }

    pub fn describe(&self) -> &'static str {
        match self.kind {
            Kind::Null => "nothing",
            Kind::Text(_) => "a single value",
            Kind::List(_) => "a list",
            Kind::Table(_) => "a table",
        }
    }
}
