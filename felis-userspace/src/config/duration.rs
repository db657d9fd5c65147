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
        let (number, after) = rest.split_at(
            rest.find(|c: char| !c.is_ascii_digit() && c != '.')
                .unwrap_or(rest.len()),
        );
        let after = after.trim_start();
        let (unit, after) = after.split_at(
            after
                .find(|c: char| !c.is_alphabetic())
                .unwrap_or(after.len()),
        );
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
                .filter(|d| *d <= limits::LONGEST_DURATION)
                .ok_or("past the limit of 30 days".into());
        }
    }
}
