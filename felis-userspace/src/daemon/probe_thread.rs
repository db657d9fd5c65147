//! The probes' thread.

use std::sync::Arc;

use anyhow::Result;
use tokio::runtime::Runtime;

use crate::{
    host::threads::{self, Worker},
    status::StatusStore,
};

pub fn spawn(runtime: Runtime, store: Arc<StatusStore>) -> Result<Worker> {
    Worker::spawn("felis-probes", move |stop| {
        threads::wake_promptly();
        runtime.block_on(async {
            tokio::select! {
                () = store.heartbeats.probes.keep_beating() => {}
                _ = stop => {}
            }
        });
        // Dropping the probes kills their commands. It does not wait for one that is stuck in a
        // file system.
        runtime.shutdown_background();
        Ok(())
    })
}
