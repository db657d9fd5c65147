//! Helper processes that are kept from one probe to the next.

use std::{
    io,
    os::{fd::OwnedFd, unix::net},
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    process::Child,
};

use super::{error::ProbeError, helper};
use crate::sync::lock;

const MOST_IDLE: usize = 32;
const IDLE_LIFE: Duration = Duration::from_secs(10);

pub struct WorkerPool {
    role: &'static str,
    idle: Arc<Mutex<Idle>>,
}

#[derive(Default)]
struct Idle {
    /// The one that was used last comes last.
    workers: Vec<Worker>,
    is_being_thinned: bool,
}

/// It serves one request at a time. Dropping it closes its socket, at which it cleans up and ends.
struct Worker {
    socket: BufReader<UnixStream>,
    last_used: Instant,
    _process: Child,
}

impl WorkerPool {
    pub fn new(role: &'static str) -> Self {
        Self {
            role,
            idle: Arc::default(),
        }
    }

    /// The line that a worker replies with, or `None` if it died over the request.
    pub async fn ask(&self, request: &[u8]) -> Result<Option<String>, ProbeError> {
        let idle = lock(&self.idle).workers.pop();
        let mut worker = match idle {
            Some(worker) => worker,
            None => Worker::spawn(self.role)
                .map_err(|error| ProbeError::Unmade(format!("cannot start a helper: {error}")))?,
        };

        if worker.socket.write_all(request).await.is_err() {
            return Err(ProbeError::Unmade("felis's helper is gone".into()));
        }
        let mut reply = String::new();
        if !matches!(worker.socket.read_line(&mut reply).await, Ok(1..)) {
            return Ok(None);
        }

        self.keep(worker);
        Ok(Some(reply))
    }

    fn keep(&self, mut worker: Worker) {
        worker.last_used = Instant::now();
        let mut idle = lock(&self.idle);
        if idle.workers.len() < MOST_IDLE {
            idle.workers.push(worker);
        }
        if !idle.is_being_thinned {
            idle.is_being_thinned = true;
            tokio::spawn(thin_out(Arc::downgrade(&self.idle)));
        }
    }
}

/// Ends the workers that are no longer needed. Returns when none is left.
async fn thin_out(idle: Weak<Mutex<Idle>>) {
    loop {
        tokio::time::sleep(IDLE_LIFE).await;
        let Some(idle) = idle.upgrade() else { return };
        let mut idle = lock(&idle);
        idle.workers
            .retain(|worker| worker.last_used.elapsed() < IDLE_LIFE);
        if idle.workers.is_empty() {
            idle.is_being_thinned = false;
            return;
        }
    }
}

impl Worker {
    fn spawn(role: &str) -> io::Result<Self> {
        let (ours, theirs) = net::UnixStream::pair()?;
        let process = helper::command(role).stdin(OwnedFd::from(theirs)).spawn()?;
        ours.set_nonblocking(true)?;
        Ok(Self {
            socket: BufReader::with_capacity(1024, UnixStream::from_std(ours)?),
            last_used: Instant::now(),
            _process: process,
        })
    }
}
