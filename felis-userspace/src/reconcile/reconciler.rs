//! Plan, prepare, commit.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Instant};

use anyhow::{Result, anyhow, bail, ensure};

use super::{
    handle::{EngineHandle, EngineRequest},
    history::{Generation, History},
    merge::{Merged, WantedServices},
    node::{Node, managed_addresses},
    plan::Plan,
    steps::Step,
    table::{PreparedTable, TableKeeper},
    trial::CheckTrial,
};
use crate::{
    clock,
    config::{Config, Name, ServiceSpec, Vip, Vips, limits},
    engine::{Command, Drains, Engine},
    probe::ProbeBuilder,
    status::view::{self, ReloadOutcome},
    text,
};

/// Prepares a configuration's `logging` and `otel`, and returns what puts them in force.
pub type PrepareReporting = Box<dyn Fn(&Config) -> Result<CommitReporting> + Send>;
pub type CommitReporting = Box<dyn FnOnce() + Send>;

pub struct Reconciler {
    node: Arc<Node>,
    prepare_reporting: PrepareReporting,
    /// The runtime that netlink is on.
    runtime: tokio::runtime::Handle,
    /// What runs. It is empty before the first commit, unless there was a predecessor.
    pub history: History,
    /// How many times the files that run have changed.
    pub generation: u64,
    services: WantedServices,
}

/// Everything that a change needs, built and not yet in use.
pub struct Prepared {
    wanted: Generation,
    refusals: Vec<view::Refusal>,
    pub plan: Plan,
    builder: ProbeBuilder,
    /// The lower-priority files that exist.
    priority_files: BTreeSet<PathBuf>,
    table: Option<PreparedTable>,
    commit_reporting: CommitReporting,
}

impl Reconciler {
    pub fn new(node: Arc<Node>, prepare_reporting: PrepareReporting, history: History) -> Self {
        // Until Kubernetes has been heard, a predecessor's Services stay as they are.
        let inherited = history.0.last().map(Generation::specs).unwrap_or_default();
        Self {
            node,
            prepare_reporting,
            runtime: tokio::runtime::Handle::current(),
            history,
            generation: 0,
            services: WantedServices::new(inherited),
        }
    }

    /// The files that run, without any Service.
    pub fn running(&self) -> Option<&Config> {
        self.history.0.last().map(|generation| &*generation.file)
    }

    /// A report of no change yet.
    pub fn new_report(&self, dry_run: bool) -> view::Reload {
        view::Reload::new(clock::wall(Instant::now()), dry_run, self.generation)
    }

    /// Makes these the Services that run, beside the file as it is.
    pub fn apply_services(&mut self, specs: Vec<Arc<ServiceSpec>>) -> Result<()> {
        let Some(running) = self.history.0.last().cloned() else {
            bail!("felis has not started");
        };
        self.services.specs = specs;
        let prepared = self.prepare(&running, ProbeBuilder::default())?;
        let mut report = self.new_report(false);
        let node = self.node.clone();
        let drains_turn = node.drains.follow_renames(&prepared.plan)?;
        self.commit(prepared, &mut report, || drop(drains_turn));
        report.error.map_or(Ok(()), |error| Err(anyhow!(error)))
    }

    /// Makes `wanted` the configuration that runs, and fills in `report`. A dry run stops after
    /// preparing. If it `is_safe`, the changed checks are tried first. After an `Err`, nothing has
    /// changed.
    pub fn reload(
        &mut self,
        wanted: &Generation,
        mut builder: ProbeBuilder,
        is_safe: bool,
        report: &mut view::Reload,
    ) -> Result<()> {
        let node = self.node.clone();
        ensure!(!node.lifecycle.is_stopping(), "felis is stopping");
        if self.running() == Some(&wanted.file) {
            report.outcome = ReloadOutcome::Unchanged;
            return Ok(());
        }
        let merged = self.merge(wanted, &mut builder);
        self.ensure_no_restart_is_needed(&merged.generation.config)
            .map_err(|reason| anyhow!("{reason}; apply it with `felis restart`"))?;
        if is_safe {
            let heartbeat = &node.lifecycle.heartbeats.reload;
            CheckTrial::against(node.engine.vips.all()).run(
                &wanted.file,
                &mut builder,
                heartbeat,
            )?;
            ensure!(!node.lifecycle.is_stopping(), "felis is stopping");
        }
        let prepared = self.prepare_merged(merged, builder)?;

        let drains = node.drains.current();
        if report.dry_run {
            self.describe(&prepared, &drains, report);
            return Ok(());
        }
        let drains_turn = node.drains.follow_renames(&prepared.plan)?;
        self.describe(&prepared, &drains, report);
        self.commit(prepared, report, || drop(drains_turn));
        Ok(())
    }

    /// Prepares a change, and changes nothing. Unlike a reload, `wanted` may differ from what runs
    /// in any section. The builder must have verified its checks.
    pub fn prepare(&mut self, wanted: &Generation, mut builder: ProbeBuilder) -> Result<Prepared> {
        let merged = self.merge(wanted, &mut builder);
        self.prepare_merged(merged, builder)
    }

    fn merge(&mut self, wanted: &Generation, builder: &mut ProbeBuilder) -> Merged {
        let table = self.node.table.as_ref();
        let room = table.map_or(limits::PREFIXES, TableKeeper::max_prefixes);
        let verify = &mut |check: &_| builder.verify(check);
        self.services
            .merge_with(wanted, self.history.0.last(), room, verify)
    }

    fn prepare_merged(&self, merged: Merged, builder: ProbeBuilder) -> Result<Prepared> {
        let wanted = merged.generation;
        let none = Vips::new();
        let running = self
            .history
            .running()
            .map_or(&none, |running| &running.vips);
        let plan = Plan::between(running, &wanted.config.vips);
        if builder.has_seen_heavy {
            self.node.lanes.reserve_heavy()?;
        }
        let files = plan
            .definitions()
            .filter_map(|vip| vip.policy.lower_priority_file.clone());
        let mut priority_files: BTreeSet<_> = files.collect();
        priority_files.retain(|path| path.exists());
        let table = self.node.table.as_ref();
        Ok(Prepared {
            table: table
                .map(|table| table.prepare(wanted.config.clone()))
                .transpose()?,
            commit_reporting: (self.prepare_reporting)(&wanted.config)?,
            wanted,
            refusals: merged.refusals,
            plan,
            builder,
            priority_files,
        })
    }

    pub fn ensure_no_restart_is_needed(&self, wanted: &Config) -> Result<()> {
        let sections = self
            .running()
            .map(|running| running.fixed_differences(wanted))
            .unwrap_or_default();
        ensure!(
            sections.is_empty(),
            "restart required: {} changed",
            sections.join(", ")
        );

        let prefixes = wanted.prefixes().count();
        if let Some(table) = &self.node.table
            && prefixes > table.max_prefixes()
        {
            let max = table.max_prefixes();
            bail!("restart required: {prefixes} prefixes are more than xdp.max_prefixes ({max})");
        }
        Ok(())
    }

    /// Says what the plan does, given how the VIPs are now.
    pub fn describe(
        &self,
        Prepared { wanted, plan, .. }: &Prepared,
        drains: &Drains,
        report: &mut view::Reload,
    ) {
        let level = wanted.config.logging.level;
        if self
            .running()
            .is_some_and(|running| running.logging.level != level)
        {
            report.log_level = Some(level.as_str().into());
        }

        report.added = plan.added.iter().map(|vip| vip.name.clone()).collect();
        for vip in &plan.removed {
            report.removed.push(vip.name.clone());
            self.forecast(&vip.name, None, drains, report);
        }
        for change in &plan.changed {
            let from = change.old.name.clone();
            let to = change.new.name.clone();
            self.forecast(&from, Some(&change.new), drains, report);
            if change.is_rename() {
                // A program that follows the names still sees one go and one come.
                report.removed.push(from.clone());
                report.added.push(to.clone());
                report.renamed.push(view::Rename { from, to });
            } else {
                report.changed.push(to);
            }
        }
        report.added.sort();
        report.removed.sort();
    }

    fn forecast(
        &self,
        name: &Name,
        new: Option<&Arc<Vip>>,
        drains: &Drains,
        report: &mut view::Reload,
    ) {
        let Some(status) = self.node.engine.vips.get(name) else {
            return;
        };
        let forecast = Engine::forecast(Arc::unwrap_or_clone(status), new, drains, Instant::now());
        let vip = new.map_or(name, |new| &new.name).clone();
        if forecast.is_pending {
            report.pending.push(vip.clone());
        }
        if !forecast.withdrawn.is_empty() {
            report.withdrawn.push(view::Withdrawal {
                vip,
                prefixes: forecast.withdrawn,
            });
        }
    }

    /// Takes every step of the plan. One that the kernel refuses is a `Fault`, which its owner keeps
    /// trying to mend. `on_switch` runs once the engine has the new names and the filter the new
    /// table, before any new definition is in use.
    pub fn commit(
        &mut self,
        prepared: Prepared,
        report: &mut view::Reload,
        on_switch: impl FnOnce(),
    ) {
        let Prepared {
            wanted,
            refusals,
            plan,
            builder,
            priority_files,
            mut table,
            commit_reporting,
        } = prepared;
        let node = &self.node;
        if self.running() == Some(&wanted.file) {
            report.outcome = ReloadOutcome::Unchanged;
        } else {
            self.generation += 1;
        }
        report.generation = self.generation;
        commit_reporting();
        if let Some((guard, site)) = node.drains.guard.as_ref().zip(wanted.config.site.as_ref()) {
            guard.settings.send_replace(site.settings.clone());
        }
        node.network
            .set_vips(wanted.config.prefixes(), wanted.config.pool_prefixes());
        let new_checks = plan.new_checks().filter(|(_, check)| check.has_own_probe());
        node.engine.send(EngineRequest::ExpectChecks(
            new_checks.count(),
            builder.into(),
        ));
        let config = wanted.config.clone();
        self.history.0.push(wanted);

        let mut on_switch = Some(on_switch);
        let mut errors = Vec::new();
        for step in plan.steps(&priority_files, EngineHandle::BATCH) {
            node.lifecycle.heartbeats.reload.beat();
            let result = match step {
                Step::Edit(edits) => {
                    let commands = edits.into_iter().map(Command::Edit).collect();
                    node.engine.call_blocking(EngineRequest::Commands(commands))
                }
                Step::SwitchTable => {
                    let switch = node.table.as_ref().zip(table.take());
                    let result = switch.map_or(Ok(()), |(keeper, table)| keeper.switch_to(table));
                    node.blocks.follow(config.clone(), &plan);
                    if let Some(on_switch) = on_switch.take() {
                        on_switch();
                    }
                    result
                }
                Step::AddAddresses => self.runtime.block_on(
                    node.addresses
                        .converge(plan.definitions().flat_map(|vip| managed_addresses(vip))),
                ),
            };
            errors.extend(result.err().map(|error| format!("{error:#}")));
        }

        node.refused_services.send_replace(refusals);
        if !errors.is_empty() {
            report.outcome = ReloadOutcome::Failed;
            report.error = Some(format!("{}; felis keeps trying", text::some_of(errors)));
        }
    }
}
