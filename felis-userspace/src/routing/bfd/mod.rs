//! Bidirectional Forwarding Detection.
//!
//! `session` is a state machine without sockets or a clock; `speaker` drives it.

mod network;
mod packet;
mod session;
mod speaker;
#[cfg(test)]
mod tests;

pub use self::{
    packet::{Packet, State},
    session::{Change, Session, Status},
    speaker::Speaker,
};
