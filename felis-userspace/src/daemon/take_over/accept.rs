//! Who may take over.

use std::{fs, os::fd::OwnedFd, sync::Arc};

use anyhow::{Result, ensure};
use nix::unistd::geteuid;
use tokio::{
    net::UnixListener,
    sync::{Semaphore, mpsc::UnboundedSender},
};

use super::{
    format::{FORMAT, Hello, Refusable},
    hand_over::HandOver,
    switch::Switch,
};
use crate::{
    clock::Heartbeat,
    daemon::{fd_name::FdName, shared::Daemon},
    host::{Channel, threads},
};

/// How many successors may prepare at once. Each has a thread, so that one that hangs holds up no
/// other.
const MAX_SUCCESSORS: usize = 8;

/// Accepts successors on one socket, for ever.
pub async fn accept_successors(
    daemon: Arc<Daemon>,
    socket: FdName,
    switches: UnboundedSender<Switch>,
) {
    let listener = daemon
        .listener(&socket, |fd| UnixListener::from_std(fd.into()))
        .await;
    let places = Arc::new(Semaphore::new(MAX_SUCCESSORS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely out of descriptors, which trying again at once would not cure.
            tokio::time::sleep(Heartbeat::INTERVAL).await;
            continue;
        };
        let Ok(stream) = stream.into_std() else {
            continue;
        };
        let channel = Arc::new(Channel::from(OwnedFd::from(stream)));
        let hand_over = HandOver {
            daemon: daemon.clone(),
            switches: switches.clone(),
            channel: channel.clone(),
        };
        if let Err(error) = admit(hand_over, &places) {
            refuse(&channel, &error);
        }
        tokio::task::yield_now().await;
    }
}

fn admit(hand_over: HandOver, places: &Arc<Semaphore>) -> Result<()> {
    let channel = &hand_over.channel;
    let hello = Hello {
        format: FORMAT,
        version: crate::VERSION.into(),
    };
    channel.send(&hello, &[])?;

    let caller = channel.peer()?;
    ensure!(
        caller.uid() == 0 || caller.uid() == geteuid().as_raw(),
        "only root or the daemon's own user can take over"
    );
    // Checks run as that user too, and the state holds the secrets.
    ensure!(
        !is_descendant(caller.pid()),
        "a program that the daemon has started cannot take over"
    );
    let place = places.clone().try_acquire_owned();
    ensure!(place.is_ok(), "too many take-overs are under way");

    threads::spawn("felis-hand-over", move || {
        let _place = place;
        if let Err(error) = hand_over.run() {
            refuse(&hand_over.channel, &error);
        }
    })
}

fn refuse(channel: &Channel, error: &anyhow::Error) {
    channel
        .send(&Refusable::<()>::Err(format!("{error:#}")), &[])
        .ok();
}

fn is_descendant(process: i32) -> bool {
    let parent = |process: &i32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:"))?
            .trim()
            .parse()
            .ok()
    };
    let own = std::process::id().cast_signed();
    std::iter::successors(Some(process), parent).any(|ancestor| ancestor == own)
}
