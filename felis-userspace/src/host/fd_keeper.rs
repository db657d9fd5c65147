//! Keeping descriptors open for a moment after this process has died.
//!
//! A helper process holds copies. systemd would kill that together with the daemon, so under
//! systemd its own store holds them, until it starts the daemon again.

use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::{Duration, Instant},
};

use super::{
    descriptors,
    helper::{self, Role},
    systemd,
};

/// For how long the helper outlives the daemon.
pub const LINGER: Duration = Duration::from_millis(1500);

pub const HELPER: Role = Role {
    name: "keeper",
    serve,
};

#[derive(Default)]
pub struct FdKeeper {
    helper: Option<(tokio::process::Child, UnixStream)>,
}

impl FdKeeper {
    /// Keeps these in place of the earlier ones.
    pub fn keep(&mut self, fds: &[BorrowedFd]) -> io::Result<()> {
        if systemd::unit().is_some() {
            return systemd::store(fds);
        }
        if self.has_failed() {
            self.helper = None;
        }
        if self.helper.is_none() && !fds.is_empty() {
            let (ours, theirs) = UnixStream::pair()?;
            let process = helper::command(&HELPER)
                .stdin(OwnedFd::from(theirs))
                .spawn()?;
            self.helper = Some((process, ours));
        }
        if let Some((_, socket)) = &self.helper {
            descriptors::send(socket, fds)?;
        }
        if fds.is_empty() {
            self.helper = None;
        }
        Ok(())
    }

    /// Whether the helper has died, and so keeps nothing.
    pub fn has_failed(&mut self) -> bool {
        self.helper
            .as_mut()
            .is_some_and(|(process, _)| !matches!(process.try_wait(), Ok(None)))
    }
}

fn serve(daemon: &UnixStream) -> io::Result<()> {
    let mut kept = Vec::new();
    loop {
        if descriptors::wait_until_readable(
            daemon.as_fd(),
            Instant::now() + Duration::from_hours(1),
        ) {
            let Some(fds) = descriptors::receive(daemon)? else {
                break;
            };
            kept = fds;
        }
    }
    if !kept.is_empty() {
        std::thread::sleep(LINGER);
    }
    Ok(())
}
