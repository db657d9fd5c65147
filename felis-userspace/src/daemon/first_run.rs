//! The reconciler's first run: from nothing, or from what a predecessor ran.

use std::{io, sync::Arc};

use super::{
    retries,
    shared::Daemon,
    take_over::{Predecessor, TakeOverRemainder},
};
use crate::{
    reconcile::{EngineRequest, Prepared},
    sync::lock,
};

/// Applies the first configuration, and returns the predecessor if there was one.
/// `on_filter_in_place` runs once this daemon's filter is the one on the links.
pub fn apply<T>(
    daemon: &Daemon,
    change: Prepared,
    take_over: Option<TakeOverRemainder>,
    on_filter_in_place: impl FnOnce() -> T,
) -> Option<Predecessor> {
    let node = &daemon.node;
    let mut reconciler = lock(&daemon.reconciler);
    let Some(take_over) = take_over else {
        let mut report = reconciler.new_report(false);
        reconciler.commit(change, &mut report, || drop(on_filter_in_place()));
        daemon.routes.note_configured();
        return None;
    };

    reconciler.generation = take_over.generation;
    let mut report = reconciler.new_report(false);
    reconciler.describe(&change, &take_over.drains, &mut report);
    node.drains.commit_inherited(take_over.staged_drains);
    reconciler.commit(change, &mut report, || {
        if let Some((filter, (saved, fds))) = daemon.filter.as_ref().zip(take_over.filter) {
            filter.replace(&saved, fds);
            retries::pin_maps(daemon);
        }
        on_filter_in_place();
        node.engine.send(EngineRequest::CountResults);
    });
    daemon.routes.note_configured();

    let changes = take_over
        .neighbor_changes
        .iter()
        .filter(|change| !change.is_uneventful());
    let changes = changes.map(|change| (change.name().clone(), change.to_string()));
    report.pending = node.engine.vips.pending();
    daemon
        .status
        .record_take_over(&take_over.predecessor.version, &report, changes.collect());
    daemon
        .status
        .telemetry
        .note_reload("take-over", take_over.began, &report);
    Some(take_over.predecessor)
}

/// Waits for a predecessor to exit, and then lets the `on_change` commands run.
pub async fn finish(daemon: Arc<Daemon>, predecessor: Option<Predecessor>, is_awaited: bool) {
    if let Some(predecessor) = predecessor {
        predecessor.wait_for_exit().await;
        if is_awaited {
            // That ends the wait of `felis restart`, and later errors go to the journal.
            rustix::stdio::dup2_stderr(io::stdout()).ok();
        }
    }
    daemon.hooks.allow();
}
