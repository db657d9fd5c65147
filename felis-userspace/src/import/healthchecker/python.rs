//! Text as Python's `configparser`, `shlex` and `ipaddress` read it. The crates for these formats
//! differ from them on comments, backslashes and indentation.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::{IpNet, ipv4_mask_to_prefix};

pub(super) type Options = BTreeMap<String, String>;

/// The sections of all the files so far. A later file adds to an earlier one.
#[derive(Default)]
pub struct IniSections(pub(super) BTreeMap<String, Options>);

impl IniSections {
    pub fn add_file(&mut self, text: &str) -> Result<()> {
        let mut section: Option<&mut Options> = None;
        // The option that a line continues if it is indented more than this.
        let mut open_option: Option<(String, usize)> = None;
        for (number, line) in (1..).zip(text.lines()) {
            let bare = line.trim();
            let indent = line.chars().take_while(|c| c.is_whitespace()).count();
            if bare.starts_with(['#', ';']) {
                continue;
            }
            if let (Some(options), Some((key, open_indent))) = (&mut section, &open_option)
                && (bare.is_empty() || indent > *open_indent)
            {
                options.entry(key.clone()).or_default().extend(["\n", bare]);
            } else if let Some((name, _comment)) = bare
                .strip_prefix('[')
                .and_then(|rest| rest.rsplit_once(']'))
            {
                section = Some(self.0.entry(name.into()).or_default());
                open_option = None;
            } else if !bare.is_empty() {
                let options = section
                    .as_mut()
                    .with_context(|| format!("line {number} comes before any [section]"))?;
                let (key, value) = bare
                    .split_once(['=', ':'])
                    .with_context(|| format!("line {number} has no `=`"))?;
                let key = key.trim_end().to_lowercase();
                options.insert(key.clone(), value.trim_start().into());
                open_option = Some((key, indent));
            }
        }
        Ok(())
    }
}

/// An option's value, in which `%%` is a percent sign, and `%(name)s` another option.
pub(super) fn interpolated(options: &Options, key: &str, depth: usize) -> Result<String> {
    const MAX_DEPTH: usize = 10;
    const MAX_VALUE_BYTES: usize = 64 << 10;
    let mut rest = options
        .get(key)
        .with_context(|| format!("{key} is missing"))?
        .trim_end();
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once('%') {
        ensure!(
            depth < MAX_DEPTH && text.len() < MAX_VALUE_BYTES,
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
            text += &interpolated(options, &name.to_lowercase(), depth + 1)?;
            rest = after;
        } else {
            bail!("{key} has a lone %, which must be written %%");
        }
    }
    Ok(text + rest)
}

/// A command's words. Unlike in a shell, `#` starts no comment, and a backslash joins no lines.
/// `None` if a quote is left open.
pub(super) fn words(command: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = command.chars().peekable();
    while let Some(character) = characters.next() {
        let literal = match (quote, character) {
            (None, ' ' | '\t' | '\r' | '\n') => {
                words.extend(word.take());
                continue;
            }
            (None, '\'' | '"') => {
                quote = Some(character);
                None
            }
            (Some(open), _) if open == character => {
                quote = None;
                None
            }
            (None, '\\') => Some(characters.next()?),
            (Some('"'), '\\') => characters
                .next_if(|next| matches!(next, '"' | '\\'))
                .or(Some('\\')),
            _ => Some(character),
        };
        word.get_or_insert_default().extend(literal);
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

pub(super) fn seconds(text: &str) -> Option<Duration> {
    let seconds = text.trim().replace('_', "").parse().ok()?;
    Duration::try_from_secs_f64(seconds)
        .ok()
        .filter(|time| !time.is_zero())
}

/// An address, alone or with a length, a netmask or a host mask.
pub(super) fn prefix(text: &str) -> Option<IpNet> {
    let Some((address, mask)) = text.split_once('/') else {
        return text.parse::<IpAddr>().ok().map(IpNet::from);
    };
    let length = match mask.parse::<Ipv4Addr>() {
        Ok(mask) => ipv4_mask_to_prefix(mask)
            .or_else(|_| ipv4_mask_to_prefix(!mask))
            .ok()?,
        Err(_) => mask.parse().ok()?,
    };
    IpNet::new(address.parse().ok()?, length).ok()
}
