//! What the routers hear.
//!
//! [`bgp`] announces the routes, and [`bfd`] notices a lost path sooner than BGP can. The two
//! folders read alike: a `Session` is a state machine with no sockets or clock, and a `Speaker`
//! drives all the sessions from one thread.
//!
//! [`discovery`] finds the routers that have no address in the file, and [`default_route`] installs
//! the way back that they offer. A [`NeighborChange`] is what a take-over does to a neighbor.

pub mod bfd;
pub mod bgp;
pub mod default_route;
pub mod discovery;
mod neighbor_change;
mod neighbors;

pub use self::{
    neighbor_change::{LiveSession, NeighborChange},
    neighbors::{EstablishedSession, NeighborFeed, Neighbors, RecipientCounter},
};
