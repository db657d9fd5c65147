//! The thread that keeps in touch with the site's other nodes, if there is a site.

use std::sync::Arc;

use anyhow::Result;

use super::shared::Daemon;
use crate::{
    dataplane::site::Greeter,
    host::threads::{self, Reserved},
};

pub struct SiteThread {
    thread: Reserved,
    pub greeter: Greeter,
}

impl SiteThread {
    pub fn new(greeter: Greeter) -> Result<Self> {
        Ok(Self {
            thread: Reserved::new("felis-site")?,
            greeter,
        })
    }

    /// Starts the greetings. Call it once this daemon's filter is the one on the links, or no echo
    /// would seem to return.
    pub fn start(self, daemon: Arc<Daemon>) {
        self.thread.run_async(async move |_| {
            threads::request_short_slices();
            let lifecycle = &daemon.node.lifecycle;
            let guard = daemon.node.drains.guard.as_ref();
            let work = async {
                tokio::join!(
                    lifecycle.heartbeats.site.keep_beating(),
                    daemon.status.record_site_events(),
                    self.greeter.run(|prefixes| guard
                        .map(|guard| guard.served(prefixes))
                        .unwrap_or_default()),
                )
            };
            lifecycle.unless_replaced(work).await;
        });
    }
}
