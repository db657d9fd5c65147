//! What operators see and ask: the HTTP routes, and the board that they read from.

mod access;
mod connection;
mod listener;
mod routes;
mod server;

use tokio::sync::oneshot;

pub use self::{
    listener::{Listener, SocketClaim},
    routes::Scope,
    server::serve,
};
use crate::{config::Name, engine::Drain, status::view};

/// A request that changes something. The daemon carries it through even if the client goes away.
pub enum Order {
    Reload {
        dry_run: bool,
        reply: oneshot::Sender<view::Reload>,
    },
    /// Sets or lifts a VIP's lock or, without one, the node's.
    Drain {
        vip: Option<Name>,
        drain: Option<Drain>,
        reply: oneshot::Sender<Result<(), String>>,
    },
    /// Probes with one of a VIP's checks, or with all.
    Check {
        vip: Name,
        check: Option<String>,
        reply: oneshot::Sender<Vec<view::CheckResult>>,
    },
}
