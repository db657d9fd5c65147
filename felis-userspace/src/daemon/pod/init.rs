//! The container's first process. It runs the daemon, and starts it again after a hand-over.
//!
//! The daemon cannot do that for itself. Its successor waits for it to exit, and it has given up the
//! capabilities that it would need to take the node back.

use std::{
    os::unix::process::ExitStatusExt,
    path::Path,
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitOptions, kill_process};
use tokio::process::Command;

use super::folder::Pod;
use crate::{daemon::signals::Signals, host::fd_keeper::LINGER};

/// Returns the container's exit status, once the daemon has failed or has been told to stop.
pub async fn run(folder: &Path) -> Result<i32> {
    let mut signals = Signals::listen()?;
    Pod::open(folder)?.set_not_ready("felis is starting")?;
    loop {
        let status = run_daemon(&mut signals).await?;
        wait_for_helpers().await;
        if !status.success() || signals.has_been_told_to_stop() {
            let killed = status.signal().map(|signal| 128 + signal);
            return Ok(status.code().or(killed).unwrap_or(1));
        }
    }
}

async fn run_daemon(signals: &mut Signals) -> Result<ExitStatus> {
    let mut daemon = Command::new("/proc/self/exe")
        .arg0("felis")
        .args(std::env::args_os().skip(1))
        .arg("--under-init")
        .spawn()
        .context("cannot start the daemon")?;
    let id = daemon.id().and_then(|id| Pid::from_raw(id.cast_signed()));
    let forward = |signal| {
        id.map(|id| kill_process(id, signal));
    };
    loop {
        tokio::select! {
            status = daemon.wait() => return Ok(status?),
            () = signals.until_stop(|| forward(Signal::HUP)) => forward(Signal::TERM),
        }
    }
}

/// Reaps the daemon's orphans. One of them keeps the filter for a moment after a crash, and would
/// end with the container.
async fn wait_for_helpers() {
    let deadline = Instant::now() + LINGER;
    while process::wait(WaitOptions::NOHANG).is_ok() && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
