//! Bidirectional Forwarding Detection (RFC 5880).
//!
//! A [`Session`] is a state machine that takes and gives [`Packet`]s, with no sockets or clock. The
//! [`Speaker`] drives one for each neighbor, and tells of each [`Change`].

mod hand_over;
mod hint;
mod network;
mod packet;
mod saved;
mod session;
mod speaker;
#[cfg(test)]
mod tests;

pub use self::{
    hand_over::{Direction, SavedPeers},
    network::{listen, listen_addresses},
    packet::{Packet, State},
    saved::SavedSession,
    session::{Change, Session, Status},
    speaker::{Client, Speaker},
};
