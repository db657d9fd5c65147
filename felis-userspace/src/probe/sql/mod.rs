//! `sql`: every query succeeds, and its rows satisfy its filter.
//!
//! `check` runs the queries. [`postgres`] and [`mysql`] each log in and query over a stream that
//! the probe has opened, so its source address and TLS are those of any other check. Both put what
//! comes back into [`rows::Rows`].

mod check;
pub mod mysql;
pub mod mysql_guard;
pub mod postgres;
pub mod rows;
mod wire;

pub(super) use self::check::build;
