//! What is wrong with a file, where, and how to show that without showing a secret.

use std::{
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
};

use super::document::Span;
use crate::text::{count, one_line};

/// One error or warning.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub file: PathBuf,
    pub message: String,
    pub place: Option<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub line: usize,
    pub column: usize,
    /// The line up to the offending text, and that text, with secrets blanked.
    pub before: String,
    pub offending: String,
}

impl Problem {
    /// The problem over several lines, with the offending text underlined.
    pub fn illustrated(&self) -> String {
        let Some(place) = self.place.as_ref().filter(|place| !place.is_blank()) else {
            return self.to_string();
        };
        let Place {
            line,
            column,
            before,
            offending,
        } = place;
        let gutter = " ".repeat(line.to_string().len());
        let indent = " ".repeat(before.chars().count());
        let marks = "^".repeat(offending.chars().count().max(1));
        let heading = format!("{}:{line}:{column}: {}", self.file.display(), self.message);
        format!("{heading}\n  {line} | {before}{offending}\n  {gutter} | {indent}{marks}")
    }
}

impl Place {
    fn is_blank(&self) -> bool {
        self.before.trim().is_empty() && self.offending.is_empty()
    }
}

/// The problem in one line.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        let Some(place) = &self.place else {
            return write!(f, ": {}", self.message);
        };
        write!(f, ":{}:{}: {}", place.line, place.column, self.message)?;
        if place.is_blank() {
            Ok(())
        } else {
            write!(
                f,
                " (at `{}{}`)",
                place.before.trim_start(),
                place.offending
            )
        }
    }
}

/// Why a file cannot be used: every error that could be found in one reading.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidConfig {
    pub errors: Vec<Problem>,
    /// How many more there were than anyone would read.
    pub omitted: usize,
}

impl InvalidConfig {
    pub(super) fn whole_file(file: &Path, message: impl Into<String>) -> Self {
        Self {
            errors: vec![Problem {
                file: file.to_owned(),
                message: message.into(),
                place: None,
            }],
            omitted: 0,
        }
    }

    pub fn illustrated(&self) -> String {
        let mut parts: Vec<_> = self
            .errors
            .iter()
            .map(|error| format!("error: {}", error.illustrated()))
            .collect();
        if self.omitted > 0 {
            parts.push(format!("and {}", count(self.omitted, "more error")));
        }
        parts.join("\n")
    }
}

impl fmt::Display for InvalidConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 5;
        let shown: Vec<_> = self
            .errors
            .iter()
            .take(SHOWN)
            .map(ToString::to_string)
            .collect();
        f.write_str(&shown.join("; "))?;
        match self.errors.len().saturating_sub(SHOWN) + self.omitted {
            0 => Ok(()),
            more => write!(f, "; and {}", count(more, "more error")),
        }
    }
}

impl std::error::Error for InvalidConfig {}

/// Turns spans into places.
pub(super) struct Excerpts<'a> {
    pub file: &'a Path,
    pub source: &'a str,
    /// Values that are, or may be, secret.
    pub hidden: &'a [Span],
}

impl Excerpts<'_> {
    pub fn problems(&self, mut found: Vec<(Span, String)>) -> Vec<Problem> {
        found.sort();
        found.dedup();
        let mut line = 1;
        let mut counted = 0;
        let problems = found.into_iter().map(|(span, message)| {
            let start = self.source.floor_char_boundary(span.range().start);
            line += self.source[counted..start].matches('\n').count();
            counted = start;
            let place =
                (span != Span::default()).then(|| self.place(line, start, span.range().end));
            Problem {
                file: self.file.to_owned(),
                message: one_line(&message),
                place,
            }
        });
        problems.collect()
    }

    /// What follows the offending text is left out: it may be a comment that holds anything.
    fn place(&self, line: usize, start: usize, end: usize) -> Place {
        const CONTEXT: usize = 80;
        let bounds = line_around(self.source, start);
        let from = self
            .source
            .floor_char_boundary(bounds.start.max(start.saturating_sub(CONTEXT)));
        let end = self
            .source
            .floor_char_boundary(end.min(bounds.end).min(start + CONTEXT).max(start));
        let column = self.source[bounds.start..start].chars().count() + 1;
        let before = self.blanked(from, start);
        let offending = self.blanked(start, end);
        let before = before
            .strip_suffix("***")
            .filter(|_| offending.starts_with("***"))
            .unwrap_or(&before)
            .to_owned();
        Place {
            line,
            column,
            before,
            offending,
        }
    }

    fn blanked(&self, from: usize, to: usize) -> String {
        let hidden: Vec<_> = self
            .hidden
            .iter()
            .map(|span| span.range())
            .filter(|r| r.start < to && r.end > from)
            .collect();
        let mut text = String::new();
        for (offset, character) in self.source[from..to].char_indices() {
            if !hidden.iter().any(|range| range.contains(&(from + offset))) {
                text.push(if character == '\t' { ' ' } else { character });
            } else if !text.ends_with("***") {
                text.push_str("***");
            }
        }
        one_line(&text)
    }
}

fn line_around(source: &str, at: usize) -> std::ops::Range<usize> {
    let start = source[..at].rfind('\n').map_or(0, |newline| newline + 1);
    start
        ..source[at..]
            .find(['\r', '\n'])
            .map_or(source.len(), |length| at + length)
}

/// Names what a copy from a web page leaves behind, on the line of a syntax error or the one before: the parser's
/// own words would puzzle, since it cannot be seen.
pub(super) fn with_paste_hint(message: String, source: &str, at: usize) -> String {
    let line = line_around(source, source.floor_char_boundary(at));
    let before = line_around(
        source,
        source[..line.start].trim_end_matches(['\r', '\n']).len(),
    );
    let near = &source[before.start..line.end];
    match near.chars().find(|c| {
        !c.is_ascii() && c.is_whitespace() || matches!(c, '\u{200b}'..='\u{200d}' | '\u{feff}')
    }) {
        Some(odd) => format!(
            "{message}; there is an invisible U+{:04X} on or just before this line",
            u32::from(odd)
        ),
        None if near.contains("```") => {
            format!("{message}; a Markdown fence does not belong in the file")
        }
        None => message,
    }
}

/// The part of a line that cannot be shown when the file did not parse, and so nothing says what the line means:
/// all that follows its first key, unless every key in it is known to be harmless.
pub(super) fn doubtful_part(source: &str, at: usize, harmless: &BTreeSet<String>) -> Span {
    let bounds = line_around(source, source.floor_char_boundary(at));
    let line = &source[bounds.clone()];
    let is_word = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-');
    let separators = || {
        line.match_indices('=')
            .chain(line.match_indices(": "))
            .map(|(at, _)| at)
    };
    let key_before = |at: usize| {
        line[..at]
            .trim_end()
            .rsplit(|c| !is_word(c))
            .next()
            .unwrap_or_default()
    };
    let first = separators().min();
    let is_header = line.starts_with('[') && line.chars().all(|c| is_word(c) || "[]. ".contains(c));
    let is_plain = first.is_some() && separators().all(|at| harmless.contains(key_before(at)));
    if is_header || is_plain && !line.contains(['@', '#']) {
        return Span::default();
    }
    let shown = first
        .filter(|at| !line[..*at].contains(['"', '\'']))
        .map_or(0, |at| at + 1);
    Span::from(bounds.start + shown..bounds.end)
}
