//! Probing a configuration's checks outside the engine, for `felis check` and for `--safe`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::{Stream, StreamExt, stream};

use super::{ALLOWANCE_PERIOD, Environment, Probe};
use crate::{
    config::{Check, CheckSpec, Config, Name, Vip},
    engine::{Outcome, Report, count_vips},
    host::{SharedNetwork, privileges},
};

const AT_ONCE: usize = 64;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Tells one probe from all others.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckKey {
    /// The check's VIP. `None` for a top-level check.
    vip: Option<Name>,
    check: Name,
}

impl CheckKey {
    pub fn new(vip: &Vip, check: &Check) -> Self {
        Self {
            vip: (!check.is_shared).then(|| vip.name.clone()),
            check: check.name.clone(),
        }
    }
}

/// These checks, and those of every VIP that they count, each with its VIP.
pub fn with_counted<'a>(
    config: &'a Config,
    mut unvisited: Vec<(&'a Vip, &'a Check)>,
) -> BTreeMap<CheckKey, (&'a Vip, &'a Check)> {
    let mut counted = BTreeSet::new();
    let mut needed = BTreeMap::new();
    while let Some((vip, check)) = unvisited.pop() {
        needed.insert(CheckKey::new(vip, check), (vip, check));
        for name in check
            .counted_vips()
            .iter()
            .filter(|name| counted.insert(*name))
        {
            let other = &*config.vips[name];
            unvisited.extend(other.checks.iter().map(|check| (other, &**check)));
        }
    }
    needed
}

/// The host as it is now, with the VIPs of `config`.
pub async fn survey(config: &Config) -> Result<SharedNetwork> {
    let network = SharedNetwork::snapshot().await?;
    network.set_vips(config.prefixes(), config.pool_prefixes());
    Ok(network)
}

/// Runs each probe until it passes, up to the number of times that comes with it.
pub fn run(
    config: &Config,
    network: SharedNetwork,
    probes: Vec<(CheckKey, Probe, u32)>,
) -> impl Stream<Item = (CheckKey, Report)> + use<> {
    let environment = Environment::new(network, config, privileges::raise_limits());
    let reports = stream::iter(probes).map(move |(key, probe, attempts)| {
        let environment = environment.clone();
        async move { (key, until_pass(probe, attempts, &environment).await) }
    });
    reports.buffer_unordered(AT_ONCE)
}

async fn until_pass(mut probe: Probe, attempts: u32, environment: &Arc<Environment>) -> Report {
    let mut made = 0;
    loop {
        let report = probe.run(environment, None).await;
        made += 1;
        match report.outcome {
            // The daemon would try again too, and a `udp` check may need this long.
            Outcome::Unmade if made <= attempts => tokio::time::sleep(2 * ALLOWANCE_PERIOD).await,
            Outcome::Fail | Outcome::NoAddress if made < attempts => {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            _ => return report,
        }
    }
}

/// A report for each check that has a probe.
pub struct CheckReports(pub BTreeMap<CheckKey, Report>);

impl CheckReports {
    /// A check's report. That of a `vips` check is worked out from the reports of its VIPs.
    pub fn of(&mut self, vip: &Vip, check: &Check, config: &Config) -> Report {
        let key = CheckKey::new(vip, check);
        let CheckSpec::Quorum(quorum) = &check.spec else {
            return self.0[&key].clone();
        };
        if let Some(known) = self.0.get(&key) {
            return known.clone();
        }
        let verdicts: Vec<_> = quorum
            .names
            .iter()
            .map(|name| self.verdict(&config.vips[name], config))
            .collect();
        let report = count_vips(quorum, &verdicts, Instant::now());
        self.0.insert(key, report.clone());
        report
    }

    pub fn verdict(&mut self, vip: &Vip, config: &Config) -> Option<bool> {
        let outcomes: Vec<_> = vip
            .checks
            .iter()
            .map(|check| self.of(vip, check, config).outcome)
            .collect();
        vip.verdict(&|at, negated| outcomes[at].verdict(negated))
    }
}
