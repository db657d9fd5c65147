//! The engine's state, as a successor is handed it. Definitions are not in it: the successor reads
//! those from the files that they came from.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    cluster_state::ClusterState,
    drain::{Drain, Drains},
    effect::Effect,
    health::{CheckId, CheckRun, Failure, Latency, Streak},
    job::HookRecord,
    machine::Engine,
    prefix_group::PrefixGroup,
    report::{Measurements, Outcome, Report},
    running_checks::RunningChecks,
    saved_policy::{SavedHold, SavedHooks},
    state::VipState,
    vip::{Shadow, VipStatus},
    weight::RampStep,
};
use crate::{
    clock::Moment,
    config::{Check, Family, Name, PerFamily, ProbeTargets, Vips},
};

#[derive(Serialize, Deserialize)]
pub struct SavedEngine {
    pub drains: Drains,
    priority_files: Vec<PathBuf>,
    last_check: CheckId,
    vips: Vec<SavedVip>,
    #[serde(default)]
    hooks: SavedHooks,
    #[serde(default)]
    cluster: ClusterState,
    #[serde(default)]
    lacks_default_route: PerFamily<bool>,
    has_session_since: Option<Moment>,
}

#[derive(Serialize, Deserialize)]
struct SavedVip {
    name: Name,
    state: VipState,
    since: Moment,
    reason: Arc<str>,
    transitions: [u64; 3],
    checks: Vec<SavedRun>,
    shadow_checks: Option<Vec<SavedRun>>,
    #[serde(rename = "cohorts")]
    groups: Vec<SavedPrefixGroup>,
    hold: Option<SavedHold>,
    lifted_drain: Option<Arc<Drain>>,
    hook_record: Option<Box<HookRecord>>,
    ramp_step: Option<RampStep>,
}

#[derive(Serialize, Deserialize)]
struct SavedRun {
    id: CheckId,
    name: Name,
    streak: Streak,
    totals: [u64; 3],
    last: Option<SavedReport>,
    latency: Option<Box<Latency>>,
    #[serde(default)]
    near_misses: Vec<SavedFailure>,
    started: Moment,
    evidence_at: Moment,
}

#[derive(Serialize, Deserialize)]
struct SavedFailure {
    at: Moment,
    detail: Arc<str>,
}

#[derive(Serialize, Deserialize)]
struct SavedReport {
    outcome: Outcome,
    detail: Cow<'static, str>,
    finished_at: Moment,
    took: Duration,
    measurements: Measurements,
}

#[derive(Serialize, Deserialize)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "each is a field of the format"
)]
struct SavedPrefixGroup {
    prefixes: Arc<[IpNet]>,
    has_route: bool,
    dropping: bool,
    probation: Option<BTreeMap<CheckId, Streak>>,
    awaits_switch: bool,
    #[serde(default)]
    awaits_verdict: bool,
    withdrawn_at: Option<Moment>,
}

/// What the saved VIPs were defined by.
pub struct Definitions<'a> {
    pub latest: &'a Vips,
    /// The definitions that govern the VIPs whose latest is in shadow, by the VIPs' present names.
    pub governing: &'a Vips,
    /// Where the checks of each Service were going.
    pub targets: &'a BTreeMap<Name, ProbeTargets>,
}

impl SavedEngine {
    pub fn of(engine: &Engine) -> Self {
        Self {
            drains: engine.conditions.drains.clone(),
            priority_files: engine.conditions.priority_files.iter().cloned().collect(),
            last_check: engine.running_checks.last_id,
            vips: engine
                .vips
                .values()
                .map(|vip| SavedVip::of(vip, &engine.running_checks))
                .collect(),
            hooks: SavedHooks::of(&engine.hooks),
            cluster: engine.conditions.cluster.clone(),
            lacks_default_route: engine.conditions.lacks_default_route,
            has_session_since: engine.conditions.has_session_since.map(Moment::from),
        }
    }

    /// Rebuilds the engine. Its first `carry_out` tells the actuators all that the saved engine had
    /// told its own.
    pub fn restore(self, definitions: &Definitions) -> Result<Engine> {
        let mut engine = Engine::new(self.drains);
        engine.conditions.priority_files.extend(self.priority_files);
        engine.conditions.cluster = self.cluster;
        engine.conditions.lacks_default_route = self.lacks_default_route;
        engine.conditions.has_session_since = self.has_session_since.map(Moment::into);
        for (name, endpoint_state) in &mut engine.conditions.cluster.endpoint_states {
            endpoint_state.targets = definitions.targets.get(name).cloned();
        }
        engine.running_checks.last_id = self.last_check;
        engine.hooks = self.hooks.restore(&mut engine.effects);

        for saved in self.vips {
            let name = saved.name.clone();
            let status = saved
                .restore(definitions, &mut engine)
                .with_context(|| format!("VIP {name}"))?;
            adopt(&mut engine, status);
        }
        // Then the routes go out as one change.
        engine
            .effects
            .sort_by_key(|effect| !matches!(effect, Effect::Open(_)));
        Ok(engine)
    }
}

fn adopt(engine: &mut Engine, status: VipStatus) {
    let name = status.name.clone();
    let effects = &mut engine.effects;
    for group in &status.groups {
        for &prefix in group.prefixes.iter() {
            effects.push(if group.dropping {
                Effect::Close(prefix)
            } else {
                Effect::Open(prefix)
            });
            if group.route.is_some() {
                effects.push(Effect::Route(prefix, group.route.clone()));
            }
        }
    }
    for run in status.all_runs() {
        engine.running_checks.add(&name, run, effects);
        if run.check.counted_vips().is_empty() {
            engine.expiries.insert((run.expires_at(), run.id));
        }
        if run.targets.is_some() {
            effects.push(Effect::Retarget {
                id: run.id,
                check: run.check.clone(),
                targets: run.targets.clone(),
            });
        }
    }
    for claim in &status.claims() {
        engine.claims.take(claim, &name, effects);
    }
    if let Some(at) = status.deadline() {
        engine.timers.insert((at, name.clone()));
    }
    effects.push(Effect::Touched(name.clone()));
    engine.vips.insert(name, status);
}

impl SavedVip {
    fn of(status: &VipStatus, running_checks: &RunningChecks) -> Self {
        let save = |run: &CheckRun| {
            let newer = running_checks
                .shared_run(run.id)
                .filter(|original| original.turns() > run.turns());
            SavedRun::of(newer.unwrap_or(run))
        };
        let save_all = |runs: &[CheckRun]| runs.iter().map(save).collect();
        Self {
            name: status.name.clone(),
            state: status.state,
            since: status.since.into(),
            reason: status.transition_reason.clone(),
            transitions: status.transitions,
            checks: save_all(&status.runs),
            shadow_checks: status.shadow.as_ref().map(|shadow| save_all(&shadow.runs)),
            groups: status.groups.iter().map(SavedPrefixGroup::of).collect(),
            hold: status.hold.as_deref().map(SavedHold::of),
            lifted_drain: status.lifted_drain.clone(),
            hook_record: status.hook_record.clone(),
            ramp_step: status.ramp_step,
        }
    }

    fn restore(self, definitions: &Definitions, engine: &mut Engine) -> Result<VipStatus> {
        let find = |vips: &Vips| {
            vips.get(&self.name)
                .cloned()
                .context("it has no definition")
        };
        let latest = find(definitions.latest)?;
        let governing = if self.shadow_checks.is_some() {
            find(definitions.governing)?
        } else {
            latest.clone()
        };

        let mut status = VipStatus::new(governing.clone(), self.since.into());
        status.name = self.name;
        status.state = self.state;
        status.transition_reason = self.reason;
        status.transitions = self.transitions;
        status.hold = self.hold.map(|hold| Box::new(hold.restore()));
        status.lifted_drain = self.lifted_drain;
        status.hook_record = self.hook_record;
        status.ramp_step = self.ramp_step;
        let targets = definitions.targets.get(&status.name);
        let mut restore_runs =
            |mut saved: Vec<SavedRun>, checks: &mut dyn Iterator<Item = &Arc<Check>>| {
                let mut runs = Vec::with_capacity(saved.len());
                for check in checks {
                    let mut run = match saved.iter().position(|run| run.name == check.name) {
                        Some(position) => saved.swap_remove(position).restore(check.clone()),
                        // 0.2.0 ran no checks for a Service without endpoints.
                        None if latest.is_service => CheckRun::new(
                            engine.running_checks.next_id(),
                            check.clone(),
                            self.since.into(),
                        ),
                        None => bail!("its check {} has no state", check.name),
                    };
                    if check.follows_endpoints {
                        run.targets = targets.cloned();
                    }
                    runs.push(run);
                }
                Ok(runs)
            };
        let runs = restore_runs(self.checks, &mut governing.checks.iter())?;
        if let Some(saved) = self.shadow_checks {
            let is_new = |check: &&Arc<Check>| !governing.checks.contains(check);
            status.shadow = Some(Box::new(Shadow {
                runs: restore_runs(saved, &mut latest.checks.iter().filter(is_new))?,
                definition: latest.clone(),
            }));
        }
        status.runs = runs;

        let groups = self
            .groups
            .iter()
            .flat_map(|saved| saved.restore().map(|group| (group, saved.has_route)));
        let routed: Vec<bool>;
        (status.groups, routed) = groups.unzip();
        status.groups.shrink_to_fit();
        let wanted = status.recall(&engine.conditions);
        for (group, has_route) in status.groups.iter_mut().zip(routed) {
            if has_route {
                group.route.clone_from(&wanted[group.family()]);
            }
        }
        Ok(status)
    }
}

impl SavedRun {
    fn of(run: &CheckRun) -> Self {
        let near_misses = run.near_misses.as_deref().unwrap_or_default().iter();
        let near_misses = near_misses.map(|failure| SavedFailure {
            at: failure.at.into(),
            detail: failure.detail.clone(),
        });
        Self {
            id: run.id,
            name: run.check.name.clone(),
            streak: run.streak,
            totals: run.totals,
            last: run.last.as_ref().map(|report| SavedReport {
                outcome: report.outcome,
                detail: report.detail.clone(),
                finished_at: report.finished_at.into(),
                took: report.took,
                measurements: report.measurements,
            }),
            latency: run.latency.clone(),
            near_misses: near_misses.collect(),
            started: run.started.into(),
            evidence_at: run.evidence_at.into(),
        }
    }

    fn restore(self, check: Arc<Check>) -> CheckRun {
        let near_misses = self.near_misses.into_iter().map(|failure| Failure {
            at: failure.at.into(),
            detail: failure.detail,
        });
        CheckRun {
            id: self.id,
            check,
            targets: None,
            streak: self.streak,
            totals: self.totals,
            last: self.last.map(|report| Report {
                outcome: report.outcome,
                detail: report.detail,
                finished_at: report.finished_at.into(),
                took: report.took,
                measurements: report.measurements,
            }),
            latency: self.latency,
            near_misses: (near_misses.len() > 0).then(|| near_misses.collect()),
            started: self.started.into(),
            evidence_at: self.evidence_at.into(),
        }
    }
}

impl SavedPrefixGroup {
    fn of(group: &PrefixGroup) -> Self {
        Self {
            prefixes: group.prefixes.clone(),
            has_route: group.route.is_some(),
            dropping: group.dropping,
            probation: group.probation.clone(),
            awaits_switch: group.awaits_switch,
            awaits_verdict: group.awaits_verdict,
            withdrawn_at: group.withdrawn_at.map(Moment::from),
        }
    }

    /// A group for each family, since the format lets one have both. They are without their routes,
    /// which follow from the VIP's state.
    fn restore(&self) -> impl Iterator<Item = PrefixGroup> {
        let groups = Family::BOTH.into_iter().map(|family| PrefixGroup {
            prefixes: self
                .prefixes
                .iter()
                .copied()
                .filter(|prefix| Family::of(prefix) == family)
                .collect(),
            route: None,
            dropping: self.dropping,
            probation: self.probation.clone(),
            awaits_switch: self.awaits_switch,
            awaits_verdict: self.awaits_verdict,
            withdrawn_at: self.withdrawn_at.map(Instant::from),
        });
        groups.filter(|group| !group.prefixes.is_empty())
    }
}
