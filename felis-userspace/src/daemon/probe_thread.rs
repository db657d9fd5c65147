//! The thread of the cheap probes.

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
                () = store.feeds.lanes.keep_beating(&store.heartbeats.probes) => {}
                _ = stop => {}
            }
        });
        // A probe may be stuck in a file system.
        runtime.shutdown_background();
        Ok(())
    })
}
