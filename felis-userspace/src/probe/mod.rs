//! Probes measure, and remember nothing but an open connection.
//!
//! Each type of check is one file with a `Prober`, and a function `build` that makes it. A
//! [`ProbeBuilder`] wraps that in a [`Probe`], which adds the timeout and the address guard. The
//! [`Scheduler`] runs each probe on its interval, and leaves [`ProbeResult`]s in a [`ResultQueue`]
//! for the engine.

#![allow(
    clippy::unnecessary_wraps,
    reason = "every `build` has the same signature"
)]

mod always;
mod builder;
mod cache;
mod dns;
mod dns_client;
mod environment;
mod error;
mod exec;
mod grpc;
pub mod helper;
mod http;
mod jq;
mod jq_filter;
mod listen;
mod net;
mod ping;
mod prober;
pub mod rcon;
mod resolve;
mod results;
mod runner;
mod scheduler;
mod tcp;
mod tls;
mod udp;

pub use self::{
    builder::ProbeBuilder,
    environment::Environment,
    results::{ProbeResult, ResultQueue},
    runner::Probe,
    scheduler::Scheduler,
};
