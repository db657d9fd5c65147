//! What every reader sees.
//!
//! The [`StatusStore`] reads the state that each part of the daemon publishes, and has their news
//! as [`Events`].
//! Readers never wait for those parts: [`snapshot`] turns the store into the JSON types of
//! [`view`], and [`metrics`] into Prometheus's text.

pub mod blocks;
pub mod capture;
mod categories;
mod cluster;
mod concerns;
mod counters;
mod events;
mod exposition;
mod filter_losses;
pub mod metrics;
pub mod node_request;
mod recent_traffic;
mod reloads;
pub mod remedy;
pub mod routes;
mod saved;
pub mod selection;
mod site;
pub mod site_view;
pub mod snapshot;
pub mod sources;
mod store;
mod summary;
pub mod telemetry;
pub mod traffic;
mod unheld;
pub mod view;
pub mod vip_details;

pub use self::{
    cluster::ClusterFeed,
    events::Events,
    exposition::{Exposition, Labels, MetricKind, MetricSink, TextFormat},
    saved::SavedStatus,
    store::{SiteFeed, StatusInputs, StatusStore},
};
