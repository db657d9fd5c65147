//! The XDP program by itself.
//!
//! `cost` times one packet with a `Timer`, `veth` floods a `Wire`, and `serving` puts nginx behind
//! the filter. `filters` loads felis's program, and `peers` those that it is compared with.

mod addresses;
pub mod cost;
mod filters;
mod frames;
mod napi;
mod peers;
pub mod serving;
mod timer;
pub mod veth;
mod wire;
