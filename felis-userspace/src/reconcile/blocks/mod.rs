//! The node's blocks, from a command to the kernel and the disk.
//!
//! The [`BlockKeeper`] owns them. It has `guard` judge each change, puts the result in force, and
//! then has the `BlockFile` store it. In a take-over they travel as [`SavedBlocks`].

mod file;
mod guard;
mod keeper;

pub use self::keeper::{BlockKeeper, SavedBlocks};
