//! The reconciler's first run: from nothing, or from what a predecessor ran.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Instant,
};

use super::{
    hooks::Hooks,
    resources::Resources,
    take_over::{FilterEstate, Succession},
};
use crate::{
    clock,
    dataplane::{Interfaces, xdp::CounterImporter},
    host::threads,
    reconcile::{EngineHandle, EngineRequest, Prepared, Reconciler},
    routing::Fate,
    status::{StatusStore, view},
    sync::lock,
};

pub struct FirstRun {
    pub prepared: Prepared,
    pub succession: Option<Succession>,
    pub is_awaited: bool,
    pub swap: FilterSwap,
    pub hooks: Arc<Hooks>,
    pub engine: EngineHandle,
    pub store: Arc<StatusStore>,
}

/// Puts this daemon's filter in the place of a predecessor's.
pub struct FilterSwap {
    pub old: Option<FilterEstate>,
    pub importer: Option<CounterImporter>,
    /// The site's thread waits for it to be dropped.
    pub site_hold: Option<tokio::sync::oneshot::Sender<()>>,
    pub interfaces: Option<Arc<tokio::sync::Mutex<Interfaces>>>,
    pub resources: Arc<Mutex<Resources>>,
    pub store: Arc<StatusStore>,
}

impl FirstRun {
    /// A step that fails is logged and tried again, as after any reload.
    pub fn apply(self, reconciler: &mut Reconciler) {
        let Self {
            prepared,
            succession,
            is_awaited,
            swap,
            hooks,
            engine,
            store,
        } = self;
        let generation = if succession.is_some() {
            lock(&store.config).generation
        } else {
            0
        };
        let mut report = view::Reload::new(clock::wall(Instant::now()), false, generation);
        reconciler.commit(prepared, &mut report, || {
            swap.carry_out();
            engine.send(EngineRequest::CountResults);
        });
        store.feeds.routes.note_configured();

        let Some(Succession {
            predecessor,
            fates,
            began,
            ..
        }) = succession
        else {
            return hooks.allow();
        };
        let sessions = fates.iter().filter(|fate| !fate.is_uneventful());
        let sessions = sessions.map(|fate: &Fate| (fate.name().clone(), fate.to_string()));
        report.pending = store.pending_vips();
        store.record_take_over(&predecessor.version, &report, sessions.collect());
        store.telemetry.note_reload("take-over", began, &report);

        let waiting_hooks = hooks.clone();
        let seeing_off = threads::spawn("felis-aside", move || {
            predecessor.see_off();
            waiting_hooks.allow();
            if is_awaited {
                // That ends the wait, and later errors go to the journal.
                rustix::stdio::dup2_stderr(io::stdout()).ok();
            }
        });
        if let Err(error) = seeing_off {
            tracing::warn!("{error:#}");
            hooks.allow();
        }
    }
}

impl FilterSwap {
    fn carry_out(self) {
        let Some((old, interfaces)) = self.old.zip(self.interfaces) else {
            return;
        };
        let relay = self.store.feeds.relay.as_ref().zip(old.relay);
        if let Some((relay, saved)) = &relay {
            relay.restore(saved);
        }
        interfaces.blocking_lock().adopt(&old.interfaces, old.links);
        drop(self.site_hold);

        if let (Some(importer), Some(meter)) = (self.importer, &self.store.feeds.meter)
            && let Err(error) = importer.import(old.counters, &old.slots, meter)
        {
            tracing::error!("the counters start from zero: {error:#}");
        }
        if let (Some((relay, saved)), Some(holders)) = (relay, old.holders)
            && let Err(error) = relay.copy_holders(holders, &saved)
        {
            tracing::warn!("the connections that other nodes hold must be sought again: {error:#}");
        }
        if let Err(error) = lock(&self.resources).pin_maps() {
            tracing::warn!("the pinned maps are out of date: {error:#}");
        }
    }
}
