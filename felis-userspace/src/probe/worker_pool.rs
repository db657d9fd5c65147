//! Helper processes that are kept from one probe to the next.

use std::{
    io,
    os::{
        fd::OwnedFd,
        unix::{net, process::ExitStatusExt},
    },
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    process::Child,
};

use super::error::ProbeError;
use crate::host::helper::{self, Role};
use crate::host::threads;
use crate::sync::lock;

const MAX_IDLE: usize = 32;
const IDLE_LIFE: Duration = Duration::from_secs(10);

pub struct WorkerPool {
    role: &'static Role,
    idle: Arc<Mutex<IdleWorkers>>,
}

#[derive(Default)]
struct IdleWorkers {
    /// The idle workers. The one that was used last comes last.
    workers: Vec<Worker>,
    is_being_thinned: bool,
}

/// A helper process. It serves one request at a time. Dropping it closes its socket, at which it
/// cleans up and ends.
pub struct Worker {
    socket: BufReader<UnixStream>,
    last_used: Instant,
    process: Child,
}

impl WorkerPool {
    pub fn new(role: &'static Role) -> Self {
        Self {
            role,
            idle: Arc::default(),
        }
    }

    /// Hands a request to a worker. One that is not given back with `keep` ends.
    pub async fn send(&self, request: &[u8]) -> Result<Worker, ProbeError> {
        let idle = lock(&self.idle).workers.pop();
        let mut worker = if let Some(worker) = idle {
            worker
        } else {
            // Starting a process waits for that process to get a processor.
            let role = self.role;
            let spawned = threads::blocking(move || Worker::spawn(role)).await;
            let spawned = spawned.map_err(io::Error::other).flatten();
            spawned
                .map_err(|error| ProbeError::Unmade(format!("cannot start a helper: {error}")))?
        };

        match worker.socket.write_all(request).await {
            Ok(()) => Ok(worker),
            Err(_) => Err(ProbeError::Unmade("felis's helper is gone".into())),
        }
    }

    pub fn keep(&self, mut worker: Worker) {
        worker.last_used = Instant::now();
        let mut idle = lock(&self.idle);
        if idle.workers.len() < MAX_IDLE {
            idle.workers.push(worker);
        }
        if !idle.is_being_thinned {
            idle.is_being_thinned = true;
            tokio::spawn(thin_out(Arc::downgrade(&self.idle)));
        }
    }

    pub fn dismiss_idle(&self) {
        lock(&self.idle).workers.clear();
    }
}

/// Ends the workers that are no longer needed. Returns when none is left.
async fn thin_out(idle: Weak<Mutex<IdleWorkers>>) {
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
    /// The worker's next line or, if it has died, the signal that killed it.
    pub async fn reply(&mut self) -> Result<String, Option<i32>> {
        let mut line = String::new();
        match self.socket.read_line(&mut line).await {
            Ok(1..) => Ok(line),
            _ => Err(self
                .process
                .wait()
                .await
                .ok()
                .and_then(|status| status.signal())),
        }
    }
    fn spawn(role: &Role) -> io::Result<Self> {
        let (ours, theirs) = net::UnixStream::pair()?;
        let process = helper::command(role).stdin(OwnedFd::from(theirs)).spawn()?;
        ours.set_nonblocking(true)?;
        Ok(Self {
            socket: BufReader::with_capacity(1024, UnixStream::from_std(ours)?),
            last_used: Instant::now(),
            process,
        })
    }
}
