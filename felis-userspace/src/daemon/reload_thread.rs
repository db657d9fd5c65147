//! The reload thread: takes snapshots from the source to the reconciler, one at a time, whoever
//! asks.

use std::{
    sync::{Arc, atomic::Ordering, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{last_good, reloads::ReloadRequest, shared::Daemon};
use crate::{
    api::ReloadMode,
    config::{Config, InvalidConfig, Loaded},
    host::{
        self, systemd,
        threads::{self, ReservedThread},
    },
    probe::ProbeBuilder,
    reconcile::{Generation, Reconciler},
    source::{FileSource, Recording},
    status::view::{self, ReloadOutcome},
    sync::lock,
};

pub struct ReloadThread {
    thread: ReservedThread,
    source: FileSource,
    requests: mpsc::Receiver<ReloadRequest>,
    /// Whether to store each configuration that runs.
    keeps_last_good: bool,
}

impl ReloadThread {
    pub fn new(
        source: FileSource,
        requests: mpsc::Receiver<ReloadRequest>,
        keeps_last_good: bool,
    ) -> Result<Self> {
        Ok(Self {
            thread: ReservedThread::new("felis-reload")?,
            source,
            requests,
            keeps_last_good,
        })
    }

    pub fn start(
        mut self,
        daemon: Arc<Daemon>,
        first_run: impl FnOnce(&Arc<Daemon>) + Send + 'static,
    ) {
        self.thread.run(move || {
            first_run(&daemon);
            lock(&daemon.reconciler)
                .history
                .forget_unused(&daemon.node.engine.vips);
            if self.keeps_last_good {
                last_good::store(&daemon, &lock(&daemon.reconciler));
            }
            host::memory::release_unused();
            run(
                &daemon,
                &mut self.source,
                &self.requests,
                self.keeps_last_good,
            );
        });
    }
}

fn run(
    daemon: &Daemon,
    source: &mut FileSource,
    requests: &mpsc::Receiver<ReloadRequest>,
    keeps_last_good: bool,
) {
    threads::lower_priority();
    let (lifecycle, vips) = (&daemon.node.lifecycle, &daemon.node.engine.vips);
    loop {
        lifecycle.heartbeats.reload.beat();
        let request = requests.recv_timeout(Duration::from_secs(1));
        let mut reconciler = lock(&daemon.reconciler);
        if lifecycle.is_replaced() {
            return;
        }

        let has_forgotten = reconciler.history.forget_unused(vips);
        let mut reloader = Reloader {
            daemon,
            source,
            reconciler: &mut reconciler,
            keeps_last_good,
        };
        let has_applied = reloader.apply_services();
        match request {
            // Whoever asked has stopped waiting, and others may not have.
            Ok(ReloadRequest::Api { reply, .. }) if reply.is_closed() => continue,
            Ok(ReloadRequest::Api { mode, reply }) => {
                reply.send(reloader.attempt(mode)).ok();
            }
            Ok(ReloadRequest::Signal) => {
                daemon
                    .reloads
                    .signal_is_queued
                    .store(false, Ordering::SeqCst);
                reloader.attempt(ReloadMode::default());
            }
            _ if reloader.source.may_have_changed() => reloader.compare_files(),
            _ if has_forgotten || has_applied => {}
            _ => continue,
        }
        reconciler.history.forget_unused(vips);
        host::memory::release_unused();
    }
}

/// The thread while it has the reconciler.
struct Reloader<'a> {
    daemon: &'a Daemon,
    source: &'a mut FileSource,
    reconciler: &'a mut Reconciler,
    keeps_last_good: bool,
}

impl Reloader<'_> {
    /// Applies the latest Services, and returns whether there were any. After a failure they are
    /// tried again.
    fn apply_services(&mut self) -> bool {
        let daemon = self.daemon;
        if daemon.services_gate.try_write().is_err() || daemon.node.lifecycle.is_stopping() {
            return false;
        }
        let Some(specs) = lock(&daemon.reloads.services).take() else {
            return false;
        };
        let result = self.reconciler.apply_services(specs.clone());
        if result.is_err() {
            lock(&daemon.reloads.services).get_or_insert(specs);
        }
        if let Some(cluster) = &daemon.status.inputs.cluster {
            cluster.note_applied(&result);
        }
        true
    }

    fn attempt(&mut self, ReloadMode { dry_run, safe }: ReloadMode) -> view::Reload {
        let status = &self.daemon.status;
        let generation = self.reconciler.generation;
        let started = Instant::now();
        let mut report = self.reconciler.new_report(dry_run);
        report.path = Some(self.source.path().to_owned());
        if !dry_run {
            systemd::reloading();
        }

        let mut builder = ProbeBuilder::default();
        match self.load(Some(&mut builder)) {
            Ok((Loaded { config, warnings }, recording)) => {
                report.warnings = warnings.iter().map(ToString::to_string).collect();
                let remedy = self.remedy_for(&config);
                let wanted = Generation::new(config, &recording);
                drop(recording);
                if let Err(error) = self.reconciler.reload(&wanted, builder, safe, &mut report) {
                    report.end_with(ReloadOutcome::Rejected, &error);
                }
                let is_applied = report.generation != generation;
                if is_applied && self.keeps_last_good {
                    last_good::store(self.daemon, self.reconciler);
                }
                status.note_file_difference(if is_applied { None } else { remedy.as_deref() });
            }
            Err(invalid) => {
                report.end_with(ReloadOutcome::Rejected, &invalid.into());
                // It may be only a probe that cannot be built just now, from files that mean what
                // runs.
                self.compare_files();
            }
        }

        if !dry_run {
            report.pending = self.daemon.node.engine.vips.pending();
            status.record_reload(&report);
            status.telemetry.note_reload("reload", started, &report);
            systemd::ready();
        }
        report
    }

    /// Reads the files. With a builder, a probe that cannot be built is an error.
    fn load(
        &mut self,
        mut builder: Option<&mut ProbeBuilder>,
    ) -> Result<(Loaded, Recording), InvalidConfig> {
        self.source
            .load_and_record(self.reconciler.running(), &mut |check| {
                // A long file on a busy host is slow, and not stuck.
                self.daemon.node.lifecycle.heartbeats.reload.beat();
                builder
                    .as_mut()
                    .map_or(Ok(()), |builder| builder.verify(check))
            })
    }

    fn compare_files(&mut self) {
        let remedy = match self.load(None) {
            Ok((loaded, _)) => self.remedy_for(&loaded.config),
            Err(_) => Some("it cannot be used as it is, and `felis validate` says why".into()),
        };
        self.daemon.status.note_file_difference(remedy.as_deref());
    }

    /// What it takes to run `wanted`. `None` if that runs already.
    fn remedy_for(&self, wanted: &Config) -> Option<String> {
        if self.reconciler.running() == Some(wanted) {
            return None;
        }
        Some(match self.reconciler.ensure_no_restart_is_needed(wanted) {
            Ok(()) => "apply it with `felis reload`".into(),
            Err(reason) => format!("{reason}, so apply it with `felis restart`"),
        })
    }
}
