//! `sql`: every query succeeds, and its rows satisfy its filter.
//!
//! `check` runs the queries. [`postgres`] and [`mysql`] each query over a stream that
//! the probe has opened, so its source address and TLS are those of any other check. Both put what
//! comes back into [`rows::Rows`].

mod check;
pub mod mysql;
mod mysql_backoff;
pub mod mysql_guard;
mod mysql_login;
pub mod postgres;
pub mod rows;
mod wire;

pub(super) use self::check::build;
