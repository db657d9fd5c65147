//! The one way of applying a configuration, at start-up and on every reload.
//!
//! The [`Reconciler`] makes a [`Plan`], prepares all that can fail, and then takes the plan's
//! [`Step`]s in order. It acts on the parts of a [`Node`], and reaches the engine's thread
//! through an [`EngineHandle`]. The
//! [`TableKeeper`] keeps the filter's table in line with the VIPs and with the host's own
//! addresses, and the [`DrainLock`] keeps `drain.json` in line with the engine, once the
//! [`DrainGuard`] has asked the site. The [`BlockKeeper`] keeps the filter and `blocks.json`
//! in line with the blocks. The VIPs of [`WantedServices`] are merged with the file's before
//! any plan is made. The [`History`] has what a successor needs to read again.

mod admission;
mod blocks;
mod drain_guard;
mod drain_lock;
mod handle;
mod history;
mod merge;
#[cfg(test)]
mod merge_tests;
mod node;
mod plan;
mod reconciler;
mod saved;
mod steps;
mod table;
mod trial;

pub use self::{
    blocks::{BlockKeeper, SavedBlocks},
    drain_guard::DrainGuard,
    drain_lock::{DrainLock, StagedDrains},
    handle::{EngineHandle, EngineRequest, EngineSnapshot, QueuedRequest},
    history::{Generation, History, Origin},
    merge::{Merged, WantedServices},
    node::Node,
    plan::{Plan, Redefinition},
    reconciler::{PrepareReporting, Prepared, Reconciler},
    saved::{InheritedHistory, SavedServices},
    steps::Step,
    table::TableKeeper,
    trial::CheckTrial,
};
