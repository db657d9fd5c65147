//! `site` and `keep_connections`.

mod devices;
mod greeting;
mod guard;
mod moving;
mod packets;
