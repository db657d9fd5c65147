//! One daemon taking another's place, unseen. `docs/architecture.md` has a diagram, and
//! `docs/restart.md` says what a failure at each step leaves.
//!
//! The new daemon finds its [`Predecessor`] at a [`HandoverSocket`], and is made an [`Offer`]. The
//! [`Successor`] prepares from that while the old daemon runs on. In `hand_over` the old daemon
//! then pauses its engine and sends its state, and in the [`Switch`] its routing thread stands
//! still while the descriptors change hands. That is the commit. The successor comes out of it with
//! an [`InheritedState`].

mod accept;
mod format;
mod hand_over;
mod predecessor;
mod socket;
mod successor;
mod switch;

pub use self::{
    accept::accept_successors,
    format::Offer,
    predecessor::Predecessor,
    socket::HandoverSocket,
    successor::{InheritedState, Successor, TakeOverRemainder},
    switch::Switch,
};
