//! The node's blocks, from a command to the kernel and the disk.
//!
//! The [`BlockKeeper`] owns them. It has `guard` judge each change, the `BlockEnforcer` put the
//! result in force, and then the `BlockFile` store it. In a take-over they travel as
//! [`SavedBlocks`].

mod enforcer;
mod file;
mod guard;
mod keeper;
mod messages;

pub use self::keeper::{BlockKeeper, SavedBlocks};
