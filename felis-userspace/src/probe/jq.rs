//! `response_jq`. A filter can loop or allocate without end, and cannot be interrupted, so it runs
//! in a helper process with a memory limit.

use tokio::sync::Semaphore;

use super::{
    error::{ProbeError, failed},
    helper,
    worker_pool::WorkerPool,
};

const MOST_AT_ONCE: usize = 32;

pub struct Workers {
    pool: WorkerPool,
    turns: Semaphore,
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            pool: WorkerPool::new(helper::JQ),
            turns: Semaphore::new(MOST_AT_ONCE),
        }
    }
}

impl Workers {
    /// Passes if the filter's first output is `true`.
    pub async fn evaluate(&self, filter: &str, body: &[u8]) -> Result<(), ProbeError> {
        let _turn = self
            .turns
            .try_acquire()
            .map_err(|_| ProbeError::Unmade("too many jq filters are running".into()))?;
        let head = format!("{} {}\n{filter}", filter.len(), body.len());
        let reply = self.pool.ask(&[head.as_bytes(), body].concat()).await?;
        match reply.as_deref().map(str::trim) {
            Some("") => Ok(()),
            Some(problem) => failed(problem),
            None => failed("`response_jq` ran out of memory or stack"),
        }
    }
}
