//! Has the filter outlive a daemon that is killed, if a VIP keeps connections. The routers need a
//! moment to notice, and without the filter the stack would reset what they still send.

use std::{io, os::fd::AsFd};

use super::xdp::Attachment;
use crate::host::fd_keeper::FdKeeper;

#[derive(Default)]
pub(super) struct Linger {
    keeper: FdKeeper,
    /// The IDs of the links that the keeper has. `None` at first, since it may have a predecessor's.
    kept: Option<Vec<Option<u32>>>,
}

impl Linger {
    pub fn update<'a>(
        &mut self,
        attachments: impl Iterator<Item = &'a Attachment>,
        is_wanted: bool,
    ) -> io::Result<()> {
        let (mut ids, mut links) = (Vec::new(), Vec::new());
        if is_wanted {
            (ids, links) = attachments
                .map(|attachment| (attachment.id(), attachment.link.as_fd()))
                .unzip();
        }
        if self.kept.as_ref() != Some(&ids) || self.keeper.has_failed() {
            self.kept = None;
            self.keeper.keep(&links)?;
            self.kept = Some(ids);
        }
        Ok(())
    }
}

impl Drop for Linger {
    /// Lets go of the links, which are about to be detached or are a successor's.
    fn drop(&mut self) {
        if self.kept.as_ref().is_some_and(|kept| !kept.is_empty()) {
            self.keeper.keep(&[]).ok();
        }
    }
}
