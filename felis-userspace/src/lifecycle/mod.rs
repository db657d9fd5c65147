//! How the daemon itself is doing.
//!
//! Its [`Lifecycle`] has the [`Phase`] that it is in, the [`Heartbeats`] of its loops, and the
//! [`Faults`] that it is trying to mend. Every thread may read and change these.

mod faults;
mod heartbeats;
mod phase;

pub use self::{
    faults::{Fault, Faults},
    heartbeats::Heartbeats,
    phase::{Lifecycle, Phase},
};
