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
mod dialer;
mod dns;
pub mod dns_answer;
pub mod dns_client;
mod environment;
mod error;
mod exec;
mod exec_helper;
mod exec_output;
mod grpc;
mod http;
mod http2;
#[cfg(feature = "http3")]
mod http3;
mod http_connection;
mod http_stream;
mod icmp_rate_limit;
mod jq;
pub mod jq_filter;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "kafka")]
pub mod kafka_wire;
mod keep_alive;
mod lanes;
#[cfg(not(all(feature = "kafka", feature = "sql")))]
mod left_out;
mod listen;
mod net;
pub mod one_shot;
mod pace;
mod path;
mod ping;
mod prober;
mod proxy_protocol;
pub mod rcon;
mod resolve;
mod results;
mod runner;
mod scheduler;
#[cfg(any(feature = "kafka", feature = "sql"))]
pub mod scram;
#[cfg(feature = "sql")]
pub mod sql;
pub mod stopwatch;
mod tcp;
mod tls;
#[cfg(any(feature = "http3", feature = "sql"))]
mod tls_deferred;
mod tls_diagnosis;
mod tls_stream;
mod tls_trust;
mod udp;
mod vips;
mod worker_pool;

#[cfg(not(feature = "kafka"))]
use self::left_out::kafka;
#[cfg(not(feature = "sql"))]
use self::left_out::sql;
pub use self::{
    builder::ProbeBuilder,
    environment::Environment,
    exec_helper::HELPER as EXEC_HELPER,
    icmp_rate_limit::PERIOD as ALLOWANCE_PERIOD,
    jq_filter::HELPER as JQ_HELPER,
    lanes::Lanes,
    pace::Pace,
    results::{ProbeResult, ResultQueue},
    runner::Probe,
    scheduler::Scheduler,
    tls::{Stream, TlsConfigs},
};
