//! This very program, started again to do what must not happen inside the daemon.
//!
//! A helper first gives up all that it has inherited. That is simpler and safer there than between
//! `fork` and `exec` in a daemon with threads, and lets the daemon spawn without copying its
//! memory.

use std::{
    ffi::OsString,
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    process::{ExitCode, Stdio},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::privileges;

/// The first argument that makes this program a helper.
pub const MARKER: &str = "--internal-helper";

/// A job that a helper can do.
pub struct Role {
    pub name: &'static str,
    /// Does the job, given a socket to the daemon.
    pub serve: fn(&UnixStream) -> io::Result<()>,
}

/// The command that starts a helper. It runs in a process group of its own, and with none of the
/// daemon's environment, where its secrets may be.
pub fn command(role: &Role) -> tokio::process::Command {
    // Not the path that we were started by: an upgrade may have replaced that.
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command
        .arg0("felis")
        .args([MARKER, role.name])
        .env_clear()
        .process_group(0)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command
}

/// A helper's `main`. `arguments` are those after the marker, and standard input is a socket to the
/// daemon.
pub fn main(arguments: &[OsString], roles: &[Role]) -> ExitCode {
    let served = drop_inherited().and_then(|()| {
        let daemon = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let role = roles.iter().find(|role| arguments == [role.name]);
        (role.ok_or(io::ErrorKind::InvalidInput)?.serve)(&daemon)
    });
    if served.is_ok() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn drop_inherited() -> io::Result<()> {
    privileges::give_up_all()?;
    rustix::thread::set_name(c"felis-helper")?;
    // The daemon's own descriptors close on exec, but those that it inherited may not.
    let open = std::fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for descriptor in open
        .filter(|descriptor| *descriptor > 2)
        .collect::<Vec<std::os::fd::RawFd>>()
    {
        nix::unistd::close(descriptor).ok();
    }

    // Programs that use select() break under the limit that the daemon has raised.
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.current.map(|current| current.min(1024)),
            ..limit
        },
    )?)
}
