//! `felis reload`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufWriter, Write},
    time::Duration,
};

use anyhow::Result;
use http::Method;

use super::{
    answer::Answer,
    arguments,
    client::{Client, refusal},
    table::printable,
};
use crate::{
    config::Name,
    engine::Health,
    status::view::{Reload, ReloadOutcome, Rename, Status},
    text::some_of,
};

pub fn run(client: &Client, options: &arguments::Reload, out: &mut impl Write) -> Result<Answer> {
    let before = options
        .wait
        .then(|| client.get::<Status>("/status"))
        .transpose()?;

    // An older daemon refuses the parameter, even if it is false.
    let safe = if options.safe { "&safe=true" } else { "" };
    let path = format!("/api/v1/reload?dry_run={}{safe}", options.dry_run);
    let (status, body) = client.fetch(Method::POST, &path, None)?;
    let report: Reload = serde_json::from_slice(&body).map_err(|_| refusal(status, &body))?;
    warn_of_other_file(options, &report)?;
    print_problems(&report)?;
    print_plan(&report, out)?;

    let mut is_success = report.outcome.is_success();
    if let Some(before) = before
        && report.outcome != ReloadOutcome::Rejected
    {
        is_success &= wait(client, &before, &report, out)?;
    }
    Ok(is_success.into())
}

/// Warns if the daemon has read another file than `--config`, which only says where the socket is.
fn warn_of_other_file(options: &arguments::Reload, report: &Reload) -> io::Result<()> {
    if let (Some(given), Some(running)) = (&options.daemon.config, &report.path)
        && given.canonicalize().ok() != running.canonicalize().ok()
    {
        let given = given.display();
        let running = printable(&running.to_string_lossy());
        writeln!(
            io::stderr(),
            "warning: this is about {running}, the daemon's own file. \
             {given} only says where the socket is; try it with `felis validate --config`"
        )?;
    }
    Ok(())
}

fn print_problems(report: &Reload) -> io::Result<()> {
    for warning in &report.warnings {
        writeln!(io::stderr(), "warning: {}", printable(warning))?;
    }
    if let Some(error) = &report.error {
        let outcome = report.outcome.as_str();
        writeln!(
            io::stderr(),
            "error: reload {outcome}: {}",
            printable(error)
        )?;
    }
    Ok(())
}

fn print_plan(report: &Reload, out: &mut impl Write) -> io::Result<()> {
    let file = report
        .path
        .as_ref()
        .map(|path| format!(" ({})", printable(&path.to_string_lossy())))
        .unwrap_or_default();
    let heading = match report.outcome {
        ReloadOutcome::Rejected => "rejected: nothing has changed".into(),
        ReloadOutcome::Unchanged => format!("unchanged: the file means what already runs{file}"),
        _ if report.dry_run => {
            format!("dry run: nothing has changed, and a reload would make this plan{file}")
        }
        outcome => format!("{}: generation {}", outcome.as_str(), report.generation),
    };
    let mut out = BufWriter::new(out);
    writeln!(out, "{heading}")?;

    let pending: BTreeSet<_> = report.pending.iter().collect();
    let withdrawn: BTreeMap<_, _> = report
        .withdrawn
        .iter()
        .map(|withdrawal| (&withdrawal.vip, &withdrawal.prefixes))
        .collect();
    let mut print = |action: &str, vip: &Name| {
        write!(out, "  {}{}", printable(action), printable(vip))?;
        if pending.contains(vip) {
            write!(out, "  (pending: its new checks run in shadow)")?;
        }
        if let Some(prefixes) = withdrawn.get(vip) {
            write!(
                out,
                "  WITHDRAWS {}",
                some_of(prefixes.iter().map(ToString::to_string))
            )?;
        }
        writeln!(out)
    };
    for vip in report.without_renames(&report.added) {
        print("added   ", vip)?;
    }
    for vip in report.without_renames(&report.removed) {
        print("removed ", vip)?;
    }
    for Rename { from, to } in &report.renamed {
        print(&format!("renamed {from} to "), to)?;
    }
    for vip in &report.changed {
        print("changed ", vip)?;
    }

    if let Some(level) = &report.log_level {
        writeln!(out, "  logging.level becomes {}", printable(level))?;
    }
    out.flush()
}

/// Waits until nothing is pending. Returns whether every changed VIP that was healthy still is.
fn wait(client: &Client, before: &Status, report: &Reload, out: &mut impl Write) -> Result<bool> {
    while !client
        .get::<Status>("/status?limit=0")?
        .config
        .pending_vips
        .is_empty()
    {
        std::thread::sleep(Duration::from_millis(100));
    }

    let healthy = before
        .vips
        .iter()
        .filter(|vip| vip.health_name == Health::Healthy);
    let were_healthy: BTreeSet<_> = healthy.map(|vip| &vip.name).collect();
    let changed = report.changed.iter().chain(&report.pending);
    let mut at_stake: BTreeSet<_> = changed.filter(|name| were_healthy.contains(name)).collect();
    for rename in &report.renamed {
        if were_healthy.contains(&rename.from) {
            at_stake.insert(&rename.to);
        }
    }

    let mut harmed = client.get::<Status>("/status")?.vips;
    harmed.retain(|vip| at_stake.contains(&vip.name) && vip.health_name != Health::Healthy);
    for vip in &harmed {
        let health = vip.health_name.as_str();
        let line = format!(
            "{} was healthy, and is now {health}: {}",
            vip.name, vip.reason
        );
        writeln!(out, "{}", printable(&line))?;
    }
    writeln!(out, "nothing is pending")?;
    Ok(harmed.is_empty())
}
