//! TOML into the tree.

use std::{borrow::Cow, ops::Range};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};
use toml_parser::{Source, lexer::TokenKind};

use super::{Kind, Malformed, Node, placeholder};
use crate::config::limits;

pub fn parse<T>(source: &str, read: impl FnOnce(&Node) -> T) -> Result<T, Malformed> {
    let bare = survey(source)?;
    // A placeholder without quotes is not TOML, but pathosd takes it. A string of the same length stands in for it.
    let mut text = Cow::Borrowed(source);
    for range in bare {
        let blank = format!("'{}'", " ".repeat(range.len() - 2));
        text.to_mut().replace_range(range, &blank);
    }
    let root = DeTable::parse(&text).map_err(|e| Malformed::new(e.span().unwrap_or_default(), e.message()))?;
    let root = convert(Spanned::new(0..0, DeValue::Table(root.into_inner())), source, 0)?;
    Ok(read(&root))
}

/// Refuses a file that is past a limit before the parser builds it, which takes many times its size. Returns where
/// placeholders stand without quotes.
fn survey(source: &str) -> Result<Vec<Range<usize>>, Malformed> {
    let mut bare: Vec<Range<usize>> = Vec::new();
    let (mut depth, mut dots, mut values, mut prefixes, mut vips) = (0_usize, 0, 0, 0, 0);
    let (mut word, mut in_prefixes) = ("", false);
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
                (depth, in_prefixes, word) = (depth.saturating_sub(1), false, "");
            }
            TokenKind::Dot => dots += 1,
            TokenKind::Equals => (in_prefixes, dots) = (matches!(word, "prefix" | "prefixes"), 0),
            TokenKind::Comma => (items[depth], dots) = (items[depth] + 1, 0),
            TokenKind::Newline => (in_prefixes, dots) = (in_prefixes && depth > 0, 0),
            TokenKind::Atom => {
                word = source.get(range.clone()).unwrap_or_default();
                values += 1;
                let name = source.get(range.start..).and_then(placeholder::name_at);
                bare.extend(name.map(|name| range.start..range.start + name.len() + "%{}".len()));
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
            (prefixes.max(vips) > limits::PREFIXES, limits::TOO_MANY_PREFIXES),
            (items[depth] > limits::PREFIXES, limits::TOO_LONG_A_LIST),
            (values > limits::VALUES, limits::TOO_MANY_VALUES),
        ];
        if let Some((_, message)) = past.iter().find(|(is_past, _)| *is_past) {
            return Err(Malformed::new(range, *message));
        }
    }
    Ok(bare)
}

fn convert<'a>(value: Spanned<DeValue<'a>>, source: &'a str, depth: usize) -> Result<Node<'a>, Malformed> {
    let span = value.span();
    if depth > limits::DEPTH {
        return Err(Malformed::new(span, limits::TOO_DEEP));
    }
    let written = source.get(span.clone()).unwrap_or_default();
    let kind = match value.into_inner() {
        DeValue::String(text) if !written.starts_with('%') => Kind::Text(text),
        DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix()) {
            Ok(number) => Kind::Text(number.to_string().into()),
            Err(_) => Kind::Text(written.into()),
        },
        DeValue::Array(items) => {
            Kind::List(items.into_iter().map(|item| convert(item, source, depth + 1)).collect::<Result<_, _>>()?)
        }
        DeValue::Table(table) if table.len() > limits::KEYS_IN_A_TABLE => {
            return Err(Malformed::new(span, limits::TOO_MANY_KEYS));
        }
        DeValue::Table(table) => {
            let entries = table.into_iter().map(|(key, value)| {
                let key = Node { span: key.span().into(), kind: Kind::Text(key.into_inner()) };
                Ok((key, convert(value, source, depth + 1)?))
            });
            Kind::Table(entries.collect::<Result<_, _>>()?)
        }
        // As written, so that the dotted ASN 1.10 is not the number 1.1.
        _ => Kind::Text(written.into()),
    };
    Ok(Node { span: span.into(), kind })
}
