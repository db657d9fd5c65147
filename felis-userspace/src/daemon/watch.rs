//! Notices that the file may have been edited.

use std::{os::unix::fs::MetadataExt, path::Path, time::Duration};

/// Polls the path rather than watching an inode, so a rename, or a symlink that is pointed elsewhere, counts too.
#[derive(Default)]
pub struct Watch {
    /// `None` before the first look.
    seen: Option<Signature>,
}

#[derive(PartialEq)]
enum Signature {
    Missing,
    File {
        device: u64,
        inode: u64,
        size: u64,
        changed: (i64, i64),
    },
}

impl Watch {
    /// Whether the file may be another than at the last call. Call it before reading the file.
    pub fn has_moved(&mut self, path: &Path) -> bool {
        /// Timestamps are coarse: a second edit this soon after the first may leave them as they are, so the caller
        /// must not read before it has passed.
        const GRAIN: Duration = Duration::from_millis(20);
        let about = std::fs::metadata(path).ok();
        let is_fresh = about
            .as_ref()
            .and_then(|about| about.modified().ok()?.elapsed().ok())
            .is_some_and(|age| age < GRAIN);
        if is_fresh {
            std::thread::sleep(GRAIN);
        }
        let now = about.map_or(Signature::Missing, |about| Signature::File {
            device: about.dev(),
            inode: about.ino(),
            size: about.size(),
            changed: (about.ctime(), about.ctime_nsec()),
        });
        let has_moved = self.seen.as_ref() != Some(&now);
        self.seen = Some(now);
        has_moved
    }
}
