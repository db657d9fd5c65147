//! Showing where in a file a problem is, without showing a secret.

use std::{cell::OnceCell, collections::BTreeSet, ops::Range, path::PathBuf, rc::Rc};

use super::{
    document::{Kind, Node, Span},
    problem::{Place, Problem},
};
use crate::text::one_line;

/// An error or a warning whose line has yet to be worked out.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PendingProblem {
    /// Where the problem is. The default span stands for the whole file.
    pub span: Span,
    pub message: String,
}

/// One file's text, and what has been found in it.
#[derive(Default)]
pub(super) struct FileText {
    pub path: PathBuf,
    pub text: Rc<str>,
    pub errors: Vec<PendingProblem>,
    pub warnings: Vec<PendingProblem>,
    /// Values that are, or may be, secret.
    pub hidden: Vec<Span>,
    /// The values of unknown keys, each with the keys that lead to it. They are hidden unless all of
    /// those are harmless.
    unknown: Vec<(Vec<String>, Span)>,
    /// Where parsing stopped, if it did.
    pub syntax_error_at: Option<usize>,
    /// The number of the line on which each chunk starts.
    chunk_lines: OnceCell<Vec<usize>>,
}

impl FileText {
    const CHUNK_BYTES: usize = 4096;

    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            ..Self::default()
        }
    }

    pub fn line_at(&self, offset: usize) -> usize {
        let count_lines = |bytes: &[u8]| bytes.split(|byte| *byte == b'\n').count() - 1;
        let bytes = self.text.as_bytes();
        let chunk_lines = self.chunk_lines.get_or_init(|| {
            let mut lines = vec![1];
            for chunk in bytes.chunks(Self::CHUNK_BYTES) {
                lines.push(lines[lines.len() - 1] + count_lines(chunk));
            }
            lines
        });

        let offset = offset.min(bytes.len());
        let chunk = offset / Self::CHUNK_BYTES;
        chunk_lines[chunk] + count_lines(&bytes[chunk * Self::CHUNK_BYTES..offset])
    }

    /// Notes the value of an unknown key, which may be a misspelt `auth_password`.
    pub fn note_unknown(&mut self, key: &Node, value: &Node) {
        self.note_unknown_at(&[key.raw().unwrap_or_default()], value);
    }

    fn note_unknown_at(&mut self, keys: &[&str], value: &Node) {
        match &value.kind {
            Kind::Null => {}
            // A URL may hold credentials.
            Kind::Text(text) if text.contains(['@', '?']) => self.hidden.push(value.span),
            Kind::Text(text) if matches!(&**text, "true" | "false") => {}
            Kind::Text(_) => self
                .unknown
                .push((keys.iter().copied().map(String::from).collect(), value.span)),
            Kind::List(items) => items
                .iter()
                .for_each(|item| self.note_unknown_at(keys, item)),
            Kind::Table(entries) => {
                for entry in entries.iter() {
                    let key = entry.key.raw().unwrap_or_default();
                    self.note_unknown_at(&[keys, &[key]].concat(), &entry.value);
                }
            }
        }
    }

    /// Returns the errors, and the warnings. `harmless_keys` are those under which nothing is
    /// secret.
    pub fn into_problems(
        mut self,
        harmless_keys: impl Fn() -> &'static BTreeSet<String>,
    ) -> [Vec<Problem>; 2] {
        if let Some(offset) = self.syntax_error_at {
            self.hidden
                .push(doubtful_part(&self.text, offset, harmless_keys()));
        }
        for (keys, span) in &self.unknown {
            if !keys.iter().all(|key| is_harmless(key, harmless_keys())) {
                self.hidden.push(*span);
            }
        }
        [
            std::mem::take(&mut self.errors),
            std::mem::take(&mut self.warnings),
        ]
        .map(|mut problems| {
            problems.sort();
            problems.dedup();
            problems.iter().map(|remark| self.problem(remark)).collect()
        })
    }

    fn problem(&self, remark: &PendingProblem) -> Problem {
        Problem {
            file: self.path.clone(),
            message: one_line(&remark.message),
            place: (remark.span != Span::default()).then(|| self.place(remark.span.range())),
        }
    }

    /// The line and column of `span`, with an excerpt. What follows the offending text is left out:
    /// it may be a comment that holds anything.
    fn place(&self, span: Range<usize>) -> Place {
        const CONTEXT: usize = 80;
        let boundary = |offset| self.text.floor_char_boundary(offset);
        let start = boundary(span.start);
        let line = line_around(&self.text, start);
        let from = boundary(line.start.max(start.saturating_sub(CONTEXT)));
        let end = boundary(span.end.min(line.end).min(start + CONTEXT).max(start));

        let mut before = self.blanked(from..start);
        let offending = self.blanked(start..end);
        if before.ends_with(BLANK) && offending.starts_with(BLANK) {
            before.truncate(before.len() - BLANK.len());
        }
        Place {
            line: self.line_at(start),
            column: self.text[line.start..start].chars().count() + 1,
            before,
            offending,
        }
    }

    fn blanked(&self, part: Range<usize>) -> String {
        let hidden = self.hidden.iter().map(|span| span.range());
        let hidden: Vec<_> = hidden
            .filter(|range| range.start < part.end && range.end > part.start)
            .collect();
        let mut text = String::new();
        for (offset, character) in self.text[part.clone()].char_indices() {
            if !hidden
                .iter()
                .any(|range| range.contains(&(part.start + offset)))
            {
                text.push(if character == '\t' { ' ' } else { character });
            } else if !text.ends_with(BLANK) {
                text.push_str(BLANK);
            }
        }
        one_line(&text)
    }
}

/// Whether a key is a harmless one in the wrong table, or one typo away from such a key.
fn is_harmless(key: &str, harmless: &BTreeSet<String>) -> bool {
    const TYPO_LENGTHS: Range<usize> = 5..64;
    let is_meant = |known: &String| strsim::damerau_levenshtein(key, known) == 1;
    harmless.contains(key) || TYPO_LENGTHS.contains(&key.len()) && harmless.iter().any(is_meant)
}

/// Stands for a secret.
const BLANK: &str = "***";

fn line_around(source: &str, at: usize) -> Range<usize> {
    let start = source[..at].rfind('\n').map_or(0, |newline| newline + 1);
    let length = source[at..].find(['\r', '\n']).unwrap_or(source.len() - at);
    start..at + length
}

/// Adds to a syntax error what a copy from a web page has left on its line or the one before. Such
/// characters cannot be seen, so the parser's own message would puzzle.
pub(super) fn with_paste_hint(message: String, source: &str, at: usize) -> String {
    let line = line_around(source, source.floor_char_boundary(at));
    let end_of_previous = source[..line.start].trim_end_matches(['\r', '\n']).len();
    let near = &source[line_around(source, end_of_previous).start..line.end];

    let is_invisible = |c: &char| {
        !c.is_ascii() && c.is_whitespace() || matches!(c, '\u{200b}'..='\u{200d}' | '\u{feff}')
    };
    if let Some(invisible) = near.chars().find(is_invisible) {
        let code = u32::from(invisible);
        format!("{message}; there is an invisible U+{code:04X} on or just before this line")
    } else if near.contains("```") {
        format!("{message}; a Markdown fence does not belong in the file")
    } else {
        message
    }
}

/// The part of a line to hide after a syntax error, when nothing says which of its values are
/// secret. That is all that follows its first key, unless every key in it is harmless.
fn doubtful_part(source: &str, at: usize, harmless: &BTreeSet<String>) -> Span {
    let bounds = line_around(source, source.floor_char_boundary(at));
    let line = &source[bounds.clone()];
    let is_word = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-');
    let separators = || {
        let marks = ["=", ": ", "\":"].into_iter();
        marks
            .flat_map(|mark| line.match_indices(mark))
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
