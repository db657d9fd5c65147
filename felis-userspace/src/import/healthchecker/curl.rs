//! The `curl` commands for which an `http` check has the same verdict.
//!
//! Only what is listed here is translated. In particular, curl resolves names in more ways, and its
//! TLS takes certificates and ciphers that felis does not.

use std::{net::IpAddr, time::Duration};

use http::{HeaderName, Uri, header};
use toml_edit::{Array, Table, value};

use super::python::seconds;
use crate::import::draft::TableExt;

#[derive(Default)]
pub(super) struct Curl {
    url: Option<Uri>,
    is_head: bool,
    pub fails_on_errors: bool,
    headers: Vec<(String, String)>,
    pub max_time: Option<Duration>,
    /// A check has no such limit of its own.
    pub connect_timeout: Option<Duration>,
}

impl Curl {
    /// `None` unless this is the system's curl, with options that a check can honour.
    pub fn parse(words: &[String]) -> Option<Self> {
        let mut words = words.iter().map(String::as_str);
        if !matches!(
            words.next()?.strip_suffix("curl")?,
            "" | "/bin/" | "/usr/bin/" | "/usr/local/bin/"
        ) {
            return None;
        }

        let mut curl = Self::default();
        while let Some(word) = words.next() {
            if word.starts_with("--") {
                curl.take_option(word, || words.next())?;
            } else if let Some(letters) =
                word.strip_prefix('-').filter(|letters| !letters.is_empty())
            {
                // In `-sfm2`, what follows `m` is its value.
                let mut letters = letters.chars();
                while let Some(letter) = letters.next() {
                    curl.take_option(&format!("-{letter}"), || {
                        match std::mem::replace(&mut letters, "".chars()).as_str() {
                            "" => words.next(),
                            attached => Some(attached),
                        }
                    })?;
                }
            } else if curl.url.replace(plain_url(word)?).is_some() {
                return None;
            }
        }
        curl.url.is_some().then_some(curl)
    }

    fn take_option<'a>(
        &mut self,
        option: &str,
        value: impl FnOnce() -> Option<&'a str>,
    ) -> Option<()> {
        let time = |text: &str| {
            seconds(text).filter(|_| {
                text.starts_with(|c: char| c.is_ascii_digit())
                    && !text.contains(['_', 'e', 'E', ' '])
            })
        };
        match option {
            "-s" | "--silent" | "-S" | "--show-error" => {}
            "-f" | "--fail" => self.fails_on_errors = true,
            "-I" | "--head" => self.is_head = true,
            "-o" | "--output" => return (value()? == "/dev/null").then_some(()),
            "-m" | "--max-time" => self.max_time = Some(time(value()?)?),
            "--connect-timeout" => self.connect_timeout = Some(time(value()?)?),
            "-A" | "--user-agent" => return self.add_header("User-Agent", value()?),
            "-H" | "--header" => {
                let (name, text) = value()?.split_once(':')?;
                return self.add_header(name, text);
            }
            _ => return None,
        }
        Some(())
    }

    /// `None` for a header that is repeated or empty, or that changes how messages are framed.
    fn add_header(&mut self, name: &str, text: &str) -> Option<()> {
        let framing = [
            header::CONNECTION,
            header::CONTENT_LENGTH,
            header::EXPECT,
            header::TRANSFER_ENCODING,
            header::UPGRADE,
        ];
        let text = text.trim_matches(' ');
        let is_plain = !text.is_empty()
            && !text.contains("%{")
            && text.bytes().all(|c| matches!(c, b' '..=b'~'));
        if !is_plain || self.has_header(name) || framing.contains(&name.parse::<HeaderName>().ok()?)
        {
            return None;
        }
        self.headers.push((name.into(), text.into()));
        Some(())
    }

    fn has_header(&self, name: &str) -> bool {
        self.headers
            .iter()
            .any(|(given, _)| given.eq_ignore_ascii_case(name))
    }

    /// The check's `http` table.
    pub fn table(&self) -> Table {
        let mut http = Table::new();
        if let Some(url) = &self.url {
            http["url"] = value(url.to_string());
            http["host"] = value(url.host().unwrap_or_default().trim_matches(['[', ']']));
        }
        if self.is_head {
            http["method"] = value("HEAD");
        } else {
            http.spell_out(
                "response_regex",
                "^",
                "as for curl, the whole body must come in time",
            );
        }
        if self.fails_on_errors {
            http["response_codes"] = value(Array::from_iter(["2xx", "3xx"]));
        } else {
            let any = Array::from_iter(["2xx", "3xx", "4xx", "5xx"]);
            http.spell_out("response_codes", any, "curl had no --fail");
        }

        let headers = http.child("headers");
        headers.extend(self.headers.iter().map(|(name, text)| (name, text)));
        for (name, text) in [("Accept", "*/*"), ("User-Agent", "curl/8 (felis)")] {
            if !self.has_header(name) {
                headers.spell_out(name, text, "a server may tell curl by this");
            }
        }
        http
    }
}

/// An http URL that curl sends as it is written, to an address or to `localhost`.
fn plain_url(word: &str) -> Option<Uri> {
    let rest = word.strip_prefix("http://").unwrap_or(word);
    let url: Uri = format!("http://{rest}").parse().ok()?;
    let host = url.host()?;
    let address = host.trim_matches(['[', ']']);
    let is_plain_host = host == "localhost"
        || address.parse().is_ok_and(|parsed: IpAddr| {
            !parsed.is_unspecified() && parsed.to_canonical().to_string() == address
        });
    let server = match url.port_u16() {
        None => host.to_owned(),
        Some(0) => return None,
        Some(port) => format!("{host}:{port}"),
    };

    // curl expands brackets and braces, and removes `.` and `..`.
    let path = rest
        .strip_prefix(&server)
        .filter(|path| path.is_empty() || path.starts_with('/'))?;
    let is_plain_path = !path.contains("/.")
        && !path.to_ascii_lowercase().contains("%2e")
        && path
            .bytes()
            .all(|c| c.is_ascii_alphanumeric() || b"/?&=-._~%+,:;".contains(&c));
    (is_plain_host && is_plain_path && url.authority()?.as_str() == server).then_some(url)
}
