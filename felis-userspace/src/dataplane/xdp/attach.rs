//! Attaching the program to an interface.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};

use super::sys;
use crate::{
    config::XdpMode,
    host::{self, Link, fd_keeper},
    text::one_line,
};

const GENERIC: u32 = 1 << 1;
const NATIVE: u32 = 1 << 2;

/// Another program is on the interface of this name.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0} already has an XDP program, and felis never replaces one; `bpftool net show dev {0}` \
     names it. Remove it, choose other xdp.interfaces, or set xdp.enabled = false"
)]
pub struct Occupied(String);

/// The loaded program.
pub struct Program {
    pub(super) main: OwnedFd,
    /// The build for generic mode, if that needs one of its own.
    pub(super) generic: Option<OwnedFd>,
    pub(super) loaded: Instant,
}

/// The program on one interface, until it is detached or no process has the link open.
pub struct Attachment {
    /// The mode in use, which is never `Auto`.
    pub mode: XdpMode,
    /// Why `auto` fell back to generic mode.
    pub fallback: Option<String>,
    pub link: OwnedFd,
}

impl Attachment {
    /// Whether the attachment is on this interface. It asks the kernel, since an interface can be
    /// deleted and made again under the same name and number.
    pub fn is_on(&self, link: &Link) -> bool {
        // A question that fails is no reason to give up a link.
        sys::link_info(self.link.as_fd()).map_or(true, |info| info.interface == link.index)
    }

    /// The kernel's number for the link, which it does not soon use again.
    pub fn id(&self) -> Option<u32> {
        Some(sys::link_info(self.link.as_fd()).ok()?.id)
    }

    /// Takes the program off the interface, even if another process has the link open.
    pub fn detach(self) {
        sys::detach(self.link.as_fd()).ok();
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.main.as_fd()
    }
}

impl Program {
    fn for_mode(&self, mode: XdpMode) -> BorrowedFd<'_> {
        match &self.generic {
            Some(generic) if mode == XdpMode::Generic => generic.as_fd(),
            _ => self.main.as_fd(),
        }
    }

    /// Takes the place of the program on a predecessor's link.
    pub fn replace_on(&self, attachment: &Attachment) -> io::Result<()> {
        sys::replace_program(attachment.link.as_fd(), self.for_mode(attachment.mode))
    }

    pub fn attach(&self, link: &Link, mode: XdpMode) -> Result<Attachment> {
        let name = &link.name;
        if !link.has_ethernet_header {
            bail!(
                "{name} has no Ethernet header, so felis cannot filter it; \
                 name the card beneath it in xdp.interfaces"
            );
        }

        self.attach_in(mode, link).map_err(|error| {
            if is_occupied(&error) {
                Occupied(name.clone()).into()
            } else if mode == XdpMode::Native {
                let reason = self.explain_refusal(link, &error);
                anyhow!(
                    "cannot attach to {name} in native mode: {reason}; \
                     xdp.mode = \"auto\" falls back"
                )
            } else {
                let hint = if error.raw_os_error() == Some(libc::EINVAL) {
                    "; this kernel may lack XDP links, which came in Linux 5.9"
                } else {
                    ""
                };
                anyhow!("cannot attach to {name}: {error}{hint}")
            }
        })
    }

    fn attach_in(&self, mode: XdpMode, interface: &Link) -> io::Result<Attachment> {
        let mut fallback = None;
        if mode != XdpMode::Generic {
            match self.link(interface, XdpMode::Native) {
                Ok(link) => {
                    return Ok(Attachment {
                        mode: XdpMode::Native,
                        fallback,
                        link,
                    });
                }
                Err(error) if mode == XdpMode::Native || is_occupied(&error) => return Err(error),
                Err(error) => fallback = Some(self.explain_refusal(interface, &error)),
            }
        }

        let link = self.link(interface, XdpMode::Generic)?;
        Ok(Attachment {
            mode: XdpMode::Generic,
            fallback,
            link,
        })
    }

    /// Why native mode was refused: in the driver's own words, if it has any.
    fn explain_refusal(&self, link: &Link, error: &io::Error) -> String {
        if let Ok(Some(reason)) = host::why_native_xdp_is_refused(link.index, self.main.as_fd()) {
            return format!("the kernel says: {}", one_line(&reason));
        }
        let guess = match error.raw_os_error() {
            Some(libc::EOPNOTSUPP) => "has no native XDP, or none with its present settings".into(),
            _ => format!("refused ({error})"),
        };
        format!("the driver {guess}; the kernel's log may say more")
    }

    fn link(&self, link: &Link, mode: XdpMode) -> io::Result<OwnedFd> {
        let flags = if mode == XdpMode::Generic {
            GENERIC
        } else {
            NATIVE
        };
        // The link of a daemon that has just been killed may linger, and then takes the kernel a moment.
        let deadline =
            (self.loaded + fd_keeper::LINGER).max(Instant::now()) + Duration::from_millis(500);
        loop {
            match sys::attach(self.for_mode(mode), link.index, flags) {
                Err(error) if is_occupied(&error) && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                result => return result,
            }
        }
    }
}

fn is_occupied(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST))
}
