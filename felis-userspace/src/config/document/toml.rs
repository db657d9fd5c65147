//! TOML into the tree.

use std::{borrow::Cow, ops::Range};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};
use toml_parser::{Source, lexer::TokenKind};

use super::{
    placeholder,
    tree::{Entry, Kind, Malformed, Node, Size},
};
use crate::config::limits;

pub fn parse<T>(
    source: &str,
    before: Size,
    read: impl FnOnce(Node, Size) -> T,
) -> Result<T, Malformed> {
    let Survey { bare, values } = survey(source, before.values)?;

    // A placeholder without quotes is not TOML, but pathosd takes it. A string of the same length
    // stands in for it.
    let mut text = Cow::Borrowed(source);
    for range in bare {
        let blank = format!("'{}'", " ".repeat(range.len() - 2));
        text.to_mut().replace_range(range, &blank);
    }

    let root = DeTable::parse(&text)
        .map_err(|error| Malformed::new(error.span().unwrap_or_default(), error.message()))?;
    let root = Spanned::new(0..0, DeValue::Table(root.into_inner()));
    // Copied and then freed in one go. Freed bit by bit, it would leave holes all over the heap, and
    // a large configuration that is built in them takes more memory and is slower to go through.
    let tree = convert(&root, source, 0)?;
    drop(root);
    Ok(read(tree, Size { values, ..before }))
}

struct Survey {
    /// Where placeholders stand without quotes.
    bare: Vec<Range<usize>>,

    /// How many values there are, with those of the files before.
    values: usize,
}

/// Refuses a file that is past a limit before the parser builds it, which takes many times its
/// size.
fn survey(source: &str, mut values: usize) -> Result<Survey, Malformed> {
    let mut bare = Vec::new();

    let mut depth = 0_usize;
    let mut dots = 0;

    let mut prefixes = 0;
    let mut vips = 0;
    let mut word = "";
    let mut in_prefixes = false;
    // The items so far in each open bracket.
    let mut items = [0_usize; limits::DEPTH + 2];
    for token in Source::new(source).lex() {
        let range = token.span().start()..token.span().end();
        match token.kind() {
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                depth += 1;
                values += 1;
                items[depth] = 0;
            }
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => {
                vips += usize::from(depth == 2 && word == "vips");
                depth = depth.saturating_sub(1);
                in_prefixes = false;
                word = "";
            }
            TokenKind::Dot => dots += 1,
            TokenKind::Equals => {
                in_prefixes = matches!(word, "prefix" | "prefixes");
                dots = 0;
            }
            TokenKind::Comma => {
                items[depth] += 1;
                dots = 0;
            }
            TokenKind::Newline => {
                in_prefixes &= depth > 0;
                dots = 0;
            }
            TokenKind::Atom => {
                word = source.get(range.clone()).unwrap_or_default();
                values += 1;
                if let Some((_, length)) = source.get(range.start..).and_then(placeholder::at_start)
                {
                    bare.push(range.start..range.start + length);
                }
            }
            TokenKind::Whitespace | TokenKind::Comment | TokenKind::Eof => {}
            _string => {
                word = "";
                values += 1;
                prefixes += usize::from(in_prefixes);
            }
        }
        let past = [
            (depth + dots > limits::DEPTH, limits::TOO_DEEP),
            (
                prefixes.max(vips) > limits::PREFIXES,
                limits::TOO_MANY_PREFIXES,
            ),
            (items[depth] > limits::PREFIXES, limits::LIST_TOO_LONG),
            (values > limits::VALUES, limits::TOO_MANY_VALUES),
        ];
        if let Some((_, message)) = past.iter().find(|(is_past, _)| *is_past) {
            return Err(Malformed::new(range, *message));
        }
    }
    Ok(Survey { bare, values })
}

fn convert<'a>(
    value: &Spanned<DeValue<'a>>,
    source: &'a str,
    depth: usize,
) -> Result<Node<'a>, Malformed> {
    let span = value.span();
    if depth > limits::DEPTH {
        return Err(Malformed::new(span, limits::TOO_DEEP));
    }
    let written = source.get(span.clone()).unwrap_or_default();
    let kind = match value.get_ref() {
        DeValue::String(text) if !written.starts_with('%') => Kind::Text(text.clone()),
        DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix()) {
            Ok(number) => Kind::Text(number.to_string().into()),
            Err(_) => Kind::Text(written.into()),
        },
        DeValue::Array(items) => Kind::List(
            items
                .iter()
                .map(|item| convert(item, source, depth + 1))
                .collect::<Result<_, _>>()?,
        ),
        DeValue::Table(table) if table.len() > limits::KEYS_PER_TABLE => {
            return Err(Malformed::new(span, limits::TOO_MANY_KEYS));
        }
        DeValue::Table(table) => {
            let entries = table.iter().map(|(key, value)| {
                let key = Node {
                    span: key.span().into(),
                    kind: Kind::Text(key.get_ref().clone()),
                };
                Ok(Entry {
                    key,
                    value: convert(value, source, depth + 1)?,
                })
            });
            Kind::Table(entries.collect::<Result<_, _>>()?)
        }
        // As written, so that the dotted ASN 1.10 is not the number 1.1.
        _ => Kind::Text(written.into()),
    };

    Ok(Node {
        span: span.into(),
        kind,
    })
}
