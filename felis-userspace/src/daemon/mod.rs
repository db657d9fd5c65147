//! Wiring: the only module that knows all the others.
//!
//! [`run`] reads the file, and `prepare` then does everything that can fail: it takes the
//! `Resources` that need privileges, gives those up, builds the `Daemon` that all threads share, and
//! reserves the threads. The `PreparedDaemon` takes over from a [`Predecessor`] if there is one.
//! That is the commit, and starting the threads afterwards cannot fail. `docs/architecture.md` says
//! what runs on each thread, and why.

mod actuators;
mod api_commands;
mod baseline;
mod closings;
#[cfg(feature = "kubernetes")]
mod cluster_thread;
mod engine_thread;
mod fd_name;
mod filter_setup;
mod first_run;
mod hooks;
mod last_good;
mod launch;
mod notices;
mod options;
mod paths_thread;
mod pod;
mod prepare;
mod priority_files;
mod reload_thread;
mod reloads;
mod resources;
mod retries;
mod routing_thread;
mod shared;
mod shutdown;
mod signals;
mod site_thread;
mod startup;
mod supervisor;
mod take_over;
mod turn_recorder;

pub use self::{
    options::Options,
    pod::Pod,
    startup::run,
    take_over::{HandoverSocket, Predecessor},
};
