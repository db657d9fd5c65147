//! `felis reload`.

use std::{collections::BTreeSet, io::Write, time::Duration};

use anyhow::Result;
use http::Method;

use super::{
    Answer, arguments,
    client::{Client, refusal},
    table::printable,
};
use crate::{
    config::Name,
    engine::Health,
    status::view::{Reload, ReloadOutcome, Status},
    text::some_of,
};

pub fn run(options: &arguments::Reload, out: &mut impl Write) -> Result<Answer> {
    let client = Client::new(&options.daemon)?;
    let before = options
        .wait
        .then(|| client.get::<Status>("/status"))
        .transpose()?;
    let (status, body) = client.fetch(
        Method::POST,
        &format!("/api/v1/reload?dry_run={}", options.dry_run),
        None,
    )?;
    let report: Reload = serde_json::from_slice(&body).map_err(|_| refusal(status, &body))?;
    print(&report, out)?;
    match before {
        Some(before) if report.outcome != ReloadOutcome::Rejected => {
            Ok((wait(&client, &before, &report, out)? && report.outcome.is_success()).into())
        }
        _ => Ok(report.outcome.is_success().into()),
    }
}

fn print(report: &Reload, out: &mut impl Write) -> Result<()> {
    for warning in &report.warnings {
        writeln!(std::io::stderr(), "warning: {}", printable(warning))?;
    }
    if let Some(error) = &report.error {
        writeln!(
            std::io::stderr(),
            "error: reload {}: {}",
            report.outcome.as_str(),
            printable(error)
        )?;
    }
    let heading = match report.outcome {
        ReloadOutcome::Rejected => "rejected: nothing has changed".into(),
        ReloadOutcome::Unchanged => "unchanged: the file means what already runs".into(),
        _ if report.dry_run => {
            "dry run: nothing has changed, and a reload would make this plan".into()
        }
        outcome => format!("{}: generation {}", outcome.as_str(), report.generation),
    };
    let mut out = std::io::BufWriter::new(out);
    writeln!(out, "{heading}")?;
    let pending: BTreeSet<_> = report.pending.iter().collect();
    let withdrawn: std::collections::BTreeMap<_, _> = report
        .withdrawn
        .iter()
        .map(|w| (&w.vip, &w.prefixes))
        .collect();
    for (what, names) in [
        ("added", &report.added),
        ("removed", &report.removed),
        ("changed", &report.changed),
    ] {
        for name in names {
            let shadow = if pending.contains(name) {
                "  (pending: its new checks run in shadow)"
            } else {
                ""
            };
            let routes = withdrawn.get(name).map(|prefixes| {
                format!(
                    "  WITHDRAWS {}",
                    some_of(prefixes.iter().map(ToString::to_string))
                )
            });
            writeln!(
                out,
                "  {what:8}{}{shadow}{}",
                printable(name),
                routes.unwrap_or_default()
            )?;
        }
    }
    if let Some(level) = &report.log_level {
        writeln!(out, "  logging.level becomes {}", printable(level))?;
    }
    Ok(out.flush()?)
}

/// Returns whether every changed VIP that was healthy still is.
fn wait(client: &Client, before: &Status, report: &Reload, out: &mut impl Write) -> Result<bool> {
    while !client
        .get::<Status>("/status?limit=0")?
        .config
        .pending_vips
        .is_empty()
    {
        std::thread::sleep(Duration::from_millis(100));
    }
    let changed: BTreeSet<&Name> = report.changed.iter().chain(&report.pending).collect();
    let at_stake = before
        .vips
        .iter()
        .filter(|vip| vip.health_name == Health::Healthy && changed.contains(&vip.name));
    let at_stake: BTreeSet<_> = at_stake.map(|vip| &vip.name).collect();
    let mut after = client.get::<Status>("/status")?.vips;
    after.retain(|vip| at_stake.contains(&vip.name) && vip.health_name != Health::Healthy);
    for vip in &after {
        writeln!(
            out,
            "{}",
            printable(&format!(
                "{} was healthy, and is now {}: {}",
                vip.name,
                vip.health_name.as_str(),
                vip.reason
            ))
        )?;
    }
    writeln!(out, "nothing is pending")?;
    Ok(after.is_empty())
}
