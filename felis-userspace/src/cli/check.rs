//! `felis check`: every check once, through the probes that the daemon uses.

use std::{io::Write, sync::Arc};

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use serde::Serialize;

use super::{
    answer::{Answer, UsageError},
    arguments::{self, Format},
    config_file, table,
};
use crate::{
    config::{Check, Config, Name, Vip},
    engine::{Health, Outcome, Report},
    host::{privileges, threads},
    probe::{
        ProbeBuilder,
        one_shot::{self, CheckReports},
    },
    status::view,
    text::one_line,
};

#[derive(Serialize)]
struct VipResult {
    name: Name,
    health_name: Health,
    checks: Vec<view::CheckResult>,
}

pub fn run(options: &arguments::Check, out: &mut impl Write) -> Result<Answer> {
    let mut builder = ProbeBuilder::default();
    let config = config_file::load(&options.file, &mut builder)?;
    #[cfg(feature = "kubernetes")]
    let config = {
        let is_in_the_file = |name: &String| config.vips.contains_key(name.as_str());
        if !options.vips.is_empty() && options.vips.iter().all(is_in_the_file) {
            config
        } else {
            super::cluster::with_services(config, &mut builder)?
        }
    };
    let selected = select(&config, options)?;
    let mut probes = Vec::new();
    let asked_for = selected
        .iter()
        .flat_map(|Selected { vip, checks }| checks.iter().map(|check| (*vip, *check)));
    for (key, (_, check)) in one_shot::with_counted(&config, asked_for.collect()) {
        let mut check = check.clone();
        check.timeout = options.timeout.unwrap_or(check.timeout);
        if options.skip_local_address {
            check.guard = None;
        }
        if let Some(probe) = builder.build(&Arc::new(check))? {
            probes.push((key, probe, 1));
        }
    }
    act_as_the_daemon(&config).context("cannot take on the daemon's privileges")?;
    let mut results = threads::runtime()?.block_on(async {
        let network = one_shot::survey(&config).await?;
        anyhow::Ok(CheckReports(
            one_shot::run(&config, network, probes).collect().await,
        ))
    })?;

    let mut verdicts = Vec::new();
    for Selected { vip, checks } in &selected {
        let reports: Vec<_> = checks
            .iter()
            .map(|check| results.of(vip, check, &config))
            .collect();
        verdicts.push(verdict(vip, checks, &reports));
    }
    let healthy = verdicts
        .iter()
        .all(|vip| vip.health_name == Health::Healthy);

    match options.format {
        Format::Json => writeln!(
            out,
            "{:#}",
            serde_json::json!({ "healthy": healthy, "vips": verdicts })
        )?,
        Format::Text => print_table(&verdicts, out)?,
    }
    Ok(healthy.into())
}

/// Becomes the daemon's user, so that a command that passes here passes there. That user owns the
/// state directory.
fn act_as_the_daemon(config: &Config) -> std::io::Result<()> {
    privileges::become_owner_of(&config.paths.state_dir)?;
    reduce_privileges(config)
}

/// Leaves this thread only the capabilities that the daemon keeps.
pub(super) fn reduce_privileges(config: &Config) -> std::io::Result<()> {
    privileges::reduce(&privileges::NeededPrivileges {
        filter: config.xdp.enabled,
        low_port: false,
        files: Vec::new(),
    })?;
    Ok(())
}

fn print_table(verdicts: &[VipResult], out: &mut impl Write) -> std::io::Result<()> {
    let mut rows = Vec::new();
    for vip in verdicts {
        for check in &vip.checks {
            let took = format!("{:.1}ms", check.duration_seconds * 1e3);
            rows.push(
                [&vip.name, &*check.name, &check.result, &took, &check.detail].map(String::from),
            );
        }
        rows.push([&vip.name, "(verdict)", vip.health_name.as_str(), "", ""].map(String::from));
    }
    table::print(out, ["VIP", "CHECK", "RESULT", "TOOK", "DETAIL"], rows)
}

/// A VIP, and those of its checks that were asked for.
struct Selected<'a> {
    vip: &'a Vip,
    checks: Vec<&'a Check>,
}

fn select<'a>(config: &'a Config, options: &arguments::Check) -> Result<Vec<Selected<'a>>> {
    if let Some(name) = options
        .vips
        .iter()
        .find(|name| !config.vips.contains_key(name.as_str()))
    {
        bail!(UsageError(format!(
            "{} no VIP named `{}`",
            if config.kubernetes.is_some() {
                "the file and the cluster have"
            } else {
                "the file has"
            },
            one_line(name)
        )));
    }
    let has_no_checks = |name: &&String| config.vips[name.as_str()].checks.is_empty();
    if let Some(name) = options.vips.iter().find(has_no_checks) {
        bail!("{name} has no checks, or no endpoint that this node would probe");
    }

    let is_among = |names: &[String], name: &str| {
        names.is_empty() || names.iter().any(|wanted| wanted == name)
    };
    let mut selected = Vec::new();
    for vip in config
        .vips
        .values()
        .filter(|vip| is_among(&options.vips, &vip.name))
    {
        let checks = vip.checks.iter().map(|check| &**check);
        let checks: Vec<_> = checks
            .filter(|check| is_among(&options.names, &check.name))
            .collect();
        if !checks.is_empty() {
            selected.push(Selected { vip, checks });
        }
    }

    for name in &options.names {
        let mut checks = selected.iter().flat_map(|selected| &selected.checks);
        if !checks.any(|check| *check.name == **name) {
            bail!(UsageError(format!(
                "no VIP in question has a check named `{}`",
                one_line(name)
            )));
        }
    }
    Ok(selected)
}

/// A VIP's verdict: by its policy if every check was run, and otherwise by whether all that were
/// run passed.
fn verdict(vip: &Vip, checks: &[&Check], reports: &[Report]) -> VipResult {
    let all = || Some(reports.iter().all(|report| report.outcome == Outcome::Pass));
    let verdict = if checks.len() == vip.checks.len() {
        vip.verdict(&|at, negated| reports[at].outcome.verdict(negated))
    } else {
        all()
    };
    let checks = checks
        .iter()
        .zip(reports)
        .map(|(check, report)| view::CheckResult::new(check.name.clone(), report));
    VipResult {
        name: vip.name.clone(),
        health_name: Health::of(verdict),
        checks: checks.collect(),
    }
}
