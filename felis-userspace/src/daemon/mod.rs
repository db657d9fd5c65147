//! Wiring: the only module that knows all the others.
//!
//! [`run`] reads the file, acquires the `Resources` that need privileges, gives those up, and
//! starts the threads. The reload thread then applies the first configuration as it does every
//! later one. `docs/architecture.md` says what runs on each thread, and why.

mod closings;
mod engine_thread;
mod logging;
mod options;
mod orders;
mod paths_thread;
mod priority_files;
mod probe_thread;
mod reload_thread;
mod resources;
mod routing_thread;
mod running;
mod signals;
mod startup;
mod supervisor;
mod table_task;

pub use self::{options::Options, startup::run};
