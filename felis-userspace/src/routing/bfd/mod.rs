//! Bidirectional Forwarding Detection (RFC 5880).
//!
//! A [`Session`] is a state machine that takes and gives [`Packet`]s, with no sockets or clock. The
//! [`Speaker`] drives one for each neighbor, with what arrives on the [`Listeners`], and tells of
//! each [`Change`].

mod complaint;
mod network;
mod packet;
mod session;
mod speaker;
#[cfg(test)]
mod tests;

pub use self::{
    network::Listeners,
    packet::{Packet, State},
    session::{Change, Session, Status},
    speaker::{Client, Speaker},
};
