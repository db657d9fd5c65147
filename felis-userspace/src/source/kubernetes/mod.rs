//! A Kubernetes cluster as a source, and what `felis operator` shares with it.
//!
//! [`follow`] lists and watches one kind of object, and keeps only a small summary of each, such as
//! a [`Service`]. The `Cluster` holds a node's summaries, and makes [`Decisions`] from them with no
//! I/O. The [`Follower`] feeds it, also with Secrets and with what kube-proxy says. The
//! [`Recorder`] posts Events.

mod annotations;
mod client;
mod cluster;
mod endpoints;
mod follower;
mod members;
mod node;
mod proxy;
mod recorder;
mod secrets;
mod service;
#[cfg(test)]
pub mod tests;
mod watch;

pub use self::{
    annotations::AddressRequest,
    client::{REQUEST_TIMEOUT, RequestError, answer_to, connect},
    cluster::Decisions,
    follower::Follower,
    recorder::{Notice, Recorder, Severity},
    service::Service,
    watch::{Change, follow},
};
