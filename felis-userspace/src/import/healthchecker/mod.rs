//! anycast-healthchecker's INI files, as a file of VIPs to include.

mod curl;
mod python;

use std::{collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use toml_edit::{Array, ArrayOfTables, Item, Table, value};

pub use self::python::IniSections;
use self::{curl::Curl, python::Options};
use super::draft::{Draft, TableExt, keep_packets};
use crate::config::document::placeholder;

/// anycast-healthchecker's own defaults. A service is disabled unless it says otherwise.
const DEFAULTS: [(&str, &str); 8] = [
    ("interface", "lo"),
    ("check_interval", "10"),
    ("check_timeout", "2"),
    ("check_rise", "2"),
    ("check_fail", "2"),
    ("check_disabled", "true"),
    ("on_disabled", "withdraw"),
    ("ip_check_disabled", "false"),
];

/// What differs for every service of a kind, and is said once.
const ABOUT_COMMANDS: &str = "a command now runs as felis's user, in its sandbox, with no variable but PATH, and may print up to 1 MiB. Try them with `sudo felis check`";
const ABOUT_HTTP: &str = "an `http` check reads no .curlrc or proxy variable, takes a body of up to 1 MiB, and accepts only this node's answer at a VIP";
const ABOUT_ADDRESSES: &str = "`require_local_address` takes any address in the prefix. anycast-healthchecker wanted that very address and length, and passed if the interface did not exist";

pub fn import(IniSections(mut sections): IniSections) -> Result<Draft> {
    let mut notes = Vec::new();
    let mut defaults = Options::from(DEFAULTS.map(|(key, text)| (key.into(), text.into())));
    defaults.extend(sections.remove("DEFAULT").unwrap_or_default());
    if sections.remove("daemon").is_some() {
        notes
            .push("[daemon] is left out: felis's main file has the routers and the logging".into());
    }
    ensure!(!sections.is_empty(), "there is no service in these files");

    let mut general_notes = BTreeSet::new();
    let mut vips = ArrayOfTables::new();
    for (name, own) in sections {
        let mut service = Service {
            options: defaults.clone(),
            notes: Vec::new(),
            general_notes: &mut general_notes,
        };
        service.options.extend(own);
        vips.extend(
            service
                .vip(&name)
                .with_context(|| format!("service {name}"))?,
        );
        notes.extend(
            service
                .notes
                .iter()
                .map(|note| format!("service {name}: {note}")),
        );
    }

    notes.extend(general_notes.into_iter().map(String::from));

    let mut root = Table::new();
    if vips.is_empty() {
        root.insert("vips", value(Array::new()));
    } else {
        root.insert("vips", Item::ArrayOfTables(vips));
    }
    Ok(Draft { root, notes })
}

struct Service<'a> {
    options: Options,
    notes: Vec<String>,
    general_notes: &'a mut BTreeSet<&'static str>,
}

impl Service<'_> {
    /// A section's VIP. `None` for one that is switched off.
    fn vip(&mut self, name: &str) -> Result<Option<Table>> {
        let mut vip = Table::new();
        vip["name"] = value(literal(name));
        let prefix =
            python::prefix(&self.text("ip_prefix")?).context("ip_prefix is not a prefix")?;
        vip["prefix"] = value(prefix.to_string());
        if self.options.contains_key("custom_bird_reconfigure_cmd") {
            self.notes
                .push("custom_bird_reconfigure_cmd is left out; see `policy.on_change`".into());
        }

        let is_advertised_if_disabled = match self.text("on_disabled")?.as_str() {
            "advertise" => true,
            "withdraw" => false,
            _ => bail!("on_disabled is neither advertise nor withdraw"),
        };
        if !self.flag("check_disabled")? {
            if !self.flag("ip_check_disabled")? {
                vip["require_local_address"] = value(true);
                // A label, such as `lo:1`, stands for its interface.
                let interface = self.text("interface")?;
                vip["local_interface"] =
                    value(literal(interface.split(':').next().unwrap_or_default()));
                self.general_notes.insert(ABOUT_ADDRESSES);
            }
            vip["check"] = Item::Table(self.check()?);
        } else if is_advertised_if_disabled {
            vip.child("check")
                .spell_out("type", "always", "its check was disabled");
        } else {
            let note = "it is left out, since check_disabled is true, as it is by default, and so it was never announced";
            self.notes.push(note.into());
            return Ok(None);
        }

        let policy = vip.child("policy");
        policy["fail_action"] = value("withdraw");
        keep_packets(policy);
        Ok(Some(vip))
    }

    fn check(&mut self) -> Result<Table> {
        let words = python::words(&self.text("check_cmd")?)
            .filter(|words| !words.is_empty())
            .context("check_cmd is empty, or has an open quote")?;
        let interval = self.seconds("check_interval")?;
        let mut timeout = self.seconds("check_timeout")?;
        let with_max_time = |curl: &Curl| timeout.min(curl.max_time.unwrap_or(timeout));
        let curl = Curl::parse(&words).filter(|curl| {
            curl.connect_timeout
                .is_none_or(|limit| limit >= with_max_time(curl))
        });
        let (kind, table) = match curl {
            Some(curl) => {
                timeout = with_max_time(&curl);
                ("http", self.http(&curl))
            }
            None => ("exec", self.exec(&words)),
        };
        if timeout >= interval {
            timeout = interval / 10 * 9;
            self.notes.push(format!(
                "its timeout is cut to {timeout:?}, to be less than its interval"
            ));
        }

        let mut check = Table::new();
        check["type"] = value(kind);
        check["interval"] = value(format!("{interval:?}"));
        check["timeout"] = value(format!("{timeout:?}"));
        check["rise"] = value(self.number("check_rise")?);
        check["fall"] = value(self.number("check_fail")?);
        check[kind] = Item::Table(table);
        Ok(check)
    }

    fn http(&mut self, curl: &Curl) -> Table {
        self.general_notes.insert(ABOUT_HTTP);
        if !curl.fails_on_errors {
            self.notes.push(
                "its curl has no --fail, so any status up to 599 passes; see `response_codes`"
                    .into(),
            );
        }
        curl.table()
    }

    fn exec(&mut self, words: &[String]) -> Table {
        self.general_notes.insert(ABOUT_COMMANDS);
        let program = words
            .first()
            .and_then(|path| Path::new(path).file_name()?.to_str());
        let note = match program {
            Some("curl") => {
                Some("its curl stays a command, since an `http` check could judge otherwise")
            }
            Some("dig") => Some(
                "its dig stays a command, which passes on any reply, even SERVFAIL. A `dns` check would want an answer",
            ),
            Some("sudo") => Some("sudo does not work in a check, which can gain no privilege"),
            _ => None,
        };
        self.notes.extend(note.map(String::from));
        let mut exec = Table::new();
        exec["command"] = value(words.iter().map(|word| literal(word)).collect::<Array>());
        exec
    }

    fn text(&self, key: &str) -> Result<String> {
        python::interpolated(&self.options, key, 0)
    }

    fn flag(&self, key: &str) -> Result<bool> {
        match self.text(key)?.to_ascii_lowercase().as_str() {
            "1" | "yes" | "true" | "on" => Ok(true),
            "0" | "no" | "false" | "off" => Ok(false),
            _ => bail!("{key} is neither true nor false"),
        }
    }

    fn number(&self, key: &str) -> Result<i64> {
        self.text(key)?
            .trim()
            .replace('_', "")
            .parse()
            .with_context(|| format!("{key} is not a whole number"))
    }

    fn seconds(&self, key: &str) -> Result<Duration> {
        python::seconds(&self.text(key)?)
            .with_context(|| format!("{key} is not a number of seconds"))
    }
}

/// Text that felis will read as it is, although it may look like a placeholder.
fn literal(text: &str) -> String {
    let mut escaped = String::new();
    for (at, character) in text.char_indices() {
        if placeholder::at_start(&text[at..]).is_some() {
            escaped.push('%');
        }
        escaped.push(character);
    }
    escaped
}
