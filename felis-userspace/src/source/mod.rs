//! Where the wanted configuration comes from. A source gives a whole snapshot or its errors, and
//! applies nothing.
//!
//! [`FileSource`] reads the main file, the files that it includes and those that it names. It
//! remembers what each looked like, and so can tell when reading again may give something else. A
//! [`Recording`] lets another process read them as they were, and [`LastGood`] a later run.
//!
//! The other source is `kubernetes`, whose [`WatchHealth`] says how current it is.

mod disk;
mod env_file;
mod file;
#[cfg(feature = "kubernetes")]
pub mod kubernetes;
mod last_good;
mod recording;
mod watch_health;

pub use self::{
    disk::Disk, file::FileSource, last_good::LastGood, recording::Recording,
    watch_health::WatchHealth,
};
