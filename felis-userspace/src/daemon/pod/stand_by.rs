//! Which of a node's pods is the next to serve it.

use std::{
    fs::File,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use tokio::time::sleep;

use crate::{
    config::Config,
    daemon::take_over::{HandoverSocket, Predecessor},
    host::{self, InUse, descriptors},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a daemon is given to earn its routes, since its successor will be held to them.
const WARM_UP: Duration = Duration::from_secs(10);

/// Waits until this pod may start or take over. The result must be held until it serves.
///
/// An old pod holds that lock while it stands by. So when a bad pod is removed, the old one takes
/// the node back before any third can.
pub async fn wait_for_turn(config: &Config, first_start: Timestamp) -> Result<File> {
    let path = config.api.socket.with_added_extension("next");
    let turn = loop {
        match host::lock_file(&path) {
            Err(error) if error.is::<InUse>() => sleep(POLL_INTERVAL).await,
            locked => break locked.context("api.socket")?,
        }
    };

    // These print, because the log's thread may not start before the user has changed.
    let mut last_error = String::new();
    loop {
        match Predecessor::find(&HandoverSocket::all_of(config)) {
            Ok(None) => return Ok(turn),
            Ok(Some(serving)) if serving.offer.pod_start > Some(first_start) => {
                println!("a newer pod serves this node; standing by for as long as it does");
                let process = serving.into_process();
                while !descriptors::wait_until_readable(process.as_fd(), Instant::now()) {
                    sleep(POLL_INTERVAL).await;
                }
            }
            Ok(Some(serving)) => {
                let age = Instant::from(serving.offer.started).elapsed();
                drop(serving);
                sleep(WARM_UP.saturating_sub(age)).await;
                return Ok(turn);
            }
            // Such as that it is stopping.
            Err(error) => {
                let error = format!("{error:#}");
                if error != last_error {
                    println!("standing by, since {error}");
                }
                last_error = error;
                sleep(POLL_INTERVAL).await;
            }
        }
    }
}
