//! This very program, started again to do what must not happen inside the daemon.
//!
//! A helper first gives up all that it has inherited. That is simpler and safer there than between
//! `fork` and `exec` in a daemon with threads, and lets the daemon spawn without copying its
//! memory.

use std::{ffi::OsString, io, os::unix::process::CommandExt, process::ExitCode};

use rustix::{
    process::{Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit},
    thread::CapabilitySet,
};

use super::jq_filter;
use crate::host::privileges;

/// The first argument that makes this program a helper.
pub const MARKER: &str = "--internal-helper";
pub(super) const EXEC: &str = "exec";
pub(super) const JQ: &str = "jq";

/// In a process group of its own, and with none of the daemon's environment, where its secrets may
/// be.
pub(super) fn command(role: &str) -> tokio::process::Command {
    // Not the path that we were started by: an upgrade may have replaced that.
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command
        .arg0("felis")
        .args([MARKER, role])
        .env_clear()
        .process_group(0)
        .kill_on_drop(true);
    command
}

/// `arguments` are those after the marker.
pub fn main(arguments: &[OsString]) -> ExitCode {
    let result = disinherit().and_then(|()| match arguments {
        [role] if role == JQ => jq_filter::serve(),
        [role, program, arguments @ ..] if role == EXEC => {
            Err(std::process::Command::new(program).args(arguments).exec())
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    });
    result.map_or_else(
        |error| {
            eprintln!("cannot start: {error}");
            ExitCode::from(127)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn disinherit() -> io::Result<()> {
    privileges::keep_only(CapabilitySet::empty())?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // The daemon's own close on exec, but those that it inherited may not.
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
