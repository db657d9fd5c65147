//! Finds the runs of `[[vips]]` tables that mean the same when they are parsed apart from the rest
//! of a TOML file.
//!
//! The parser takes dozens of times the memory of its text, and touching that is most of its time.
//! A piece at a time, it uses the same memory over again.

use std::ops::Range;

const HEADER: &str = "[[vips]]";
/// A piece ends at the first VIP past this size.
const BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Cutter {
    pieces: Vec<Range<usize>>,
    /// From the start of the piece under way to the start of its last VIP.
    open: Option<Range<usize>>,
}

impl Cutter {
    /// Takes note of a table's header, which starts at `at`.
    pub fn header(&mut self, source: &str, at: usize) {
        let header = source.get(at..).unwrap_or_default();
        if header.starts_with(HEADER) {
            let start = self.open.as_ref().map_or(at, |open| open.start);
            let is_full = at - start >= BYTES;
            if is_full {
                self.pieces.push(start..at);
            }
            self.open = Some(if is_full { at..at } else { start..at });
        } else if !header.trim_start_matches('[').starts_with("vips.") {
            // A header further on may still add to the last VIP, so that stays with the rest.
            self.pieces.extend(
                self.open
                    .take()
                    .filter(|before_last| !before_last.is_empty()),
            );
        }
    }

    pub fn finish(mut self, source: &str) -> Vec<Range<usize>> {
        self.pieces
            .extend(self.open.map(|open| open.start..source.len()));
        self.pieces
    }
}

/// `text` with each piece blanked but for its first header, so that everything else stands where it
/// stood.
pub fn without(text: &str, pieces: &[Range<usize>]) -> String {
    let mut rest = String::with_capacity(text.len());
    for piece in pieces {
        rest.push_str(&text[rest.len()..piece.start + HEADER.len()]);
        if let Some(blanks) = piece.len().checked_sub(HEADER.len() + 1) {
            rest.extend([&" ".repeat(blanks), "\n"]);
        }
    }
    rest.push_str(&text[rest.len()..]);
    rest
}
