//! The one way of applying a configuration, at start-up and on every reload.
//!
//! The [`Reconciler`] makes a [`Plan`], prepares all that can fail, and then takes the plan's
//! [`Step`]s in order. It reaches the engine's thread through an [`EngineHandle`]. The
//! [`TableKeeper`] keeps the filter's table in line with the VIPs and with the host's own
//! addresses, and the [`DrainLock`] keeps `drain.json` in line with the engine.

mod drain_lock;
mod handle;
mod plan;
mod prepared;
mod reconciler;
mod steps;
mod table;

pub use self::{
    drain_lock::DrainLock,
    handle::{EngineHandle, EngineRequest, Envelope},
    plan::{Plan, Redefinition},
    reconciler::{Reconciler, Targets},
    steps::Step,
    table::TableKeeper,
};
