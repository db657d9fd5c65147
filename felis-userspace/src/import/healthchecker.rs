//! anycast-healthchecker's INI files, as a file of VIPs to include.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use ini::{Ini, ParseOption};
use toml_edit::{Array, ArrayOfTables, Item, Table, value};

use super::{
    commands,
    draft::{Draft, TableExt, keep_packets},
};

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

type Options = BTreeMap<String, String>;

/// The sections of all the files so far. As in the program, a later file adds to an earlier one.
#[derive(Default)]
pub struct Sections(BTreeMap<String, Options>);

impl Sections {
    pub fn add_file(&mut self, text: &str) -> Result<()> {
        let as_python = ParseOption {
            enabled_quote: false,
            enabled_escape: false,
            enabled_indented_mutiline_value: true,
            ..ParseOption::default()
        };
        // Python takes options that are all indented, and a continuation only if it is more so.
        let ini = Ini::load_from_str_opt(&without_common_indent(text), as_python)?;
        for (section, properties) in &ini {
            let Some(section) = section else {
                ensure!(
                    properties.is_empty(),
                    "there is an option before the first [section]"
                );
                continue;
            };
            let options = self.0.entry(section.into()).or_default();
            for (key, text) in properties {
                ensure!(!key.contains('\n'), "[{section}] has a line with no `=`");
                options.insert(key.to_lowercase(), text.into());
            }
        }
        Ok(())
    }
}

/// Moves each line that does not continue a value to the margin, and leaves out comments.
fn without_common_indent(text: &str) -> String {
    let mut lines = Vec::new();
    let mut option_indent = None;
    for line in text.lines() {
        let bare = line.trim_start();
        let indent = line.len() - bare.len();
        if bare.is_empty() || bare.starts_with(['#', ';']) {
            lines.push("");
        } else if option_indent.is_some_and(|option| indent > option) {
            lines.push(line);
        } else {
            option_indent = (!bare.starts_with('[')).then_some(indent);
            lines.push(bare);
        }
    }
    lines.join("\n") + "\n"
}

pub fn import(Sections(mut sections): Sections) -> Result<Draft> {
    let mut notes = Vec::new();
    let mut defaults = Options::from(DEFAULTS.map(|(key, text)| (key.into(), text.into())));
    defaults.extend(sections.remove("DEFAULT").unwrap_or_default());
    if sections.remove("daemon").is_some() {
        notes
            .push("[daemon] is left out: felis's main file has the routers and the logging".into());
    }
    ensure!(!sections.is_empty(), "there is no service in these files");

    let mut vips = ArrayOfTables::new();
    for (name, own) in sections {
        let mut service = Service {
            options: defaults.clone(),
            notes: Vec::new(),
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

    let mut root = Table::new();
    if vips.is_empty() {
        root.insert("vips", value(Array::new()));
    } else {
        root.insert("vips", Item::ArrayOfTables(vips));
    }
    Ok(Draft { root, notes })
}

struct Service {
    options: Options,
    notes: Vec<String>,
}

impl Service {
    /// A section's VIP. `None` for one that is switched off.
    fn vip(&mut self, name: &str) -> Result<Option<Table>> {
        let mut vip = Table::new();
        vip["name"] = value(commands::literal(name));
        vip["prefix"] = value(self.text("ip_prefix")?);
        if self.options.contains_key("custom_bird_reconfigure_cmd") {
            self.notes
                .push("custom_bird_reconfigure_cmd is left out; see `policy.on_change`".into());
        }

        if !self.flag("check_disabled")? {
            if !self.flag("ip_check_disabled")? {
                vip["require_local_address"] = value(true);
                vip["local_interface"] = value(self.text("interface")?);
            }
            vip["check"] = Item::Table(self.check()?);
        } else if self.text("on_disabled")? == "advertise" {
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
        let words = shlex::split(&self.text("check_cmd")?);
        let words = words
            .filter(|words| !words.is_empty())
            .context("check_cmd is empty, or has an open quote")?;
        let probe = commands::translate(&words, &mut self.notes);

        let interval = self.seconds("check_interval")?;
        let mut timeout = self
            .seconds("check_timeout")?
            .min(probe.timeout.unwrap_or(Duration::MAX));
        if timeout >= interval {
            timeout = interval * 9 / 10;
            self.notes.push(format!(
                "its timeout is cut to {timeout:?}, to be less than its interval"
            ));
        }

        let mut check = Table::new();
        check["type"] = value(probe.kind);
        check["interval"] = value(format!("{interval:?}"));
        check["timeout"] = value(format!("{timeout:?}"));
        check["rise"] = value(self.number("check_rise")?);
        check["fall"] = value(self.number("check_fail")?);
        check[probe.kind] = Item::Table(probe.table);
        Ok(check)
    }

    fn text(&self, key: &str) -> Result<String> {
        self.interpolated(key, 0)
    }

    /// An option's value as Python's `configparser` reads it: `%%` is a percent sign, and
    /// `%(name)s` another option.
    fn interpolated(&self, key: &str, depth: usize) -> Result<String> {
        const DEEPEST: usize = 10;
        const MAX_VALUE_BYTES: usize = 64 << 10;
        let mut rest = self
            .options
            .get(key)
            .with_context(|| format!("{key} is missing"))?
            .as_str();
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once('%') {
            ensure!(
                depth < DEEPEST && text.len() < MAX_VALUE_BYTES,
                "{key} refers to itself, or to too much"
            );
            text += before;
            if let Some(after) = after.strip_prefix('%') {
                text.push('%');
                rest = after;
            } else if let Some((name, after)) = after
                .strip_prefix('(')
                .and_then(|after| after.split_once(")s"))
            {
                text += &self.interpolated(&name.to_lowercase(), depth + 1)?;
                rest = after;
            } else {
                bail!("{key} has a lone %, which must be written %%");
            }
        }
        Ok(text + rest)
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
            .parse()
            .with_context(|| format!("{key} is not a whole number"))
    }

    fn seconds(&self, key: &str) -> Result<Duration> {
        commands::seconds(&self.text(key)?)
            .with_context(|| format!("{key} is not a number of seconds"))
    }
}
