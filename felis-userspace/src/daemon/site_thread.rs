//! The thread that keeps in touch with the site's other nodes, if there is a site.

use std::sync::Arc;

use anyhow::Result;
use ipnet::IpNet;

use super::shared::Daemon;
use crate::{
    dataplane::site::{Greeter, Responder, ServedPrefixes},
    host::threads::{self, ReservedThread},
    status::{
        blocks::NodeReply,
        node_request::{NodeRequest, encode_reply},
        site_view,
    },
};

pub struct SiteThread {
    thread: ReservedThread,
    pub greeter: Greeter,
}

impl SiteThread {
    pub fn new(greeter: Greeter) -> Result<Self> {
        Ok(Self {
            thread: ReservedThread::new("felis-site")?,
            greeter,
        })
    }

    /// Starts the greetings. Call it once this daemon's filter is the one on the links, or no echo
    /// would seem to return.
    pub fn start(self, daemon: Arc<Daemon>) {
        self.thread.run_async(async move |_| {
            threads::request_short_slices();
            let lifecycle = &daemon.node.lifecycle;

            let work = async {
                tokio::join!(
                    lifecycle.heartbeats.site.keep_beating(),
                    daemon.status.record_site_events(),
                    self.greeter.run(&daemon),
                )
            };
            lifecycle.unless_replaced(Box::pin(work)).await;
        });
    }
}

impl Responder for Arc<Daemon> {
    fn served(&self, prefixes: &[IpNet]) -> ServedPrefixes {
        let guard = self.node.drains.guard.as_ref();
        guard.map_or(ServedPrefixes::NONE, |guard| guard.served(prefixes))
    }

    async fn reply(&self, request: Vec<u8>) -> Vec<u8> {
        match serde_json::from_slice(&request) {
            Ok(NodeRequest::Report(query)) => site_view::reply(&self.status, &query).await,
            Ok(NodeRequest::Blocks { change, by }) => {
                let daemon = self.clone();
                let result =
                    threads::blocking(move || daemon.change_blocks(&change, by.as_deref()));
                match result.await {
                    Ok(Some(result)) => encode_reply(Some(NodeReply::of(result))).await,
                    // The caller asks again, and the successor answers.
                    _ => std::future::pending().await,
                }
            }
            Err(_) => encode_reply(None::<()>).await,
        }
    }
}
