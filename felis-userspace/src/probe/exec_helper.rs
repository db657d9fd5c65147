//! The helper process that runs `exec` checks' commands, one at a time.
//!
//! It is a subreaper: whatever a command starts becomes the helper's child when its parent ends,
//! even if it has left the process group. So the helper can find and kill all of it.

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, PipeReader, Write},
    os::unix::{
        net::UnixStream,
        process::{CommandExt, ExitStatusExt},
    },
    process::{Child, Command, Stdio},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{
        Pid, PidfdFlags, Signal, WaitOptions, getpid, kill_process, kill_process_group, pidfd_open,
        set_child_subreaper, wait,
    },
    time::Timespec,
};
use serde::{Deserialize, Serialize};

use super::{
    command_clock::{CommandClock, children_of},
    exec_output::Output,
};
use crate::host::helper::Role;

pub const HELPER: Role = Role {
    name: "exec",
    serve,
};

/// A line of JSON from the daemon.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub timeout: Duration,
    pub program: OsString,
    pub arguments: Vec<String>,
    pub environment: Vec<(String, OsString)>,
}

/// A line of JSON in reply.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// Another reply will follow.
    TakingLong,
    TimedOut {
        summary: Option<String>,
    },
    Ended {
        ending: CommandExit,
        summary: Option<String>,
    },
}

impl Reply {
    fn send(&self, mut daemon: &UnixStream) -> io::Result<()> {
        daemon.write_all((serde_json::to_string(self)? + "\n").as_bytes())
    }
}

/// How a command ended.
#[derive(Serialize, Deserialize)]
pub enum CommandExit {
    Exited(i32),
    Killed(i32),
    TooMuchOutput,
    /// The command could not be run, for this `errno`.
    Error(i32),
}

fn serve(daemon: &UnixStream) -> io::Result<()> {
    set_child_subreaper(Some(getpid()))?;
    for line in BufReader::new(daemon).lines() {
        let request = serde_json::from_str(&line?)?;
        let mut output = Output::default();
        let ending = run(request, daemon, &mut output);
        kill_descendants();

        let ending = match ending {
            Ok(Some(ending)) => ending,
            Ok(None) => break,
            Err(error) => CommandExit::Error(error.raw_os_error().unwrap_or(libc::EIO)),
        };
        Reply::Ended {
            ending,
            summary: output.summary(),
        }
        .send(daemon)?;
    }
    Ok(())
}

/// Runs one command. `None` if the daemon has no more use for this helper.
fn run(
    request: Request,
    daemon: &UnixStream,
    output: &mut Output,
) -> io::Result<Option<CommandExit>> {
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&reader, true)?;
    // In a group of its own, so that a script's `kill 0` spares the helper.
    let mut command = Command::new(request.program)
        .args(request.arguments)
        .envs(request.environment)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer.try_clone()?)
        .spawn()?;

    let ending = follow(&mut command, request.timeout, &reader, daemon, output);
    kill_process_group(Pid::from_child(&command), Signal::KILL).ok();
    ending
}

/// Reads the output until the command ends, and not until the pipe does: something that it has left
/// running may hold that open.
fn follow(
    command: &mut Child,
    timeout: Duration,
    pipe: &PipeReader,
    daemon: &UnixStream,
    output: &mut Output,
) -> io::Result<Option<CommandExit>> {
    let exit = pidfd_open(Pid::from_child(command), PidfdFlags::empty())?;
    let mut clock = CommandClock::start(timeout);
    let mut is_taking_long = false;
    loop {
        let mut watched = [
            PollFd::new(daemon, PollFlags::RDHUP),
            PollFd::new(&exit, PollFlags::IN),
            PollFd::new(pipe, PollFlags::IN),
        ];
        let wait = Timespec::try_from(clock.until_next_look()).map_err(io::Error::other)?;
        rustix::io::retry_on_intr(|| poll(&mut watched, Some(&wait)))?;
        // The daemon hangs up when the check is removed, and when it dies.
        if !watched[0].revents().is_empty() {
            return Ok(None);
        }

        clock.advance();
        let status = command.try_wait()?;
        if !output.read_from(pipe) {
            return Ok(Some(CommandExit::TooMuchOutput));
        } else if let Some(status) = status {
            let killed = || CommandExit::Killed(status.signal().unwrap_or_default());
            return Ok(Some(status.code().map_or_else(killed, CommandExit::Exited)));
        } else if clock.charged() >= timeout {
            Reply::TimedOut {
                summary: output.summary(),
            }
            .send(daemon)?;
            return Ok(None);
        } else if !is_taking_long && !clock.charged().is_zero() {
            is_taking_long = true;
            Reply::TakingLong.send(daemon)?;
        }
    }
}

/// Kills a generation at a time, since each one's children then become ours.
fn kill_descendants() {
    while let Ok(reaped) = wait(WaitOptions::NOHANG) {
        if reaped.is_some() {
            continue;
        }
        let children = children_of(getpid());
        for child in &children {
            kill_process(*child, Signal::KILL).ok();
        }
        if children.is_empty() || wait(WaitOptions::empty()).is_err() {
            return;
        }
    }
}
