//! The filter beside its peers.

pub mod cost;
mod filters;
pub mod wire;
