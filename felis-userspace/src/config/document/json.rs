//! JSON into the tree. `serde_json` gives each value as a slice of the text, which says where it
//! stood.

use std::{collections::HashSet, fmt};

use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::tree::{Entry, Kind, Malformed, Node, Size, Span};
use crate::config::limits;

pub fn parse<T>(
    source: &str,
    before: Size,
    read: impl FnOnce(Node, Size) -> T,
) -> Result<T, Malformed> {
    let text = if source.trim().is_empty() {
        None
    } else {
        Some(source)
    };
    let mut converter = Converter {
        source,
        size: before,
    };
    let root = match text.map(serde_json::from_str) {
        None => Node {
            span: Span::default(),
            kind: Kind::Null,
        },
        Some(Ok(value)) => converter.convert(value, 0)?,
        Some(Err(error)) => {
            let line_start: usize = source
                .split_inclusive('\n')
                .take(error.line().saturating_sub(1))
                .map(str::len)
                .sum();
            let offset = line_start + error.column().saturating_sub(1);
            return Err(Malformed::new(offset..offset, without_position(&error)));
        }
    };
    Ok(read(root, converter.size))
}

fn without_position(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message
        .split(" at line ")
        .next()
        .unwrap_or_default()
        .to_owned()
}

struct Converter<'a> {
    source: &'a str,
    size: Size,
}

impl<'a> Converter<'a> {
    fn convert(&mut self, value: &'a RawValue, depth: usize) -> Result<Node<'a>, Malformed> {
        let text = value.get();
        let start = text.as_ptr().addr() - self.source.as_ptr().addr();
        let is_collection = text.starts_with(['[', '{']);
        let span = Span::from(start..start + if is_collection { 1 } else { text.len() });
        let malformed = |error| Malformed::new(span, without_position(&error));

        self.size.values += 1;
        if self.size.values > limits::VALUES {
            return Err(Malformed::new(span, limits::TOO_MANY_VALUES));
        } else if depth > limits::DEPTH {
            return Err(Malformed::new(span, limits::TOO_DEEP));
        }

        let kind = if is_collection {
            let children = value.deserialize_any(Children).map_err(malformed)?;
            let children = children
                .into_iter()
                .map(|child| self.convert(child, depth + 1));
            let children = children.collect::<Result<Vec<_>, _>>()?;
            if text.starts_with('[') {
                Kind::List(children.into())
            } else {
                table(children)?
            }
        } else if text.starts_with('"') {
            Kind::Text(serde_json::from_str(text).map_err(malformed)?)
        } else if text == "null" {
            Kind::Null
        } else {
            Kind::Text(text.into())
        };
        Ok(Node { span, kind })
    }
}

fn table(keys_and_values: Vec<Node<'_>>) -> Result<Kind<'_>, Malformed> {
    let mut seen = HashSet::new();
    if let Some(key) = keys_and_values
        .iter()
        .step_by(2)
        .find(|key| !seen.insert(key.raw()))
    {
        return Err(Malformed::new(key.span, "duplicate key"));
    }
    let mut nodes = keys_and_values.into_iter();
    let entries = std::iter::from_fn(|| {
        Some(Entry {
            key: nodes.next()?,
            value: nodes.next()?,
        })
    });
    Ok(Kind::Table(entries.collect()))
}

/// Collects a list's items, or an object's keys and values in turn, and stops at the limit.
struct Children;

impl<'a> Visitor<'a> for Children {
    type Value = Vec<&'a RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            if items.len() == limits::PREFIXES {
                return Err(de::Error::custom(limits::LIST_TOO_LONG));
            }
            items.push(item);
        }
        Ok(items)
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some((key, value)) = object.next_entry()? {
            if items.len() == 2 * limits::KEYS_PER_TABLE {
                return Err(de::Error::custom(limits::TOO_MANY_KEYS));
            }
            items.extend::<[&RawValue; 2]>([key, value]);
        }
        Ok(items)
    }
}
