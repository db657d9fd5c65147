//! The value of `--since`.

use std::{str::FromStr, time::Duration};

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use crate::config::parse_duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Since {
    Ago(Duration),
    Time(Timestamp),
}

impl Since {
    pub fn before(self, now: Timestamp) -> Timestamp {
        match self {
            Self::Ago(length) => now.checked_sub(length).unwrap_or(Timestamp::MIN),
            Self::Time(time) => time,
        }
    }
}

impl FromStr for Since {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let ago =
            || parse_duration(text.trim_start_matches('-').trim_end_matches("ago").trim()).ok();
        let in_utc = || {
            TimeZone::UTC
                .to_timestamp(text.parse::<DateTime>().ok()?)
                .ok()
        };
        let time = text.parse().ok().or_else(in_utc);
        time.map(Self::Time).or_else(|| ago().map(Self::Ago)).ok_or(
            "expected a length such as 10m, or a time such as 2026-01-31T12:00:00Z or \
             \"2026-01-31 12:00\", which is in UTC",
        )
    }
}

#[test]
fn durations_or_timestamps() {
    let now: Timestamp = "2026-01-31T12:10:00Z".parse().unwrap();
    for text in [
        "10m",
        "-10m",
        "10m ago",
        "2026-01-31 12:00",
        "2026-01-31T13:00:00+01:00",
    ] {
        let since = text.parse::<Since>().unwrap().before(now);
        assert_eq!(since.to_string(), "2026-01-31T12:00:00Z", "{text}");
    }
    assert!("31/01/2026".parse::<Since>().is_err());
}
