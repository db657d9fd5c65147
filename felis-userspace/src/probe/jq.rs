//! `response_jq` and `result_jq`. A filter can loop or allocate without end, and cannot be interrupted, so it runs
//! in a helper process with a memory limit.

use tokio::sync::Semaphore;

use super::{
    error::{ProbeError, failed},
    jq_filter,
    jq_filter::Reply,
    stopwatch::Stopwatch,
    worker_pool::WorkerPool,
};

const MAX_CONCURRENT: usize = 32;

pub struct Workers {
    pub pool: WorkerPool,
    turns: Semaphore,
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            pool: WorkerPool::new(&jq_filter::HELPER),
            turns: Semaphore::new(MAX_CONCURRENT),
        }
    }
}

impl Workers {
    /// Passes if the filter's first output is `true`. `key` is what the file calls the filter.
    pub async fn evaluate(
        &self,
        key: &str,
        filter: &str,
        body: &[u8],
        stopwatch: &Stopwatch,
    ) -> Result<(), ProbeError> {
        let microseconds = stopwatch.time_left().as_micros();
        let head = format!("{microseconds} {} {}\n{filter}", filter.len(), body.len());
        let request = [head.as_bytes(), body].concat();
        stopwatch.excluding(self.ask(key, &request)).await
    }

    async fn ask(&self, key: &str, request: &[u8]) -> Result<(), ProbeError> {
        let _turn = self.turns.acquire().await;
        let mut worker = self.pool.send(request).await?;
        let reply = match worker.reply().await {
            Ok(line) => line,
            Err(Some(libc::SIGPROF)) => return Err(ProbeError::TimedOut),
            Err(_) => return failed(format!("`{key}` ran out of memory or stack")),
        };
        self.pool.keep(worker);
        match serde_json::from_str(&reply) {
            Ok(Reply::True) => Ok(()),
            Ok(Reply::NotJson(error)) => failed(format!("the body is not JSON: {error}")),
            Ok(Reply::Otherwise(what)) => failed(format!("`{key}` {what}")),
            Err(_) => Err(ProbeError::Unmade("felis's helper has died".into())),
        }
    }
}
