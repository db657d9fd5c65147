//! What is wrong with a file, and where.

use std::{fmt, path::PathBuf};

use crate::text::count;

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

/// Why a configuration cannot be used: every error that could be found in one reading.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidConfig {
    pub errors: Vec<Problem>,
    /// How many more there were than anyone would read.
    pub omitted: usize,
}

impl InvalidConfig {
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
