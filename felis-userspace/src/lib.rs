//! felis checks the services behind each VIP, tells the routers which VIPs this node can serve, and has an XDP
//! program count each VIP's traffic and drop it while the VIP is withdrawn.
//!
//! `docs/architecture.md` is the map. This is a library only so that tests, benchmarks and fuzzers can reach in.

pub mod api;
pub mod bfd;
pub mod bgp;
pub mod cli;
pub mod clock;
pub mod config;
pub mod daemon;
pub mod engine;
pub mod host;
pub mod probe;
pub mod sync;
pub mod text;
pub mod xdp;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const COMMIT: &str = env!("FELIS_COMMIT");
