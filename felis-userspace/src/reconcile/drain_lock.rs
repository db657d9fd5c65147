//! The maintenance lock on disk.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    drain_guard::DrainGuard,
    handle::{EngineHandle, EngineRequest},
    plan::Plan,
};
use crate::{
    config::{Name, Percent},
    engine::{Command, Drain, Drains},
    host::{self, StagedFile, state_file},
    lifecycle::{Fault, Lifecycle},
    status::{Events, view::EventKind},
    sync::lock,
};

const FILE_NAME: &str = "drain.json";
const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    #[serde(flatten)]
    drains: T,
}

/// Drains that are ready to be put in force.
pub struct StagedDrains {
    drains: Drains,
    /// The new file. `None` if the stored one has these drains already.
    file: Option<StagedFile>,
}

/// The owner of the drains. It keeps `drain.json` and the engine in line with them.
pub struct DrainLock {
    drains: watch::Sender<Drains>,
    path: PathBuf,
    /// Held for each change, so that the file and the engine agree.
    turn: Mutex<()>,
    /// The lock on a state directory that had to be made again.
    new_directory: Mutex<Option<File>>,
    /// What asks the site before a drain. `None` without a site.
    pub guard: Option<DrainGuard>,
    engine: EngineHandle,
    lifecycle: Arc<Lifecycle>,
    events: Arc<Events>,
}

impl DrainLock {
    /// Reads the stored drains. A file that cannot be read may hide a drain, so that is an error
    /// rather than no drain.
    pub fn read(state_dir: &Path) -> Result<Drains> {
        let path = state_dir.join(FILE_NAME);
        read_file(&path).with_context(|| {
            let path = path.display();
            format!("cannot read the drain lock {path}; repair it, or remove it to start undrained")
        })
    }

    pub fn new(
        state_dir: &Path,
        drains: Drains,
        guard: Option<DrainGuard>,
        engine: EngineHandle,
        lifecycle: Arc<Lifecycle>,
        events: Arc<Events>,
    ) -> Self {
        Self {
            drains: watch::Sender::new(drains),
            path: state_dir.join(FILE_NAME),
            turn: Mutex::new(()),
            new_directory: Mutex::default(),
            guard,
            engine,
            lifecycle,
            events,
        }
    }

    pub fn current(&self) -> Drains {
        self.drains.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Drains> {
        self.drains.subscribe()
    }

    /// Sets or lifts a VIP's lock or, without one, the node's. The disk comes first: a drain that a
    /// crash could undo is not one to reboot on.
    pub fn set(&self, vip: Option<Name>, drain: Option<Drain>, force: bool) -> Result<()> {
        let _turn = self.take_turn()?;
        if let Some(vip) = &vip
            && drain.is_some()
            && self.engine.vips.get(vip).is_none()
        {
            bail!("a reload has just renamed or removed VIP {vip}; nothing has changed");
        }
        let _permit = match (&self.guard, &drain) {
            (Some(guard), Some(drain)) => Some(guard.permit(vip.as_ref(), drain, force)?),
            _ => None,
        };

        let drain = drain.map(Arc::new);
        if self.update(|drains| drains.set(vip.as_ref(), drain.clone()))? {
            let what = drain
                .as_ref()
                .map_or_else(|| "undrained".into(), ToString::to_string);
            self.record(EventKind::Drain, vip.as_ref(), what);
        }

        // Even with no lock to lift, it ends a hold.
        let request = EngineRequest::Command(Command::Drain { vip, drain });
        self.engine
            .call_blocking(request)
            .context("the lock is written")
    }

    /// Scales a VIP's weight or, without one, those of all.
    pub fn set_weight(&self, vip: Option<Name>, percent: Percent) -> Result<()> {
        let _turn = self.take_turn()?;
        if self.update(|drains| drains.weights.set(vip.as_ref(), percent))? {
            self.record(
                EventKind::Weight,
                vip.as_ref(),
                format!("weight at {percent}"),
            );
        }
        let request = EngineRequest::Command(Command::Weight { vip, percent });
        self.engine
            .call_blocking(request)
            .context("the weight is written")
    }

    fn take_turn(&self) -> Result<MutexGuard<'_, ()>> {
        let turn = lock(&self.turn);
        ensure!(
            !self.lifecycle.is_replaced(),
            "felis has just been replaced"
        );
        Ok(turn)
    }

    fn record(&self, kind: EventKind, vip: Option<&Name>, what: String) {
        let message = if vip.is_some() {
            what
        } else {
            format!("node {what}")
        };
        tracing::info!(vip = vip.map(|vip| &**vip), "{message}");
        self.events.record(kind, vip.cloned(), message);
    }

    /// Stops all changes until the guard is dropped.
    pub fn pause(&self) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    /// Readies a predecessor's drains under the names that the plan gives their VIPs. It fails if
    /// they cannot be stored, and changes nothing that the predecessor relies on.
    pub fn stage_inherited(&self, mut drains: Drains, plan: &Plan) -> Result<StagedDrains> {
        rename(&mut drains, plan);
        let is_stored = read_file(&self.path).is_ok_and(|stored| stored == drains);
        let file = if is_stored {
            None
        } else {
            Some(self.stage(&drains)?)
        };
        Ok(StagedDrains { drains, file })
    }

    /// Puts a predecessor's drains in force. If the file cannot be put in place after all, `retry`
    /// writes it.
    pub fn commit_inherited(&self, staged: StagedDrains) {
        self.drains.send_replace(staged.drains);
        let stored = staged.file.map_or(Ok(()), |file| self.commit(file));
        self.lifecycle.faults.note(&Fault::DrainFile, &stored);
    }

    /// Writes the file again, after a `Fault::DrainFile`.
    pub fn retry(&self) {
        let _turn = lock(&self.turn);
        if !self.lifecycle.is_replaced() {
            let stored = self
                .stage(&self.current())
                .and_then(|file| self.commit(file));
            self.lifecycle.faults.note(&Fault::DrainFile, &stored);
        }
    }

    /// Moves the locks of the VIPs that a plan renames. No other lock changes until the guard is
    /// dropped, which must not be before the engine knows the new names.
    pub(super) fn follow_renames(&self, plan: &Plan) -> Result<Option<MutexGuard<'_, ()>>> {
        if plan.renames().next().is_none() {
            return Ok(None);
        }
        let turn = lock(&self.turn);
        self.update(|drains| rename(drains, plan))?;
        Ok(Some(turn))
    }

    /// Stores the drains as `change` leaves them. Returns whether it changed anything.
    fn update(&self, change: impl FnOnce(&mut Drains)) -> Result<bool> {
        let mut drains = self.current();
        change(&mut drains);
        if drains == *self.drains.borrow() {
            return Ok(false);
        }
        let stored = self.stage(&drains).and_then(|file| self.commit(file));
        stored.map_err(|error| anyhow!("{error:#}; nothing has changed"))?;
        self.drains.send_replace(drains);
        Ok(true)
    }

    fn stage(&self, drains: &Drains) -> Result<StagedFile> {
        let content = serde_json::to_string_pretty(&Stored {
            version: VERSION,
            drains,
        })? + "\n";
        if let Some(directory) = self.path.parent().filter(|directory| !directory.exists()) {
            let held = host::lock_directory(directory).context("the state directory is gone")?;
            tracing::warn!(path = %directory.display(), "the state directory was gone, \
                                                         and is made again");
            *lock(&self.new_directory) = Some(held);
        }
        StagedFile::write(&self.path, content.as_bytes()).with_context(|| self.cannot_write())
    }

    fn commit(&self, file: StagedFile) -> Result<()> {
        file.commit().with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

fn rename(drains: &mut Drains, plan: &Plan) {
    for change in plan.renames() {
        drains.rename(&change.old.name, &change.new.name);
    }
}

fn read_file(path: &Path) -> Result<Drains> {
    let stored = state_file::read::<Stored<Drains>>(path, VERSION)?;
    Ok(stored.map(|stored| stored.drains).unwrap_or_default())
}

#[test]
fn a_later_format_is_refused_by_its_version() {
    let error = state_file::decode::<Stored<Drains>>(br#"{"version": 2}"#, VERSION).unwrap_err();
    assert!(error.to_string().contains("format version 2"));
}
