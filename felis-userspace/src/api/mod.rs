//! The HTTP API.
//!
//! [`serve`] answers on one [`Listener`], with the routes of its [`Scope`]. Routes that read take
//! snapshots of the status store. Routes that change something hand the daemon an [`ApiCommand`].

mod access;
mod command;
mod connection;
mod large_replies;
mod listener;
mod routes;
mod server;

pub use self::{
    command::{ApiCommand, ReloadMode},
    listener::Listener,
    routes::Scope,
    server::serve,
};
