//! The filter beside its peers: the `cost` of one packet, and the packets a second on a `wire`.

pub mod cost;
mod filters;
pub mod wire;
