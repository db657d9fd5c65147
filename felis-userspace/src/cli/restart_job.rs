//! The part of `felis restart` that runs inside the service.
//!
//! A successor needs the unit's sandbox and the capabilities of start-up, which the daemon has
//! given up. Only systemd can grant those, and it does so to `ExecReload=`. So `felis restart`
//! listens under an agreed name and has the unit reloaded, and a `felis reload` that finds it
//! listening starts a successor instead.

use std::{
    ffi::OsStr,
    io::{self, Read, Write},
    os::{fd::AsFd, unix::ffi::OsStrExt},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::{
    answer::{self, Answer},
    client::Client,
    restart_trial,
};
use crate::{
    daemon::{HandoverSocket, Predecessor},
    host::{Channel, descriptors},
};

/// How long to wait for the successor. It is less than systemd gives a reload.
const TAKE_OVER_TIMEOUT: Duration = Duration::from_secs(80);
const FLAGS: [&str; 2] = ["--take-over", "--awaited"];

/// What the job tells `felis restart`. `None` in its place is success.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub exit_status: Option<i32>,
    pub message: String,
}

impl Failure {
    fn of(error: &anyhow::Error) -> Self {
        let (message, exit_status) = answer::explain(error);
        Self {
            exit_status: Some(exit_status.into()),
            message: message + "\n",
        }
    }
}

pub fn meeting_point(socket: &HandoverSocket) -> String {
    format!("{}/restart", socket.name)
}

/// The name that `felis restart --safe` listens under too.
pub fn trial_request(socket: &HandoverSocket) -> String {
    format!("{}/safe", meeting_point(socket))
}

pub struct Job {
    asker: Channel,
    socket: HandoverSocket,
    main_process: u32,
}

/// The restart to carry out. `None` unless systemd runs this command, and root or the service's
/// user waits for a restart.
pub fn requested(client: &Client) -> Option<Job> {
    let main_process = std::env::var("MAINPID").ok()?.parse().ok()?;
    let socket = HandoverSocket::of_socket(client.socket()?)?;
    let asker = Channel::connect(&meeting_point(&socket)).ok()??;
    let user = asker.peer().ok()?.uid();
    (user == 0 || user == geteuid().as_raw()).then_some(Job {
        asker,
        socket,
        main_process,
    })
}

impl Job {
    pub fn run(self, client: &Client) -> Result<Answer> {
        let outcome = self
            .try_checks(client)
            .and_then(|()| self.start_successor());
        let failure = outcome.unwrap_or_else(|error| Some(Failure::of(&error)));
        self.asker.send(&failure, &[]).ok();
        if let Some(failure) = &failure {
            io::stderr().write_all(failure.message.as_bytes())?;
        }
        Ok(failure.is_none().into())
    }

    /// With `--safe`, tries the checks here, in the sandbox that the successor will have.
    fn try_checks(&self, client: &Client) -> Result<()> {
        if Channel::connect(&trial_request(&self.socket))?.is_none() {
            return Ok(());
        }
        let predecessor = Predecessor::find(std::slice::from_ref(&self.socket))?;
        let recording = predecessor
            .context(Predecessor::CANNOT_HAND_OVER)?
            .latest_recording()?;
        restart_trial::run(client, &restart_trial::load_again(&recording)?.config)
    }

    /// Runs this binary with the arguments of the daemon that runs, and waits for the outcome.
    fn start_successor(&self) -> Result<Option<Failure>> {
        let line = std::fs::read(format!("/proc/{}/cmdline", self.main_process))
            .context("cannot read the daemon's arguments")?;
        let words = line
            .strip_suffix(&[0])
            .unwrap_or(&line)
            .split(|byte| *byte == 0)
            .skip(1)
            .map(OsStr::from_bytes);
        let mut successor = Command::new(std::env::current_exe()?)
            .args(words.filter(|word| FLAGS.iter().all(|flag| flag != word)))
            .args(FLAGS)
            .env_remove("MAINPID")
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot start the successor")?;

        let mut errors = successor.stderr.take().context("no pipe")?;
        if !descriptors::wait_until_readable(errors.as_fd(), Instant::now() + TAKE_OVER_TIMEOUT) {
            successor.kill()?;
            anyhow::bail!(
                "the successor did not take over within {TAKE_OVER_TIMEOUT:?}, and is killed"
            );
        }
        let mut message = String::new();
        errors.read_to_string(&mut message)?;
        // A successor that is killed says nothing either, and `felis restart` asks the daemon to be
        // sure.
        if message.is_empty() {
            return Ok(None);
        }
        Ok(Some(Failure {
            exit_status: successor.wait()?.code(),
            message,
        }))
    }
}
