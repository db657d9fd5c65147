//! A file as a tree of text that remembers where everything stood. Past here, all formats are the
//! same.
//!
//! A [`Format`] parses text into a `Document`, whose [`Node`]s each have a [`Span`]. Every scalar
//! stays text, with its [`placeholder`]s unexpanded, until a key says what it means.

mod format;
mod json;

pub mod placeholder;
mod toml;
mod tree;
mod yaml;

pub(super) use self::format::Document;
pub use self::{
    format::{Format, decode},
    tree::{Entry, Kind, Malformed, Node, Size, Span},
};
