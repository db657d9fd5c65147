//! Turns another program's configuration into a felis file that means the same.
//!
//! [`pathosd::import`] and [`healthchecker::import`] each give a [`Draft`]: the TOML, and a note
//! for whatever could not be carried over. Neither expands a placeholder. `metallb` gives a chart's
//! values instead.

mod draft;
pub mod healthchecker;
#[cfg(feature = "kubernetes")]
pub mod metallb;
pub mod pathosd;

pub use self::draft::Draft;
