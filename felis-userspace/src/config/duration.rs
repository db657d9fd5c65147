//! Lengths of time, as people type them.

use std::time::Duration;

use serde_json::{Value as Json, json};

use super::{limits, value::Scalar};

impl Scalar for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        parse_duration(text)
    }

    fn schema() -> Json {
        json!({ "anyOf": [{ "type": "string" }, { "const": 0 }] })
    }
}

/// Reads `500ms`, `1.5s`, `1m30s` or `1m 30s`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if let Ok(number) = text.parse::<f64>() {
        return if number == 0.0 {
            Ok(Duration::ZERO)
        } else {
            Err("a duration needs a unit, as in 5s or 500ms".into())
        };
    }

    let malformed = || "expected a duration such as 500ms, 1.5s or 1m30s".to_owned();
    let mut rest = text;
    let mut nanoseconds = 0.0;
    loop {
        let (number, after) = split_while(rest, |c| c.is_ascii_digit() || c == '.');
        let (unit, after) = split_while(after.trim_start(), char::is_alphabetic);
        let scale = match unit.to_lowercase().as_str() {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" | "sec" => 1e9,
            "m" | "min" => 60e9,
            "h" => 3600e9,
            "d" => 86400e9,
            _ => return Err(malformed()),
        };
        nanoseconds += number.parse::<f64>().map_err(|_| malformed())? * scale;
        rest = after.trim_start();
        if rest.is_empty() {
            let duration = Duration::try_from_secs_f64(nanoseconds.round() / 1e9).ok();
            return duration
                .filter(|d| *d <= limits::MAX_DURATION)
                .ok_or("past the limit of 30 days".into());
        }
    }
}

fn split_while(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}
