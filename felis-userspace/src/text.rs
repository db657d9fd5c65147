//! Text for people: making foreign words safe to show, and writing quantities briefly.

use std::{fmt::Write as _, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use heck::ToShoutySnakeCase;
use serde::{Deserialize, Serialize};

/// The most characters of a service's or a router's words that felis repeats.
const QUOTE_LIMIT: usize = 300;

/// Whether a character can move a cursor, start a line or reorder the text around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Makes text safe for a terminal or a log: one line, of bounded length, with control characters
/// spelled out.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len().min(QUOTE_LIMIT));
    for (count, character) in text.chars().enumerate() {
        if count == QUOTE_LIMIT {
            line.push('…');
            break;
        } else if is_unprintable(character) {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// A number with its noun: `1 VIP`, `2 VIPs`.
pub fn count(number: usize, noun: &str) -> String {
    let ending = if noun.ends_with('x') { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { ending })
}

/// A gRPC status code as its specification spells it: `NOT_FOUND`.
pub fn grpc_code(code: tonic::Code) -> String {
    format!("{code:?}").to_shouty_snake_case()
}

/// The first few names, and how many more there are.
pub fn some_of(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 10;
    let mut names = names.into_iter();
    let mut text = names
        .by_ref()
        .take(SHOWN)
        .map(|name| name.as_ref().to_owned())
        .collect::<Vec<_>>()
        .join(", ");
    if let more @ 1.. = names.count() {
        write!(text, " and {more} more").ok();
    }
    text
}

/// A length of time in its two largest units: `45s`, `3m20s`, `2d4h`.
pub fn age(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..86400 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{}h", seconds / 86400, seconds / 3600 % 24),
    }
}

/// Bytes, which JSON holds as text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Base64(pub Vec<u8>);

impl From<Base64> for String {
    fn from(bytes: Base64) -> Self {
        BASE64_STANDARD.encode(bytes.0)
    }
}

impl TryFrom<String> for Base64 {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64_STANDARD.decode(text).map(Self)
    }
}

/// The age of `since` at `now`. Both are the daemon's times, whose clock need not be this
/// machine's.
pub fn age_at(now: jiff::Timestamp, since: jiff::Timestamp) -> String {
    age(now.duration_since(since).try_into().unwrap_or_default())
}

/// A quantity with an SI prefix: `950`, `1.2k`, `14.9M`.
pub fn quantity(value: f64) -> String {
    // Each takes over where the one below would be rounded up to 1000.
    let scales = [(1e12, 'T'), (1e9, 'G'), (1e6, 'M')];
    match scales.iter().find(|(scale, _)| value >= 0.99995 * scale) {
        Some((scale, prefix)) => format!("{:.1}{prefix}", value / scale),
        None if value >= 999.5 => format!("{:.1}k", value / 1e3),
        None => format!("{value:.0}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_text_is_escaped() {
        assert_eq!(
            one_line("ok\r\nERROR \x1b[2J\u{202e}é"),
            r"ok\r\nERROR \u{1b}[2J\u{202e}é"
        );
        assert_eq!(one_line(&"x".repeat(9999)).chars().count(), QUOTE_LIMIT + 1);
    }

    #[test]
    fn quantities_are_brief() {
        assert_eq!(quantity(950.0), "950");
        assert_eq!(
            [999.6, 999_949.0, 999_960.0].map(quantity),
            ["1.0k", "999.9k", "1.0M"]
        );
        assert_eq!(quantity(14_880_952.0), "14.9M");
        assert_eq!(age(Duration::from_secs(200)), "3m20s");
        assert_eq!(age(Duration::from_hours(52)), "2d4h");
        assert_eq!(count(1, "VIP"), "1 VIP");
        assert_eq!(count(2, "prefix"), "2 prefixes");
    }
}
