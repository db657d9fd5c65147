//! The HTTP API.
//!
//! [`serve`] answers on one [`Listener`], with the routes of its [`Scope`]. Routes that read take
//! snapshots of the status store. Routes that change something hand the daemon an [`ApiCommand`].

mod access;
mod bulky;
mod connection;
mod listener;
mod order;
mod routes;
mod server;

pub use self::{listener::Listener, order::Order, routes::Scope, server::serve};
