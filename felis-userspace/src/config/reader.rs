//! Reads the tree into types, and carries on past an error so that one reading finds them all.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use super::{
    Check, Config, Pattern, Route,
    document::{Kind, Node, Span, placeholder},
    limits,
};

/// What a reading needs from outside the file.
pub struct Context<'a> {
    pub environment: &'a dyn Fn(&str) -> Option<String>,
    /// What already runs. Whatever the file says again is shared with it, so that the daemon holds one copy.
    pub running: Option<&'a Config>,
    /// Tries a check's probe, so that one that cannot be built is an error with a line like any other.
    pub verify: &'a mut dyn FnMut(&Check) -> Result<(), Unbuildable>,
}

/// A probe cannot be built because of one of its keys.
#[derive(Debug, thiserror::Error)]
#[error("{key}: {reason}")]
pub struct Unbuildable {
    pub key: &'static str,
    pub reason: String,
}

/// A type that a file can spell.
pub(super) trait Value: Sized {
    /// `None` once an error has been reported.
    fn read(node: &Node, reader: &mut Reader) -> Option<Self>;

    /// The JSON Schema of what `read` takes.
    fn schema() -> serde_json::Value;

    /// Whether the node stands for no value at all. As in pathosd, an empty string does.
    fn is_unset(text: &str) -> bool {
        text.is_empty()
    }
}

pub(super) struct Reader<'a> {
    pub context: Context<'a>,
    pub errors: Vec<(Span, String)>,
    pub omitted: usize,
    pub warnings: Vec<(Span, String)>,
    pub hidden: Vec<Span>,
    missing: BTreeSet<String>,
    expanded_bytes: usize,
    // Thousands of VIPs tend to say the same few things, and share one copy of each.
    pub patterns: HashMap<String, Pattern>,
    pub files: HashMap<PathBuf, Arc<[u8]>>,
    pub routes: HashSet<Arc<Route>>,
}

impl<'a> Reader<'a> {
    const MOST_ERRORS: usize = 200;

    pub fn new(context: Context<'a>) -> Self {
        Self {
            context,
            errors: Vec::new(),
            omitted: 0,
            warnings: Vec::new(),
            hidden: Vec::new(),
            missing: BTreeSet::new(),
            expanded_bytes: 0,
            patterns: HashMap::new(),
            files: HashMap::new(),
            routes: HashSet::new(),
        }
    }

    pub fn error(&mut self, span: Span, message: impl Into<String>) {
        if self.errors.len() < Self::MOST_ERRORS {
            self.errors.push((span, message.into()));
        } else {
            self.omitted += 1;
        }
    }

    /// Reports an error in place of a value.
    pub fn refuse<T>(&mut self, span: Span, message: impl Into<String>) -> Option<T> {
        self.error(span, message);
        None
    }

    pub fn warn(&mut self, span: Span, message: impl Into<String>) {
        if self.warnings.len() < Self::MOST_ERRORS {
            self.warnings.push((span, message.into()));
        }
    }

    /// Keeps every value under `node` out of error messages.
    pub fn hide(&mut self, node: &Node) {
        match &node.kind {
            Kind::Null => {}
            Kind::Text(_) => self.hidden.push(node.span),
            Kind::List(items) => items.iter().for_each(|item| self.hide(item)),
            Kind::Table(entries) => entries.iter().for_each(|(_, value)| self.hide(value)),
        }
    }

    pub fn mismatch<T>(&mut self, node: &Node, expected: &str) -> Option<T> {
        self.hide(node);
        self.refuse(
            node.span,
            format!("expected {expected}, found {}", node.describe()),
        )
    }

    /// A scalar's text, with its placeholders expanded.
    pub fn text<'n>(&mut self, node: &'n Node) -> Option<Cow<'n, str>> {
        let Some(raw) = node.raw() else {
            return self.mismatch(node, "a single value");
        };
        let mut complete = true;
        let text = placeholder::expand(raw, |name| {
            let value = (self.context.environment)(name);
            self.expanded_bytes += value.as_ref().map_or(0, String::len);
            let value = value.filter(|_| self.expanded_bytes <= 2 * limits::FILE_BYTES);
            complete &= value.is_some();
            if self.expanded_bytes > 2 * limits::FILE_BYTES {
                self.error(node.span, "past the limit of 64 MiB from placeholders");
            } else if value.is_none() && self.missing.insert(name.to_owned()) {
                self.errors.push((
                    node.span,
                    format!("the environment variable {name} is not set"),
                ));
            }
            value.unwrap_or_default()
        });
        complete.then_some(text)
    }

    pub fn entries<'n, 's>(&mut self, node: &'n Node<'s>) -> Option<&'n [(Node<'s>, Node<'s>)]> {
        match &node.kind {
            Kind::Table(entries) => Some(entries),
            Kind::Null => Some(&[]),
            _ => self.mismatch(node, "a table"),
        }
    }

    pub fn unknown_key(&mut self, key: &Node, value: &Node, known: &[&str]) {
        // It may be a misspelt `auth_password`.
        self.hide(value);
        // And in YAML, `token:secret` without its space is all key.
        let whole = key.raw().unwrap_or_default();
        let name = whole.split([':', '=']).next().unwrap_or_default();
        if name != whole {
            self.hidden.push(key.span);
            return self.error(
                key.span,
                format!("`{}` needs a colon and a space after it", shortened(name)),
            );
        }
        if let Some(nearest) = nearest(name, known.iter().copied()) {
            self.error(
                key.span,
                format!(
                    "unknown key `{}`; the nearest known key is `{nearest}`",
                    shortened(name)
                ),
            );
        } else {
            self.error(
                key.span,
                format!("unknown key `{}`; this table takes none", shortened(name)),
            );
        }
    }
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(64)]
}

/// The candidate that is most like `name`.
pub(super) fn nearest<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let name = shortened(name).to_lowercase();
    let likeness = |candidate: &str| {
        strsim::normalized_damerau_levenshtein(&name, candidate)
            + strsim::sorensen_dice(&name, candidate)
    };
    candidates
        .into_iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// One key of a table, as the file has it.
pub(super) struct Key<T> {
    /// The value's place or, without one, the table's.
    pub span: Span,
    pub given: bool,
    /// `None` if it was not given, or was wrong.
    pub value: Option<T>,
}

impl<T> Key<T> {
    pub fn absent(span: Span) -> Self {
        Self {
            span,
            given: false,
            value: None,
        }
    }

    pub fn or(self, default: T) -> T {
        self.value.unwrap_or(default)
    }

    /// Whether an error has been reported for it, so that rules which involve it should hold their peace.
    pub fn is_wrong(&self) -> bool {
        self.given && self.value.is_none()
    }
}

impl Key<bool> {
    pub fn is_on(&self) -> bool {
        self.value == Some(true)
    }
}

impl<T: Value> Key<T> {
    pub fn read(key: &Node, node: &Node, reader: &mut Reader) -> Self {
        let span = if node.raw().is_some() {
            node.span
        } else {
            key.span
        };
        let unset = match node.kind {
            Kind::Null => true,
            Kind::Text(_) => reader.text(node).is_some_and(|text| T::is_unset(&text)),
            _ => false,
        };
        Self {
            span,
            given: !unset,
            value: if unset { None } else { T::read(node, reader) },
        }
    }

    /// The table, or an empty one in its absence. `None` if it was wrong.
    pub fn or_empty(self, reader: &mut Reader) -> Option<T> {
        if self.given {
            self.value
        } else {
            T::read(
                &Node {
                    span: self.span,
                    kind: Kind::Null,
                },
                reader,
            )
        }
    }
}
