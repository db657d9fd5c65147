//! What every reader sees.
//!
//! Each part of the daemon posts its state to the [`StatusStore`], and its news to [`Events`].
//! Readers never wait for those parts: [`snapshot`] turns the store into the JSON types of
//! [`view`], and [`metrics`] into Prometheus's text.

pub mod capture;
mod cluster;
mod concerns;
mod counters;
mod events;
mod exposition;
mod heartbeats;
pub mod metrics;
mod reloads;
pub mod routes;
pub mod selection;
mod site;
pub mod snapshot;
pub mod sources;
mod store;
pub mod story;
mod succession;
pub mod telemetry;
pub mod traffic;
pub mod view;

pub use self::{
    cluster::ClusterFeed,
    events::Events,
    exposition::Exposition,
    store::{Feeds, NeighborFeed, Reach, StatusStore, TakeOverStage},
    succession::SavedStatus,
};
