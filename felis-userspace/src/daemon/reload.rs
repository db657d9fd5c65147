//! The reload thread: one attempt at a time, whoever asks. All that is slow or can fail is done here, aside; the
//! engine's thread is given only small steps that cannot fail.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::oneshot;

use super::{
    addresses::ManagedAddresses,
    arrivals::{PreparedVips, in_steps},
    core::{Core, Errand, Handle},
    filter, logging,
    watch::Watch,
};
use crate::{
    clock, config,
    config::{Config, Loaded},
    dataplane::xdp::{HostAddresses, Staged, Stager},
    engine::Plan,
    host,
    host::{systemd, threads},
    probe::ProbeBuilder,
    status::{StatusStore, view, view::ReloadOutcome},
    sync::lock,
    text,
};

pub enum Message {
    Reload {
        dry_run: bool,
        reply: Option<oneshot::Sender<view::Reload>>,
    },
    /// The host's own addresses have changed, which may change the filter's table.
    HostAddresses(HostAddresses),
}

pub struct Reloader {
    pub path: PathBuf,
    pub config: Config,
    pub watch: Watch,
    pub stager: Option<Stager>,
    pub own: HostAddresses,
    pub addresses: ManagedAddresses,
    pub service: tokio::runtime::Handle,
    /// `None` under `--debug`.
    pub level: Option<logging::LevelControl>,
    pub core: Handle,
    pub store: Arc<StatusStore>,
}

/// Everything that a reload needs, built and not yet in use.
struct Prepared {
    config: Config,
    plan: Plan,
    arrivals: PreparedVips,
    staged: Option<Staged>,
}

/// `None` without the filter, or if its table would be the same.
fn stage(
    stager: Option<&mut Stager>,
    config: &Config,
    own: &HostAddresses,
) -> Result<Option<Staged>> {
    stager.map_or(Ok(None), |stager| {
        stager.stage(&filter::wanted(config), own)
    })
}

impl Reloader {
    pub fn run(mut self, messages: &mpsc::Receiver<Message>) {
        threads::give_way();
        loop {
            match messages.recv_timeout(Duration::from_secs(1)) {
                // Whoever asked has stopped waiting, and others may not have.
                Ok(Message::Reload {
                    reply: Some(reply), ..
                }) if reply.is_closed() => {}
                Ok(Message::Reload { dry_run, reply }) => {
                    let report = self.attempt(dry_run);
                    if let Some(reply) = reply {
                        reply.send(report).ok();
                    }
                    host::memory::release_unused();
                }
                Ok(Message::HostAddresses(own)) => self.spare(own),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
            if self.watch.has_moved(&self.path) {
                let loaded = config::load(&self.path, Some(&self.config), &mut |_| Ok(()));
                self.note_file(loaded.map_or(true, |loaded| loaded.config != self.config));
                host::memory::release_unused();
            }
        }
    }

    fn note_file(&self, differs: bool) {
        let differed = std::mem::replace(&mut lock(&self.store.config).file_changed, differs);
        if differs && !differed {
            tracing::warn!(path = %self.path.display(), "the file differs from what runs; apply it with `felis reload`");
        }
    }

    fn spare(&mut self, own: HostAddresses) {
        self.own = own;
        let staged = stage(self.stager.as_mut(), &self.config, &self.own);
        if let Err(error) = staged.and_then(|staged| self.switch_table(staged)) {
            tracing::error!("cannot spare this host's own addresses in the filter: {error:#}");
        }
    }

    fn attempt(&mut self, dry_run: bool) -> view::Reload {
        let mut report = view::Reload::new(
            clock::wall(Instant::now()),
            dry_run,
            lock(&self.store.config).generation,
        );
        if !dry_run {
            systemd::reloading();
            self.watch.has_moved(&self.path);
        }
        match self.prepare(&mut report) {
            Err(error) => {
                report.outcome = ReloadOutcome::Rejected;
                report.error = Some(format!("{error:#}"));
            }
            Ok(None) => report.outcome = ReloadOutcome::Unchanged,
            Ok(Some(_)) if dry_run => {}
            Ok(Some(prepared)) => {
                report.generation += 1;
                if let Err(error) = self.commit(prepared) {
                    report.outcome = ReloadOutcome::Failed;
                    report.error = Some(format!("{error:#}"));
                }
            }
        }
        if !dry_run {
            report.pending = self.store.with_vips(|vips| {
                vips.iter()
                    .filter(|(_, vip)| vip.shadow.is_some())
                    .map(|(name, _)| name.clone())
                    .collect()
            });
            self.publish(&report);
            systemd::ready();
        }
        report
    }

    /// Changes nothing. `None` if the file means what already runs.
    fn prepare(&mut self, report: &mut view::Reload) -> Result<Option<Prepared>> {
        ensure!(
            !self.store.stopping.load(Ordering::Relaxed),
            "felis is stopping"
        );
        let mut builder = ProbeBuilder::default();
        let Loaded { config, warnings } =
            config::load(&self.path, Some(&self.config), &mut |check| {
                builder.verify(check)
            })?;
        if let sections @ [_, ..] = &self.config.fixed_differences(&config)[..] {
            bail!("restart required: {} changed", sections.join(", "));
        }
        let prefixes = config.prefixes().count();
        let most = self
            .stager
            .as_ref()
            .map_or(usize::MAX, Stager::max_prefixes);
        ensure!(
            prefixes <= most,
            "restart required: {prefixes} prefixes are more than xdp.max_prefixes ({most})"
        );

        let plan = Plan::between(&self.config.vips, &config.vips);
        let level = Some(config.logging.level).filter(|level| *level != self.config.logging.level);
        report.warnings = warnings.iter().map(ToString::to_string).collect();
        if plan.is_empty() && level.is_none() {
            return Ok(None);
        }
        let arrivals = PreparedVips::build(&plan, &mut builder)?;
        let staged = stage(self.stager.as_mut(), &config, &self.own)?;

        report.log_level = level.map(|level| level.as_str().into());
        report.added = plan.added.iter().map(|vip| vip.name.clone()).collect();
        report.removed = plan.removed.iter().map(|vip| vip.name.clone()).collect();
        report.changed = plan
            .changed
            .iter()
            .map(|(_, vip)| vip.name.clone())
            .collect();
        for (vip, prefixes, is_pending) in plan.forecast(
            |name| self.store.vip(name).map(Arc::unwrap_or_clone),
            Instant::now(),
        ) {
            if is_pending {
                report.pending.push(vip.clone());
            }
            if !prefixes.is_empty() {
                report.withdrawn.push(view::Withdrawal { vip, prefixes });
            }
        }
        Ok(Some(Prepared {
            config,
            plan,
            arrivals,
            staged,
        }))
    }

    /// Past the point of no return: every step is taken, whatever became of those before it.
    fn commit(
        &mut self,
        Prepared {
            config,
            plan,
            arrivals,
            staged,
        }: Prepared,
    ) -> Result<()> {
        self.config = config;
        if let Some(level) = &self.level {
            level.set(self.config.logging.level);
        }
        self.store.network.set_vips(self.config.prefixes());

        let releases = plan.releases().into_iter().map(|edit| (edit, Vec::new()));
        self.on_core(in_steps(releases.collect(), Core::edit))?;
        let switched = self.switch_table(staged);
        let mut errors = self.service.block_on(self.addresses.hold(&plan));
        errors.extend(switched.err().map(|error| format!("{error:#}")));
        self.on_core(arrivals.errands())?;
        ensure!(
            errors.is_empty(),
            "{}; felis keeps trying",
            text::some_of(errors)
        );
        Ok(())
    }

    fn switch_table(&mut self, staged: Option<Staged>) -> Result<()> {
        let Some(staged) = staged.map(Arc::new) else {
            return Ok(());
        };
        let table = staged.clone();
        let commit: Errand =
            Box::new(move |core| core.gate.iter_mut().for_each(|gate| gate.commit(&table)));
        let label = |core: &mut Core, prefixes: Vec<_>| {
            core.gate
                .iter_mut()
                .for_each(|gate| gate.relabel(&prefixes))
        };
        self.on_core(
            [commit]
                .into_iter()
                .chain(in_steps(staged.to_relabel(), label)),
        )?;
        self.stager
            .as_mut()
            .map_or(Ok(()), |stager| stager.retire(&staged))
    }

    /// One at a time, so that no check result waits behind more than one; and with a rest as long as each took, since
    /// the kernel makes a thread that has had more than its share wait for a processor.
    fn on_core(&self, errands: impl Iterator<Item = Errand>) -> Result<()> {
        for errand in errands {
            let timed = |core: &mut Core| {
                let started = Instant::now();
                errand(core);
                started.elapsed()
            };
            let took = self
                .core
                .call(timed)
                .blocking_recv()
                .context("felis is stopping")?;
            std::thread::sleep(took.min(Duration::from_millis(1)));
        }
        Ok(())
    }

    fn publish(&self, report: &view::Reload) {
        let view::Reload {
            outcome,
            generation,
            error,
            ..
        } = report;
        lock(&self.store.reloads)[*outcome as usize] += 1;
        let mut config = lock(&self.store.config);
        if config.generation != *generation {
            config.generation = *generation;
            config.loaded_at = report.at;
        }
        config.file_changed = *outcome == ReloadOutcome::Rejected;
        config.last_reload = Some(report.clone());
        drop(config);

        for warning in &report.warnings {
            tracing::warn!("{warning}");
        }
        let lists = [
            ("added", &report.added),
            ("removed", &report.removed),
            ("changed", &report.changed),
            ("pending", &report.pending),
        ];
        let lists = lists
            .iter()
            .filter(|(_, names)| !names.is_empty())
            .map(|(what, names)| format!("{what} {}", text::some_of(*names)));
        let details: Vec<_> = error.clone().into_iter().chain(lists).collect();
        let summary = format!(
            "reload {}{}{}",
            outcome.as_str(),
            if details.is_empty() { "" } else { ": " },
            details.join("; ")
        );
        if outcome.is_success() {
            tracing::info!(outcome = outcome.as_str(), generation, "{summary}");
        } else {
            tracing::error!(outcome = outcome.as_str(), generation, "{summary}");
        }
        self.store.events.record("reload", None, summary);
    }
}
