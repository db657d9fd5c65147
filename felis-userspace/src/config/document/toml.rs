//! TOML into the tree.

use std::{borrow::Cow, ops::Range};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};
use toml_parser::{Source, lexer::TokenKind};

use super::{
    pieces::{self, Cutter},
    placeholder,
    tree::{Entry, Kind, Malformed, Node, Size, Span},
};
use crate::config::limits;

pub fn parse<T>(
    source: &str,
    before: Size,
    read: impl FnOnce(Node, &Unparsed, Size) -> T,
) -> Result<T, Malformed> {
    let Survey {
        bare,
        pieces,
        values,
    } = survey(source, before.values)?;

    // A placeholder without quotes is not TOML, but pathosd takes it. A string of the same length
    // stands in for it.
    let mut text = Cow::Borrowed(source);
    for range in bare {
        let blank = format!("'{}'", " ".repeat(range.len() - 2));
        text.to_mut().replace_range(range, &blank);
    }

    let rest = pieces::without(&text, &pieces);
    let root = TextOffset { source, offset: 0 }.parse(&rest)?;
    let unparsed = Unparsed {
        source,
        text: &text,
        pieces,
    };
    Ok(read(root, &unparsed, Size { values, ..before }))
}

/// The pieces of a file that have been left for later.
#[derive(Default)]
pub struct Unparsed<'a> {
    source: &'a str,
    text: &'a str,
    pieces: Vec<Range<usize>>,
}

impl<'a> Unparsed<'a> {
    /// Hands over each item of the root's `vips` list, with the pieces parsed in their places.
    pub fn each_vip(&self, root: &Node, mut visit: impl FnMut(&Node)) -> Result<(), Malformed> {
        for listed in root.vips() {
            let Some(piece) = self.parse_at(listed.span)? else {
                visit(listed);
                continue;
            };
            for vip in piece.vips() {
                visit(vip);
            }
        }
        Ok(())
    }

    /// The piece that starts with this header, if one does.
    fn parse_at(&self, header: Span) -> Result<Option<Node<'a>>, Malformed> {
        let found = self
            .pieces
            .binary_search_by_key(&header.range().start, |piece| piece.start);
        let Ok(piece) = found.map(|at| self.pieces[at].clone()) else {
            return Ok(None);
        };
        TextOffset {
            source: self.source,
            offset: piece.start,
        }
        .parse(&self.text[piece])
        .map(Some)
    }
}

struct Survey {
    /// Where placeholders stand without quotes.
    bare: Vec<Range<usize>>,
    pieces: Vec<Range<usize>>,
    /// With those of the files before.
    values: usize,
}

/// Refuses a file that is past a limit before the parser builds it, which takes many times its
/// size.
fn survey(source: &str, mut values: usize) -> Result<Survey, Malformed> {
    let mut bare = Vec::new();
    let mut cutter = Cutter::default();
    let mut starts_line = true;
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
        if token.kind() == TokenKind::LeftSquareBracket && starts_line && depth == 0 {
            cutter.header(source, range.start);
        }
        starts_line = token.kind() == TokenKind::Newline
            || starts_line && token.kind() == TokenKind::Whitespace;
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
            (items[depth] > limits::PREFIXES, limits::TOO_LONG_A_LIST),
            (values > limits::VALUES, limits::TOO_MANY_VALUES),
        ];
        if let Some((_, message)) = past.iter().find(|(is_past, _)| *is_past) {
            return Err(Malformed::new(range, *message));
        }
    }
    Ok(Survey {
        bare,
        pieces: cutter.finish(source),
        values,
    })
}

/// Where in the file the text that is being parsed starts.
#[derive(Clone, Copy)]
struct TextOffset<'a> {
    source: &'a str,
    offset: usize,
}

impl<'a> TextOffset<'a> {
    fn place(self, span: Range<usize>) -> Range<usize> {
        self.offset + span.start..self.offset + span.end
    }

    fn parse(self, text: &'a str) -> Result<Node<'a>, Malformed> {
        let malformed = |error: toml::de::Error| {
            Malformed::new(
                self.place(error.span().unwrap_or_default()),
                error.message(),
            )
        };
        let root = DeTable::parse(text).map_err(malformed)?;
        self.convert(Spanned::new(0..0, DeValue::Table(root.into_inner())), 0)
    }

    fn convert(self, value: Spanned<DeValue<'a>>, depth: usize) -> Result<Node<'a>, Malformed> {
        let span = self.place(value.span());
        if depth > limits::DEPTH {
            return Err(Malformed::new(span, limits::TOO_DEEP));
        }
        let written = self.source.get(span.clone()).unwrap_or_default();
        let kind = match value.into_inner() {
            DeValue::String(text) if !written.starts_with('%') => Kind::Text(text),
            DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix())
            {
                Ok(number) => Kind::Text(number.to_string().into()),
                Err(_) => Kind::Text(written.into()),
            },
            DeValue::Array(items) => Kind::List(
                items
                    .into_iter()
                    .map(|item| self.convert(item, depth + 1))
                    .collect::<Result<_, _>>()?,
            ),
            DeValue::Table(table) if table.len() > limits::KEYS_IN_A_TABLE => {
                return Err(Malformed::new(span, limits::TOO_MANY_KEYS));
            }
            DeValue::Table(table) => {
                let entries = table.into_iter().map(|(key, value)| {
                    let key = Node {
                        span: self.place(key.span()).into(),
                        kind: Kind::Text(key.into_inner()),
                    };
                    Ok(Entry {
                        key,
                        value: self.convert(value, depth + 1)?,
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
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every key and value, with where it starts.
    fn outline(node: &Node) -> String {
        let inside: String = match &node.kind {
            Kind::Null => String::new(),
            Kind::Text(text) => text.to_string(),
            Kind::List(items) => items.iter().map(outline).collect(),
            Kind::Table(entries) => entries
                .iter()
                .map(|entry| outline(&entry.key) + &outline(&entry.value))
                .collect(),
        };
        format!("{}({inside})", node.span.start)
    }

    #[test]
    fn a_file_means_the_same_in_pieces_as_whole() {
        let filler = format!("# {}", "é".repeat(9000));
        let headers = [
            "[[vips]]",
            "  [[vips]] # a",
            "[[ vips ]]",
            "[vips.check]",
            "[[vips.checks]]",
            "[[bgp.neighbors]]",
        ];
        let odd = [
            "[vips]",
            "[[vips]] x",
            "vips = []",
            "a = '''\n[[vips]]\n'''",
            "b = [\n[[1]],\n]",
            "c = {",
            "d = 1",
            &filler,
        ];
        let mut valid = 0;
        let mut in_pieces = 0;
        for seed in 0..2000 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let count = random.usize(..14);
            let end = if random.bool() { "\n" } else { "\r\n" };
            let lines = (0..count).map(|_| match random.u8(..6) {
                0 | 1 => headers[0],
                2..5 => random.choice(headers).unwrap(),
                _ => random.choice(odd).unwrap(),
            });
            let source = lines.collect::<Vec<_>>().join(end);

            let whole = TextOffset {
                source: &source,
                offset: 0,
            }
            .parse(&source);
            let whole = whole
                .ok()
                .map(|root| root.vips().iter().map(outline).collect::<Vec<_>>());
            let mut vips = Vec::new();
            let read = parse(&source, Size::default(), |root, unparsed, _| {
                in_pieces += usize::from(!unparsed.pieces.is_empty());
                unparsed.each_vip(&root, |vip| vips.push(outline(vip)))
            });
            assert_eq!(read.flatten().ok().map(|()| vips), whole, "seed {seed}");
            valid += usize::from(whole.is_some());
        }
        assert!(
            valid > 500 && in_pieces > 500,
            "{valid} were valid, and {in_pieces} had pieces"
        );
    }
}
