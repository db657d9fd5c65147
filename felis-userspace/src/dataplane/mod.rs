//! What happens to packets.

pub mod xdp;
