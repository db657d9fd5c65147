//! A BGP speaker that originates, and keeps only the default routes that it is sent (RFC 4271).
//!
//! A [`Session`] is the state machine for one neighbor, with no sockets or clock. It has up to two
//! `Connection`s until one wins, and sends what the [`Rib`] wants. The [`Speaker`] drives all the
//! sessions from one thread, each in a task of its own. A [`Failure`] says why a session is down,
//! and what to do about it.

mod adj_rib_out;
mod connection;
mod failure;
mod hand_over;
mod listener;
mod network;
mod notification;
mod packet;
mod path;
mod peer;
mod received;
mod retry;
mod rib;
mod routes;
mod saved;
mod saved_routes;
mod session;
mod speaker;
mod status;
#[cfg(test)]
mod tests;
mod update;

pub use self::{
    adj_rib_out::{AdjRibOut, SentRoute},
    connection::LocalAddresses,
    failure::Failure,
    listener::{listen, listen_addresses, screen},
    notification::{Code, Notification},
    received::OfferedDefault,
    rib::Rib,
    routes::Routes,
    saved::{ClosingConnection, SavedSessions},
    saved_routes::SavedRib,
    session::{Action, Session, Side},
    speaker::Speaker,
    status::{Negotiated, NeighborStatus, SessionState},
    update::NextHop,
};
pub use crate::config::{Family, PerFamily};
