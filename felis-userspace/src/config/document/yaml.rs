//! YAML into the tree, with anchors and merge keys resolved.

use std::{borrow::Cow, collections::HashMap};

use granit_parser::{Event, Parser, ScalarStyle};

use super::{
    placeholder::{self, Placeholder},
    tree::{Entry, Kind, Malformed, Node, Size, Span},
};
use crate::config::limits;

/// A plain scalar cannot start with `%` or, inside brackets, hold braces; yet pathosd takes a
/// placeholder anywhere. While the file is parsed these, of the same length, stand in for `%{` or
/// `%%{`, and for `}`.
const OPEN: &str = "\u{7fe}";
const ESCAPED_OPEN: &str = "\u{e000}";
const CLOSE: &str = "~";
/// A path may hold a `~`. This is a byte longer, so it stands in for the colon of `file:` too.
const CLOSE_FILE: &str = "\u{7fd}";

pub fn parse<T>(
    source: &str,
    before: Size,
    read: impl FnOnce(Node, Size) -> T,
) -> Result<T, Malformed> {
    let text = disguise(source);
    let mut builder = TreeBuilder {
        disguised: matches!(text, Cow::Owned(_)),
        size: before,
        ..TreeBuilder::default()
    };
    for event in Parser::new_from_str(&text) {
        let (event, span) = event.map_err(|error| {
            let at = error.marker().byte_offset().unwrap_or_default();
            let message = error.info();
            // The scanner looks ahead, and so meets its own, wider limit before the builder meets
            // ours.
            let too_deep = message.contains("recursion limit") || message.contains("nesting limit");
            Malformed::new(
                at..at,
                if too_deep {
                    limits::TOO_DEEP.to_owned()
                } else {
                    message
                },
            )
        })?;
        let span = Span::from(span.byte_range().unwrap_or_default());
        builder.event(event, span)?;
    }

    let empty = Node {
        span: Span::default(),
        kind: Kind::Null,
    };
    Ok(read(builder.root.unwrap_or(empty), builder.size))
}

fn disguise(source: &str) -> Cow<'_, str> {
    let has_stand_ins = || {
        [OPEN, ESCAPED_OPEN, CLOSE_FILE]
            .iter()
            .any(|stand_in| source.contains(stand_in))
    };
    if !source.contains("%{") || has_stand_ins() {
        return Cow::Borrowed(source);
    }

    let mut text = String::with_capacity(source.len());
    let mut copied = 0;
    for (at, _) in source.match_indices("%{") {
        let (inside, length) = match placeholder::any_at_start(&source[at..]) {
            None | Some((Placeholder::File("") | Placeholder::Secret(""), _)) => continue,
            Some((Placeholder::Variable(name), length)) => (["", name, CLOSE], length),
            Some((Placeholder::File(path), length)) => (["file", path, CLOSE_FILE], length),
            Some((Placeholder::Secret(key), length)) => (["secret", key, CLOSE_FILE], length),
        };
        let before = &source[copied..at];
        match before.strip_suffix('%') {
            Some(before) => text.extend([before, ESCAPED_OPEN]),
            None => text.extend([before, OPEN]),
        }
        text.extend(inside);
        copied = at + length;
    }
    Cow::Owned(text + &source[copied..])
}

fn undisguise(disguised: &str) -> String {
    let disguised = disguised.replace(ESCAPED_OPEN, &format!("%{OPEN}"));
    let mut parts = disguised.split(OPEN);
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let after = |kind| part.strip_prefix(kind)?.split_once(CLOSE_FILE);
        if let Some((path, rest)) = after("file") {
            text.extend([placeholder::FILE_OPENING, path, "}", rest]);
        } else if let Some((key, rest)) = after("secret") {
            text.extend([placeholder::SECRET_OPENING, key, "}", rest]);
        } else {
            text.extend(["%{", &part.replacen(CLOSE, "}", 1)]);
        }
    }
    text
}

/// A node that aliases may refer to.
#[derive(Clone)]
struct Anchored<'a> {
    node: Node<'a>,
    size: Size,
    depth: usize,
}

/// A list or a table whose end is yet to come.
struct OpenCollection<'a> {
    span: Span,
    anchor: usize,
    size_before: Size,
    depth_below: usize,
    items: Vec<Node<'a>>,
}

#[derive(Default)]
struct TreeBuilder<'a> {
    disguised: bool,
    open: Vec<OpenCollection<'a>>,
    anchors: HashMap<usize, Anchored<'a>>,
    size: Size,
    root: Option<Node<'a>>,
}

impl<'a> TreeBuilder<'a> {
    fn event(&mut self, event: Event<'a>, span: Span) -> Result<(), Malformed> {
        match event {
            Event::Scalar {
                value,
                style,
                anchor_id,
                ..
            } => {
                let size_before = self.size;
                self.grow(
                    Size {
                        values: 1,
                        bytes: value.len(),
                    },
                    span,
                    limits::TOO_MANY_VALUES,
                )?;
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let kind = if is_plain && matches!(&*value, "" | "~" | "null" | "Null" | "NULL") {
                    Kind::Null
                } else if self.disguised && !value.is_ascii() {
                    Kind::Text(undisguise(&value).into())
                } else {
                    Kind::Text(value)
                };
                self.add(Node { span, kind }, anchor_id, size_before, 0)
            }
            Event::Alias { anchor_id, .. } => {
                let anchored = self.anchors.get(&anchor_id).cloned();
                let Anchored { node, size, depth } = anchored
                    .ok_or_else(|| Malformed::new(span, "an alias inside its own anchor"))?;
                self.grow(
                    size,
                    span,
                    "past the limit on alias expansion: 4,000,000 keys and values, or 64 MiB",
                )?;
                self.add(node, 0, self.size, depth)
            }
            Event::SequenceStart {
                anchor_id: anchor, ..
            }
            | Event::MappingStart {
                anchor_id: anchor, ..
            } => {
                if self.open.len() > limits::DEPTH {
                    return Err(Malformed::new(span, limits::TOO_DEEP));
                }
                self.open.push(OpenCollection {
                    span,
                    anchor,
                    size_before: self.size,
                    depth_below: 0,
                    items: Vec::new(),
                });
                self.grow(
                    Size {
                        values: 1,
                        bytes: 0,
                    },
                    span,
                    limits::TOO_MANY_VALUES,
                )
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(open) = self.open.pop() else {
                    return Ok(());
                };
                let is_list = matches!(event, Event::SequenceEnd { .. });
                let kind = if is_list {
                    Kind::List(open.items.into())
                } else {
                    table(open.items, open.span)?
                };
                self.add(
                    Node {
                        span: open.span,
                        kind,
                    },
                    open.anchor,
                    open.size_before,
                    open.depth_below + 1,
                )
            }
            _ => Ok(()),
        }
    }

    fn grow(&mut self, by: Size, span: Span, excess: &str) -> Result<(), Malformed> {
        self.size = Size {
            values: self.size.values + by.values,
            bytes: self.size.bytes + by.bytes,
        };
        let fits = self.size.values <= limits::VALUES && self.size.bytes <= limits::FILE_BYTES;
        if fits {
            Ok(())
        } else {
            Err(Malformed::new(span, excess))
        }
    }

    fn add(
        &mut self,
        node: Node<'a>,
        anchor: usize,
        before: Size,
        depth: usize,
    ) -> Result<(), Malformed> {
        if self.open.len() + depth > limits::DEPTH + 1 {
            return Err(Malformed::new(node.span, limits::TOO_DEEP));
        }
        if anchor != 0 {
            let size = Size {
                values: self.size.values - before.values,
                bytes: self.size.bytes - before.bytes,
            };
            self.anchors.insert(
                anchor,
                Anchored {
                    node: node.clone(),
                    size,
                    depth,
                },
            );
        }

        match self.open.last_mut() {
            Some(parent) if parent.items.len() == limits::PREFIXES => {
                return Err(Malformed::new(node.span, limits::LIST_TOO_LONG));
            }
            Some(parent) => {
                parent.depth_below = parent.depth_below.max(depth);
                parent.items.push(node);
            }
            // A stray `---` makes an empty document, which says nothing.
            None if matches!(node.kind, Kind::Null) => {}
            None if self.root.is_some() => {
                return Err(Malformed::new(
                    node.span,
                    "a second YAML document; the file must be one",
                ));
            }
            None => self.root = Some(node),
        }
        Ok(())
    }
}

/// Pairs keys with values. A table's own keys win over merged ones, and earlier merges over later.
fn table(items: Vec<Node<'_>>, span: Span) -> Result<Kind<'_>, Malformed> {
    let mut entries: Vec<Entry> = Vec::with_capacity(items.len() / 2);
    let has = |entries: &[Entry], key: &Node| match entries.len() {
        limits::KEYS_PER_TABLE.. => Err(Malformed::new(span, limits::TOO_MANY_KEYS)),
        _ => Ok(entries.iter().any(|known| known.key.raw() == key.raw())),
    };
    let mut merges = Vec::new();
    let mut items = items.into_iter();
    while let (Some(key), Some(value)) = (items.next(), items.next()) {
        match (key.raw(), &value.kind) {
            (None, _) => return Err(Malformed::new(key.span, "a key must be text")),
            (Some("<<"), Kind::List(tables)) => merges.extend(tables.iter().cloned()),
            (Some("<<"), _) => merges.push(value),
            _ if has(&entries, &key)? => return Err(Malformed::new(key.span, "duplicate key")),
            _ => entries.push(Entry { key, value }),
        }
    }

    for merge in merges {
        let Kind::Table(inherited) = merge.kind else {
            return Err(Malformed::new(merge.span, "`<<` merges only tables"));
        };
        for entry in inherited.iter() {
            if !has(&entries, &entry.key)? {
                entries.push(entry.clone());
            }
        }
    }
    Ok(Kind::Table(entries.into()))
}
