//! The filter beside its peers.

pub mod cost;
mod filters;
mod threads;
pub mod wire;
