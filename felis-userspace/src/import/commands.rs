//! From a command to a check: a native one for a simple `curl` or `dig`, and otherwise `exec`.

use std::{net::IpAddr, path::Path, time::Duration};

use hickory_proto::rr::RecordType;
use http::Uri;
use toml_edit::{Array, Table, value};

use super::draft::TableExt;
use crate::config::{document::placeholder, parse_duration};

pub struct Translation {
    pub kind: &'static str,
    pub table: Table,
    /// The command's own limit.
    pub timeout: Option<Duration>,
}

pub fn translate(words: &[String], notes: &mut Vec<String>) -> Translation {
    let words: Vec<_> = words.iter().map(|word| literal(word)).collect();
    let program = words
        .first()
        .and_then(|path| Path::new(path).file_name()?.to_str());
    let arguments = words.iter().skip(1).map(String::as_str);
    let native = match program {
        Some("curl") => curl(arguments, notes),
        Some("dig") => dig(arguments, notes),
        _ => None,
    };
    native.unwrap_or_else(|| {
        match program {
            Some(name @ ("curl" | "dig")) => notes.push(format!(
                "its {name} is not a simple one, and stays a command"
            )),
            Some("sudo") => {
                notes.push("sudo does not work in a check, which can gain no privilege".into());
            }
            _ => {}
        }
        let mut table = Table::new();
        table["command"] = value(Array::from_iter(&words));
        Translation {
            kind: "exec",
            table,
            timeout: None,
        }
    })
}

/// Text that felis will read as it is, although it may look like a placeholder.
pub fn literal(text: &str) -> String {
    let mut escaped = String::new();
    for (at, character) in text.char_indices() {
        if placeholder::at_start(&text[at..]).is_some() {
            escaped.push('%');
        }
        escaped.push(character);
    }
    escaped
}

pub fn seconds(text: &str) -> Option<Duration> {
    parse_duration(&format!("{text}s"))
        .ok()
        .filter(|time| !time.is_zero())
}

/// curl's words, with `-sfm2` taken apart into `-s`, `-f`, `-m` and `2`.
fn separated<'a>(mut words: impl Iterator<Item = &'a str>) -> Vec<String> {
    const TAKE_A_VALUE: &str = "AHXmo";
    let mut separate = Vec::new();
    while let Some(word) = words.next() {
        let Some(letters) = word
            .strip_prefix('-')
            .filter(|letters| !letters.starts_with('-'))
        else {
            separate.push(word.into());
            continue;
        };
        for (at, letter) in letters.char_indices() {
            separate.push(format!("-{letter}"));
            if TAKE_A_VALUE.contains(letter) {
                let attached = Some(&letters[at + 1..]).filter(|rest| !rest.is_empty());
                separate.extend(attached.or_else(|| words.next()).map(String::from));
                break;
            }
        }
    }
    separate
}

/// The check for a curl command. `None` at any option that it does not know.
fn curl<'a>(
    arguments: impl Iterator<Item = &'a str>,
    notes: &mut Vec<String>,
) -> Option<Translation> {
    let mut http = Table::new();
    let mut url = None;
    let mut timeout = None;
    let mut fails_on_errors = false;
    let mut words = separated(arguments).into_iter();
    while let Some(word) = words.next() {
        match word.as_str() {
            "-s" | "--silent" | "-S" | "--show-error" => {}
            "-f" | "--fail" => fails_on_errors = true,
            "-k" | "--insecure" => http["tls_insecure"] = value(true),
            "--cacert" => http["tls_ca_cert"] = value(words.next()?),
            "-I" | "--head" => http["method"] = value("HEAD"),
            "-X" | "--request" => http["method"] = value(words.next()?),
            "-A" | "--user-agent" => http.child("headers")["User-Agent"] = value(words.next()?),
            "-H" | "--header" => {
                let header = words.next()?;
                let (name, text) = header
                    .split_once(':')
                    .filter(|(_, text)| !text.trim().is_empty())?;
                http.child("headers")[name] = value(text.trim());
            }
            "-o" | "--output" if words.next()? == "/dev/null" => {}
            "-m" | "--max-time" => timeout = Some(seconds(&words.next()?)?),
            // The check's own timeout covers connecting.
            "--connect-timeout" if seconds(&words.next()?).is_some() => {}
            _ if word.starts_with('-') || url.is_some() => return None,
            _ if word.contains("://") => url = Some(word),
            _ => url = Some(format!("http://{word}")),
        }
    }

    let url = url?;
    let parsed = url
        .parse::<Uri>()
        .ok()
        .filter(|url| matches!(url.scheme_str(), Some("http" | "https")))?;
    http["url"] = value(&url);
    http["host"] = value(parsed.host()?.trim_matches(['[', ']']));
    if fails_on_errors {
        http["response_codes"] = value(Array::from_iter(["2xx", "3xx"]));
    } else {
        http.spell_out(
            "response_codes",
            Array::from_iter(["2xx", "3xx", "4xx", "5xx"]),
            "curl had no --fail",
        );
        notes.push(
            "its curl has no --fail, so any status passes, as it did; see `response_codes`".into(),
        );
    }
    Some(Translation {
        kind: "http",
        table: http,
        timeout,
    })
}

fn dig<'a>(
    mut words: impl Iterator<Item = &'a str>,
    notes: &mut Vec<String>,
) -> Option<Translation> {
    let mut dns = Table::new();
    let mut name = None;
    let record_type = |word: &str| {
        let is_plain = word.bytes().all(|c| c.is_ascii_alphanumeric());
        let kind = word.to_ascii_uppercase();
        (is_plain
            && kind
                .parse()
                .is_ok_and(|kind: RecordType| !matches!(kind, RecordType::AXFR | RecordType::IXFR)))
        .then_some(kind)
    };
    while let Some(word) = words.next() {
        let option = word.split('=').next()?.to_ascii_lowercase();
        match option.as_str() {
            // These bear only on what is printed, and on how the check's timeout is spent.
            "+short" | "+noall" | "+answer" | "+time" | "+timeout" | "+tries" | "+retry" | "in" => {
            }
            "+tcp" | "+vc" => dns["transport"] = value("tcp"),
            "+norecurse" | "+norec" => dns["recursion_desired"] = value(false),
            "ch" | "chaos" => dns["class"] = value("CH"),
            "-p" => dns["port"] = value(i64::from(words.next()?.parse::<u16>().ok()?)),
            "-t" => dns["query_type"] = value(record_type(words.next()?)?),
            _ if word.starts_with('@') => {
                dns["resolver"] = value(word[1..].parse::<IpAddr>().ok()?.to_string());
            }
            _ if word.starts_with(['+', '-']) => return None,
            _ => match record_type(word) {
                Some(kind) => dns["query_type"] = value(kind),
                None if name.is_none() => name = Some(word),
                None => return None,
            },
        }
    }

    dns.get("resolver")?;
    dns["names"] = value(Array::from_iter([name?]));
    notes.push("dig passed on any reply, even SERVFAIL; the `dns` check wants an answer".into());
    Some(Translation {
        kind: "dns",
        table: dns,
        timeout: None,
    })
}
