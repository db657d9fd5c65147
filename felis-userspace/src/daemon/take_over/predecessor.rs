//! The daemon that runs, as a successor or `felis restart` sees it.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::socket::UnixCredentials;
use rustix::process::{Signal, pidfd_send_signal};
use serde::de::DeserializeOwned;

use super::{
    format::{FORMAT, HandoverMessage, Hello, Offer, Refusable},
    socket::HandoverSocket,
};
use crate::{
    host::{Channel, MemoryFile, Received, descriptors},
    source::Recording,
    text::one_line,
};

/// How long to wait for an answer. The old daemon first finishes a reload that is under way.
const REPLY_TIMEOUT: Duration = Duration::from_mins(1);

pub struct Predecessor {
    channel: Channel,
    process: OwnedFd,
    pub credentials: UnixCredentials,
    pub version: String,
    pub offer: Offer,
    /// The files of each generation, oldest first.
    pub(super) recordings: Vec<Arc<MemoryFile>>,
}

impl Predecessor {
    /// What to say of a daemon that runs and has no hand-over socket.
    pub const CANNOT_HAND_OVER: &str = "the felis that runs cannot hand over: it is version 0.1.0, \
        or in another network namespace. It is left running; drain it, and stop and start it";

    /// Connects to the daemon that runs, and receives its offer. `None` if nobody listens on any of
    /// the sockets.
    pub fn find(sockets: &[HandoverSocket]) -> Result<Option<Self>> {
        for socket in sockets {
            let Some(channel) =
                Channel::connect(&socket.name).context("cannot reach the felis that runs")?
            else {
                continue;
            };
            // Anybody can listen under a name, and what it sends says which commands to run.
            let credentials = channel.peer()?;
            let user = credentials.uid();
            ensure!(
                user == 0 || sockets.iter().any(|socket| socket.owner == user),
                "user {user} listens on @{}, and does not own felis's files",
                socket.name
            );
            return Self::receive_offer(channel, credentials).map(Some);
        }
        Ok(None)
    }

    fn receive_offer(channel: Channel, credentials: UnixCredentials) -> Result<Self> {
        let Hello { format, version } = next_message(&channel)?.body.read()?;
        let version = one_line(&version);
        ensure!(
            format == FORMAT,
            "the felis that runs ({version}) hands over in format {format}, and this one reads \
             format {FORMAT}. It is left running; drain it, and stop and start it"
        );

        let (offer, fds) = receive(&channel)?;
        let mut fds = fds.into_iter();
        Ok(Self {
            channel,
            process: fds.next().context("the offer is not whole")?,
            credentials,
            version,
            offer,
            recordings: fds.map(|file| Arc::new(file.into())).collect(),
        })
    }

    /// The files that its configuration was last read from.
    pub fn latest_recording(&self) -> Result<Recording> {
        Ok(self
            .recordings
            .last()
            .context("the offer is not whole")?
            .read()?)
    }

    /// Ends the conversation. The descriptor becomes readable when the process ends.
    pub fn into_process(self) -> OwnedFd {
        self.process
    }

    pub(super) fn send(&self, message: &HandoverMessage) {
        // If it has gone, what it said last is still to be read.
        self.channel.send(message, &[]).ok();
    }

    pub(super) fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        receive(&self.channel)
    }

    /// Waits for the process to end after the commit. One that hangs would keep the routes and the
    /// filter alive after this daemon, so it is killed.
    pub async fn wait_for_exit(self) {
        let deadline = Instant::now() + Duration::from_secs(7);
        // Polled, since registering a descriptor with the runtime could fail.
        while !descriptors::wait_until_readable(self.process.as_fd(), Instant::now()) {
            if Instant::now() >= deadline {
                tracing::warn!("the predecessor has not exited; killing it");
                pidfd_send_signal(&self.process, Signal::KILL).ok();
                return;
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}

fn next_message(channel: &Channel) -> Result<Received> {
    channel
        .receive(Instant::now() + REPLY_TIMEOUT)
        .map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => anyhow!("the felis that runs does not answer"),
            io::ErrorKind::UnexpectedEof => {
                anyhow!("the felis that ran has gone, or another has taken over")
            }
            _ => error.into(),
        })
}

fn receive<T: DeserializeOwned>(channel: &Channel) -> Result<(T, Vec<OwnedFd>)> {
    let Received { body, fds } = next_message(channel)?;
    match body
        .read::<Refusable<T>>()
        .context("cannot read the state of the felis that runs")?
    {
        Ok(message) => Ok((message, fds)),
        Err(reason) => bail!(
            "the felis that runs does not hand over: {}",
            one_line(&reason)
        ),
    }
}
