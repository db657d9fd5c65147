//! The tree of text that every format is parsed into.

use std::{borrow::Cow, ops::Range, rc::Rc};

/// Byte offsets into the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

/// The file is not in its format, or is past a limit.
pub struct Malformed {
    pub span: Span,
    pub message: String,
}

impl Malformed {
    pub(super) fn new(span: impl Into<Span>, message: impl Into<String>) -> Self {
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
    /// Any scalar. The key decides what it means, so `65001:100` or `no` is never taken for
    /// something else.
    Text(Cow<'a, str>),
    List(Rc<[Node<'a>]>),
    Table(Rc<[Entry<'a>]>),
}

#[derive(Clone)]
pub struct Entry<'a> {
    pub key: Node<'a>,
    pub value: Node<'a>,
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
        let entry = entries.iter().find(|entry| entry.key.raw() == Some(key))?;
        Some(&entry.value)
    }

    pub fn is_empty(&self) -> bool {
        match &self.kind {
            Kind::Null => true,
            Kind::Table(entries) => entries.is_empty(),
            Kind::Text(_) | Kind::List(_) => false,
        }
    }

    pub fn vips(&self) -> &[Self] {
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

/// How much has been read, counting each use of a YAML alias in full. The limits hold for all files
/// together.
#[derive(Clone, Copy, Default)]
pub struct Size {
    pub values: usize,
    pub bytes: usize,
}
