//! The reload thread: takes snapshots from the source to the reconciler, one at a time, whoever
//! asks.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;

use crate::{
    clock,
    config::{Config, InvalidConfig, Loaded},
    host::{self, systemd, threads},
    probe::ProbeBuilder,
    reconcile::Reconciler,
    source::FileSource,
    status::{
        StatusStore,
        view::{self, ReloadOutcome},
    },
    sync::lock,
};

enum Message {
    Request {
        dry_run: bool,
        reply: oneshot::Sender<view::Reload>,
    },
    Signal,
}

/// Asks for reloads.
#[derive(Clone)]
pub struct Reloads {
    messages: mpsc::Sender<Message>,
    signal_is_queued: Arc<AtomicBool>,
}

impl Reloads {
    /// Each caller gets an attempt of its own.
    pub fn request(&self, dry_run: bool, reply: oneshot::Sender<view::Reload>) {
        self.messages.send(Message::Request { dry_run, reply }).ok();
    }

    /// Nobody waits for a signal's outcome, so one attempt serves all that have come before it
    /// starts.
    pub fn signal(&self) {
        if !self.signal_is_queued.swap(true, Ordering::SeqCst) {
            self.messages.send(Message::Signal).ok();
        }
    }
}

pub struct ReloadThread {
    pub source: FileSource,
    pub reconciler: Reconciler,
    pub store: Arc<StatusStore>,
}

impl ReloadThread {
    /// Starts the thread, and returns once that has applied the first configuration.
    pub async fn start(mut self, first: Config, builder: ProbeBuilder) -> Result<Reloads> {
        let (messages, inbox) = mpsc::channel();
        let reloads = Reloads {
            messages,
            signal_is_queued: Arc::default(),
        };
        let signal_is_queued = reloads.signal_is_queued.clone();
        let (done, applied) = oneshot::channel();

        threads::spawn("felis-reload", move || {
            let result = self.apply_first(first, builder);
            let has_started = result.is_ok();
            host::memory::release_unused();
            done.send(result).ok();
            if has_started {
                self.run(&inbox, &signal_is_queued);
            }
        })?;
        applied.await??;
        Ok(reloads)
    }

    fn apply_first(&mut self, config: Config, mut builder: ProbeBuilder) -> Result<()> {
        let mut report = view::Reload::new(clock::wall(Instant::now()), false, 0);
        self.reconciler.apply(config, &mut builder, &mut report);
        // A step that has failed is logged and tried again, as after any reload.
        match report.error {
            Some(error) if report.outcome == ReloadOutcome::Rejected => Err(anyhow!(error)),
            _ => Ok(()),
        }
    }

    fn run(mut self, inbox: &mpsc::Receiver<Message>, signal_is_queued: &AtomicBool) {
        threads::give_way();
        loop {
            self.store.heartbeats.reload.beat();
            match inbox.recv_timeout(Duration::from_secs(1)) {
                // Whoever asked has stopped waiting, and others may not have.
                Ok(Message::Request { reply, .. }) if reply.is_closed() => continue,
                Ok(Message::Request { dry_run, reply }) => {
                    reply.send(self.attempt(dry_run)).ok();
                }
                Ok(Message::Signal) => {
                    signal_is_queued.store(false, Ordering::SeqCst);
                    self.attempt(false);
                }
                Err(mpsc::RecvTimeoutError::Timeout) if self.source.may_have_changed() => {
                    self.compare_files();
                }
                Err(mpsc::RecvTimeoutError::Timeout) => continue,
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
            host::memory::release_unused();
        }
    }

    fn attempt(&mut self, dry_run: bool) -> view::Reload {
        let generation = lock(&self.store.config).generation;
        let mut report = view::Reload::new(clock::wall(Instant::now()), dry_run, generation);
        report.path = Some(self.source.path().to_owned());
        if !dry_run {
            systemd::reloading();
        }

        let mut builder = ProbeBuilder::default();
        match self.load(Some(&mut builder)) {
            Ok(Loaded { config, warnings }) => {
                report.warnings = warnings.iter().map(ToString::to_string).collect();
                let remedy = self.remedy_for(&config);
                self.reconciler.apply(config, &mut builder, &mut report);
                self.note_difference(remedy.filter(|_| report.generation == generation));
            }
            Err(invalid) => {
                report.end_with(ReloadOutcome::Rejected, &invalid.into());
                // It may be only a probe that cannot be built just now, from files that mean what
                // runs.
                self.compare_files();
            }
        }

        if !dry_run {
            report.pending = self.store.pending_vips();
            self.store.record_reload(&report);
            systemd::ready();
        }
        report
    }

    /// With a builder, a probe that cannot be built is an error.
    fn load(&mut self, mut builder: Option<&mut ProbeBuilder>) -> Result<Loaded, InvalidConfig> {
        self.source.load(self.reconciler.running(), &mut |check| {
            // A long file on a busy host is slow, and not stuck.
            self.store.heartbeats.reload.beat();
            builder
                .as_mut()
                .map_or(Ok(()), |builder| builder.verify(check))
        })
    }

    fn compare_files(&mut self) {
        let remedy = match self.load(None) {
            Ok(loaded) => self.remedy_for(&loaded.config),
            Err(_) => Some("it cannot be used as it is, and `felis validate` says why".into()),
        };
        self.note_difference(remedy);
    }

    /// What it takes to run `wanted`. `None` if that runs already.
    fn remedy_for(&self, wanted: &Config) -> Option<String> {
        if self.reconciler.running() == Some(wanted) {
            return None;
        }
        Some(match self.reconciler.ensure_no_restart_is_needed(wanted) {
            Ok(()) => "apply it with `felis reload`".into(),
            Err(reason) => format!("{reason}, so apply it with `systemctl restart felis`"),
        })
    }

    fn note_difference(&self, remedy: Option<String>) {
        let path = self.source.path().display();
        let mut config = lock(&self.store.config);
        let notice = remedy
            .as_ref()
            .map(|remedy| format!("{path} differs from what runs; {remedy}"));
        if let Some(remedy) = remedy.filter(|_| notice != config.file_notice) {
            tracing::warn!(%path, "the file differs from what runs; {remedy}");
        }
        config.file_changed = notice.is_some();
        config.file_notice = notice;
    }
}
