//! The plain values of a file, as people type them.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc};

use serde_json::{Value as Json, json};

use super::{
    document::{Kind, Node, Span},
    limits,
    pattern::Pattern,
    reader::{Reader, Value},
};
use crate::text;

/// A value that is one piece of text. An error must not quote that text, which may have come from a
/// placeholder.
pub(super) trait Scalar: Sized {
    const SECRET: bool = false;
    /// Whether it is free text, to which the spaces around it belong.
    const VERBATIM: bool = false;
    /// Whether 0 asks for the default, as it does in pathosd.
    const ZERO_IS_UNSET: bool = false;

    fn parse(text: &str) -> Result<Self, String>;

    fn schema() -> Json {
        json!({ "type": "string" })
    }
}

impl<T: Scalar> Value for T {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        if T::SECRET {
            reader.hide(node);
        }
        let text = if T::VERBATIM {
            reader.free_text(node)?
        } else {
            reader.text(node)?
        };
        let parsed = T::parse(if T::VERBATIM { &text } else { text.trim() });
        reader.accept(node.span, parsed)
    }

    fn schema() -> Json {
        let mut schema = <T as Scalar>::schema();
        if T::SECRET {
            schema["writeOnly"] = json!(true);
        }
        schema
    }

    fn is_unset(text: &str) -> bool {
        text.is_empty() || T::ZERO_IS_UNSET && text == "0"
    }
}

/// Whether two words differ only in letter case, hyphens and underscores.
pub(super) fn same_word(a: &str, b: &str) -> bool {
    fn letters(word: &str) -> impl Iterator<Item = u8> {
        word.bytes()
            .filter(|c| !b"-_".contains(c))
            .map(|c| c.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

/// A value with its place, for an error that only shows beside other values.
#[derive(Clone)]
pub(super) struct At<T> {
    pub value: T,
    pub span: Span,
}

impl<T: Value> Value for At<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Some(Self {
            value: T::read(node, reader)?,
            span: node.span,
        })
    }

    fn schema() -> Json {
        T::schema()
    }
}

/// A list. Items that are wrong are reported and left out. A single value is a list of one.
impl<T: Value> Value for Vec<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let items = match &node.kind {
            Kind::List(items) => items,
            Kind::Text(_) => std::slice::from_ref(node),
            _ => {
                return reader.mismatch(
                    node,
                    "a list (in TOML, `[[name]]` starts each table of a list)",
                );
            }
        };
        let list: Self = items
            .iter()
            .filter_map(|item| T::read(item, reader))
            .collect();
        (items.is_empty() || !list.is_empty()).then_some(list)
    }

    fn schema() -> Json {
        let item = T::schema();
        let is_only_table = item["type"] == json!(["object", "null"]);
        let types = if is_only_table {
            json!("array")
        } else {
            json!(["array", "string", "integer"])
        };
        json!({ "type": types, "items": item })
    }
}

impl<T: Value> Value for BTreeMap<String, At<T>> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        reader.hide(node);
        let mut map = Self::new();
        for entry in reader.entries(node)? {
            if let Some(name) = reader.text(&entry.key)
                && let Some(value) = T::read(&entry.value, reader)
            {
                map.insert(
                    name.into_owned(),
                    At {
                        value,
                        span: entry.key.span,
                    },
                );
            }
        }
        Some(map)
    }

    fn schema() -> Json {
        json!({ "type": "object", "additionalProperties": T::schema(), "writeOnly": true })
    }
}

/// A table whose keys are names that the file gives elsewhere.
impl<T: Value> Value for BTreeMap<Name, At<T>> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut map = Self::new();
        for entry in reader.entries(node)? {
            if let Some(name) = Name::read(&entry.key, reader)
                && let Some(value) = T::read(&entry.value, reader)
            {
                map.insert(
                    name,
                    At {
                        value,
                        span: entry.key.span,
                    },
                );
            }
        }
        Some(map)
    }

    fn schema() -> Json {
        json!({ "type": ["object", "null"], "additionalProperties": T::schema() })
    }
}

impl Scalar for String {
    const VERBATIM: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }

    fn schema() -> Json {
        json!({ "type": ["string", "number", "boolean"] })
    }
}

impl Scalar for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains('\0') {
            Err("a path cannot hold a NUL".into())
        } else {
            Ok(text.into())
        }
    }
}

impl Scalar for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err("expected true or false".into()),
        }
    }

    fn schema() -> Json {
        json!({ "type": ["boolean", "string"] })
    }
}

/// A whole number from `MIN` to `MAX`, held as a `T`.
#[derive(Clone, Copy)]
pub(super) struct Number<T, const MIN: i64, const MAX: i64>(pub T);

impl<T: TryFrom<i64>, const MIN: i64, const MAX: i64> Scalar for Number<T, MIN, MAX> {
    fn parse(text: &str) -> Result<Self, String> {
        let digits = text.strip_suffix(".0").unwrap_or(text).replace('_', "");
        let number = digits
            .strip_prefix("0x")
            .map_or_else(|| digits.parse(), |hex| i64::from_str_radix(hex, 16));
        let number = number
            .ok()
            .filter(|number| (MIN..=MAX).contains(number))
            .and_then(|n| T::try_from(n).ok());
        number
            .map(Self)
            .ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}"))
    }

    fn schema() -> Json {
        json!({ "type": ["integer", "string"], "minimum": MIN, "maximum": MAX })
    }
}

pub(super) type Unsigned = Number<u32, 0, 0xffff_ffff>;

/// A number from 1 to `MAX`, where 0 asks for the default.
#[derive(Clone, Copy)]
pub(super) struct Positive<T, const MAX: i64>(pub T);

impl<T: TryFrom<i64>, const MAX: i64> Scalar for Positive<T, MAX> {
    const ZERO_IS_UNSET: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Number::<T, 1, MAX>::parse(text).map(|number| Self(number.0))
    }

    fn schema() -> Json {
        <Number<T, 0, MAX> as Scalar>::schema()
    }
}

pub(super) type Port = Positive<u16, 65535>;

/// What a VIP, check or neighbor is called: short, and safe to print.
pub type Name = Arc<str>;

impl Scalar for Name {
    fn parse(text: &str) -> Result<Self, String> {
        match text.len() {
            0 => Err("a name cannot be empty".into()),
            length if length > limits::NAME_BYTES => {
                Err("past the limit of 128 bytes for a name".into())
            }
            _ if text.contains(text::is_unprintable) => {
                Err("a name cannot hold control characters".into())
            }
            _ => Ok(text.into()),
        }
    }

    fn schema() -> Json {
        json!({ "type": ["string", "number"] })
    }
}

/// Text that is never shown.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub const fn new(text: String) -> Self {
        Self(text)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

impl Scalar for Secret {
    const SECRET: bool = true;
    const VERBATIM: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self(text.to_owned()))
    }

    fn schema() -> Json {
        <String as Scalar>::schema()
    }
}

impl Value for Pattern {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = reader.free_text(node)?;
        let compiled = reader.patterns.compile(&text);
        reader.accept(node.span, compiled)
    }

    fn schema() -> Json {
        json!({ "type": "string" })
    }
}

/// A section of pathosd's that felis accepts and does not act on.
pub(super) struct Ignored {
    pub enabled: Option<bool>,
}

impl Value for Ignored {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        reader.hide(node);
        reader.entries(node)?;
        Some(Self {
            enabled: node
                .get("enabled")
                .and_then(|value| bool::read(value, reader)),
        })
    }

    fn schema() -> Json {
        json!({ "type": ["object", "null"], "writeOnly": true })
    }
}
