//! `felis operator`: gives Services their addresses. The Services are its only state.
//!
//! `allocation` says what each should have, with no I/O. The `Controller` writes that to their
//! status, for as long as the `lease` says that this process leads.

mod allocation;
mod controller;
mod holders;
mod lease;
mod servers;
mod startup;
#[cfg(test)]
mod tests;

pub use self::startup::{Addresses, run};
