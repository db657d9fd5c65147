//! Probes measure, and remember nothing but an open connection.
//!
//! Each type of check is one file with a `Prober`, and a function `build` that makes it. A
//! [`ProbeBuilder`] wraps that in a [`Probe`], which adds the timeout and the address guard. The
//! [`Scheduler`] runs each probe on its interval, and leaves [`ProbeResult`]s in a [`ResultQueue`]
//! for the engine. [`Lanes`] are the threads that they run on, and the [`Pace`] says whether they
//! keep up.

#![allow(
    clippy::unnecessary_wraps,
    reason = "every `build` has the same signature"
)]

mod always;
mod builder;
mod cache;
mod command_clock;
mod dns;
mod dns_client;
mod environment;
mod error;
mod exec;
mod exec_helper;
mod grpc;
pub mod helper;
mod http;
mod http_stream;
mod jq;
mod jq_filter;
mod lanes;
mod listen;
mod net;
mod pace;
mod path;
mod ping;
mod prober;
mod ration;
pub mod rcon;
mod resolve;
mod results;
mod runner;
mod scheduler;
mod stopwatch;
mod tcp;
mod tls;
mod udp;
mod worker_pool;

pub use self::{
    builder::ProbeBuilder,
    environment::Environment,
    lanes::Lanes,
    pace::Pace,
    ration::PERIOD as RATION_PERIOD,
    results::{ProbeResult, ResultQueue},
    runner::Probe,
    scheduler::Scheduler,
};
