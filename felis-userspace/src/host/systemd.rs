//! The notification protocol. Without systemd, all of this does nothing.

use std::{io, os::fd::BorrowedFd};

use sd_notify::NotifyState;

const STORED: NotifyState = NotifyState::FdName("filter");

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!(%error, "cannot notify systemd");
    }
}

pub fn ready() {
    notify(&[NotifyState::Ready]);
}

pub fn reloading() {
    let mut states = vec![NotifyState::Reloading];
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        states.push(now);
    }
    notify(&states);
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

pub fn status(line: &str) {
    notify(&[NotifyState::Status(line)]);
}

pub fn feed_watchdog() {
    notify(&[NotifyState::Watchdog]);
}

/// Tells systemd that `process` takes this one's place in the unit.
pub fn pass_on_to(process: u32) {
    notify(&[NotifyState::MainPid(process)]);
}

/// Puts these in the unit's descriptor store, in place of what is there.
pub(super) fn store(fds: &[BorrowedFd]) -> io::Result<()> {
    sd_notify::notify(&[NotifyState::FdStoreRemove, STORED])?;
    if fds.is_empty() {
        return Ok(());
    }
    // A BPF link cannot be polled.
    let states = [
        NotifyState::FdStore,
        STORED,
        NotifyState::Custom("FDPOLL=0"),
    ];
    sd_notify::notify_with_fds(&states, fds)
}

/// Closes what a daemon that has died has left in the store, and systemd has passed on.
pub fn discard_stored() {
    for fd in sd_notify::listen_fds().into_iter().flatten() {
        nix::unistd::close(fd).ok();
        notify(&[NotifyState::FdStoreRemove, STORED]);
    }
}

/// The service that this process is in, if systemd listens to it.
pub fn unit() -> Option<String> {
    std::env::var_os("NOTIFY_SOCKET").and(std::env::var_os("INVOCATION_ID"))?;
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let name = groups
        .split(['/', '\n'])
        .rfind(|part| part.ends_with(".service"))?;
    Some(name.into())
}
