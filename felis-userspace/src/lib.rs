//! felis checks the services behind each VIP, tells the routers which VIPs this node can serve, and
//! has an XDP program count each VIP's traffic and drop it while the VIP is withdrawn.
//!
//! `docs/architecture.md` is the map. This is a library only so that tests, benchmarks and fuzzers
//! can reach in.

#[forbid(unsafe_code)]
pub mod api;
pub mod backoff;
#[forbid(unsafe_code)]
pub mod cli;
pub mod clock;
#[forbid(unsafe_code)]
pub mod config;
#[forbid(unsafe_code)]
pub mod daemon;
pub mod dataplane;
#[forbid(unsafe_code)]
pub mod engine;
pub mod host;
#[forbid(unsafe_code)]
pub mod import;
#[forbid(unsafe_code)]
pub mod lifecycle;
#[cfg(feature = "kubernetes")]
#[forbid(unsafe_code)]
pub mod operator;
#[cfg(feature = "otel")]
#[forbid(unsafe_code)]
pub mod otel;
#[forbid(unsafe_code)]
pub mod probe;
#[forbid(unsafe_code)]
pub mod reconcile;
#[forbid(unsafe_code)]
pub mod routing;
#[forbid(unsafe_code)]
pub mod source;
#[forbid(unsafe_code)]
pub mod status;
pub mod sync;
pub mod text;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const COMMIT: &str = env!("FELIS_COMMIT");
