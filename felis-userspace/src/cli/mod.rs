//! The command line.
//!
//! [`main`] parses the [`Arguments`] and runs one command. Most commands have a file here, and
//! reach the daemon through a `Client`. Each ends with an `Answer` or an error, which decides the
//! exit status.

mod answer;
mod arguments;
mod blocks;
mod capture;
mod check;
mod client;
#[cfg(feature = "kubernetes")]
mod cluster;
mod config_file;
mod dispatch;
mod drain;
mod drain_wait;
mod events;
mod healthcheck;
mod import;
mod jq_test;
mod pcapng;
mod reload;
mod restart;
mod restart_job;
mod restart_trial;
mod routes;
mod since;
mod site;
mod site_status;
mod site_top;
mod sources;
mod status;
mod table;
mod top;
mod undrain_wait;
mod vip_details;
mod vip_filters;

pub use self::{arguments::Arguments, dispatch::main};
