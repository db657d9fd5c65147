//! `site` and `keep_connections`.

mod greeting;
mod guard;
mod moving;
mod packets;
mod stacked;
