//! `--safe`: trying a configuration's checks before it is applied.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use ipnet::IpNet;

use super::node::managed_addresses;
use crate::{
    clock::Heartbeat,
    config::{Check, Config, Name, Vip},
    engine::{Health, Outcome, Report, VipStatus},
    host::{AddressManager, ManagedAddress, Netlink, threads},
    probe::{
        Probe, ProbeBuilder,
        one_shot::{self, CheckKey, CheckReports},
    },
    text::{one_line, some_of},
};

/// How long all the probes together may take. A check that has had no turn by then has no verdict.
const TRIAL_TIMEOUT: Duration = Duration::from_mins(1);
/// How often a check that fails is tried, unless its `fall` is lower.
const MAX_ATTEMPTS: u32 = 3;
/// Sets the trial's addresses apart from the daemon's, which would remove them.
const TRIAL_MARK: u32 = 1 << 17;

/// What runs now, as far as a trial needs to know it.
#[derive(Default)]
pub struct CheckTrial {
    healthy_names: HashSet<Name>,
    healthy_prefixes: HashSet<IpNet>,
    /// The VIPs whose verdicts stand for the checks that do not change. Any other check is probed.
    running: BTreeMap<Name, Arc<VipStatus>>,
}

impl CheckTrial {
    pub fn against(vips: Vec<Arc<VipStatus>>) -> Self {
        let mut trial = Self::default();
        for vip in vips {
            if vip.health == Health::Healthy {
                trial.protect(&vip.name, &vip.latest().prefixes);
            }
            trial.running.insert(vip.name.clone(), vip);
        }
        trial
    }

    /// Demands that a VIP with this name, or with any of these prefixes, is healthy.
    pub fn protect(&mut self, name: &Name, prefixes: &[IpNet]) {
        self.healthy_names.insert(name.clone());
        self.healthy_prefixes.extend(prefixes);
    }

    /// Fails, and says why, if a VIP that is healthy would not be so under `wanted`.
    pub fn run(
        &self,
        wanted: &Config,
        builder: &mut ProbeBuilder,
        heartbeat: &Heartbeat,
    ) -> Result<()> {
        let protected: Vec<&Vip> = wanted
            .vips
            .values()
            .map(Arc::as_ref)
            .filter(|vip| self.protects(vip))
            .collect();
        let checks = protected
            .iter()
            .flat_map(|vip| vip.checks.iter().map(|check| (*vip, &**check)));

        let mut reports = CheckReports(BTreeMap::new());
        let (mut probes, mut addresses) = (Vec::new(), Vec::new());
        for (key, (vip, check)) in one_shot::with_counted(wanted, checks.collect()) {
            if !check.counted_vips().is_empty() {
                continue;
            }
            if let Some(report) = self.standing_report(vip, check) {
                reports.0.insert(key, report);
            } else if let Some(probe) = builder.build(&Arc::new(check.clone()))? {
                let detail = format!("no result within {TRIAL_TIMEOUT:?}");
                reports
                    .0
                    .insert(key.clone(), Report::unmade(detail, Instant::now()));
                probes.push((key, probe, check.fall.min(MAX_ATTEMPTS)));
                addresses.extend(managed_addresses(vip));
            }
        }
        let probing = probe(wanted, probes, addresses, &mut reports);
        threads::runtime()?.block_on(async {
            tokio::select! {
                result = probing => result,
                () = heartbeat.keep_beating() => Ok(()),
            }
        })?;

        let harmed = protected
            .iter()
            .filter_map(|vip| describe_harm(vip, wanted, &mut reports));
        let harmed = some_of(harmed);
        ensure!(
            harmed.is_empty(),
            "a healthy VIP would stop being healthy: {harmed}. Nothing has changed; without --safe it is applied all the same"
        );
        Ok(())
    }

    fn protects(&self, vip: &Vip) -> bool {
        self.healthy_names.contains(&vip.name)
            || vip
                .prefixes
                .iter()
                .any(|prefix| self.healthy_prefixes.contains(prefix))
    }

    /// The verdict of a check that runs already, as a report. `None` if there is none yet.
    fn standing_report(&self, vip: &Vip, check: &Check) -> Option<Report> {
        let run = self
            .running
            .get(&vip.name)?
            .all_runs()
            .find(|run| *run.check == *check)?;
        let last = run.last.clone()?;
        let outcome = match run.streak.health {
            Health::Unknown => return None,
            Health::Healthy => Outcome::Pass,
            Health::Unhealthy if last.outcome == Outcome::NoAddress => Outcome::NoAddress,
            Health::Unhealthy => Outcome::Fail,
        };
        Some(Report { outcome, ..last })
    }
}

/// Runs the probes. The managed addresses that the host lacks are on it for that long.
async fn probe(
    wanted: &Config,
    probes: Vec<(CheckKey, Probe, u32)>,
    addresses: Vec<ManagedAddress>,
    reports: &mut CheckReports,
) -> Result<()> {
    let network = one_shot::survey(wanted).await?;
    let mark = AddressManager::mark_for(&wanted.paths.state_dir) ^ TRIAL_MARK;
    let mut manager = AddressManager::new(Netlink::open()?, network.clone(), mark);
    for address in addresses {
        manager.keep(address, None);
    }
    let mut errors = manager.converge().await;
    if errors.is_empty() {
        let results =
            one_shot::run(wanted, network, probes).take_until(tokio::time::sleep(TRIAL_TIMEOUT));
        reports.0.extend(results.collect::<Vec<_>>().await);
    }
    manager.forget_all();
    errors.extend(manager.converge().await);
    ensure!(
        errors.is_empty(),
        "cannot try the checks: {}",
        some_of(errors)
    );
    Ok(())
}

/// A phrase such as `web (check http: connection refused)`. `None` if the VIP is healthy.
fn describe_harm(vip: &Vip, wanted: &Config, reports: &mut CheckReports) -> Option<String> {
    if reports.verdict(vip, wanted) == Some(true) {
        return None;
    }
    let mut all: Vec<_> = vip
        .checks
        .iter()
        .map(|check| (&check.name, reports.of(vip, check, wanted)))
        .collect();
    // With a negated check, it may be a pass that does the harm.
    if all
        .iter()
        .any(|(_, report)| report.outcome != Outcome::Pass)
    {
        all.retain(|(_, report)| report.outcome != Outcome::Pass);
    }
    let causes: Vec<_> = all
        .iter()
        .map(|(name, report)| format!("check {name}: {}", one_line(&report.detail)))
        .collect();
    Some(format!("{} ({})", vip.name, causes.join("; ")))
}
