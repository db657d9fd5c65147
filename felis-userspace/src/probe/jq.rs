//! `response_jq`. A filter can loop or allocate without end, and cannot be interrupted, so it runs
//! in a helper process with a memory limit, which is killed at the timeout and otherwise kept for
//! the next.

use std::{io, process::Stdio, sync::Mutex};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout},
    sync::Semaphore,
};

use super::{
    error::{ProbeError, failed},
    helper,
};
use crate::sync::lock;

const MOST_WORKERS: usize = 32;
const MOST_IDLE_WORKERS: usize = 4;

struct Worker {
    _process: Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
}

pub struct Workers {
    idle: Mutex<Vec<Worker>>,
    busy: Semaphore,
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            idle: Mutex::default(),
            busy: Semaphore::new(MOST_WORKERS),
        }
    }
}

impl Workers {
    /// Passes if the filter's first output is `true`.
    pub async fn evaluate(&self, filter: &str, body: &[u8]) -> Result<(), ProbeError> {
        let _turn = self
            .busy
            .try_acquire()
            .map_err(|_| ProbeError::Unmade("too many jq filters are running".into()))?;
        let idle = lock(&self.idle).pop();
        let mut worker = idle
            .map_or_else(Worker::spawn, Ok)
            .map_err(|error| ProbeError::io("start jq", &error))?;
        let request = [
            format!("{} {}\n{filter}", filter.len(), body.len()).as_bytes(),
            body,
        ]
        .concat();
        let mut reply = String::new();
        if worker.requests.write_all(&request).await.is_err() {
            return Err(ProbeError::Unmade("the jq helper is gone".into()));
        } else if !matches!(worker.replies.read_line(&mut reply).await, Ok(1..)) {
            return failed("`response_jq` ran out of memory or stack");
        }

        let mut idle = lock(&self.idle);
        if idle.len() < MOST_IDLE_WORKERS {
            idle.push(worker);
        }
        if reply.trim().is_empty() {
            Ok(())
        } else {
            failed(reply.trim())
        }
    }
}

impl Worker {
    fn spawn() -> io::Result<Self> {
        let mut process = helper::command(helper::JQ)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let pipes = process.stdin.take().zip(process.stdout.take());
        let (requests, replies) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self {
            _process: process,
            requests,
            replies: BufReader::new(replies),
        })
    }
}
