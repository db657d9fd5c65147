//! `/api/v1/site`: the VIPs on every node.
//!
//! [`gather`] sends the other nodes a [`Query`]. Each makes a `Report` of itself, in [`reply`]. The
//! reports are merged into a [`SiteView`], to which `warnings` adds what an operator should see.
//! Nothing is kept from one view to the next.

mod json;
mod merge;
mod report;
mod warnings;

use std::{io::Read, sync::Arc};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, bufread::DeflateDecoder, bufread::DeflateEncoder};
use serde::{Deserialize, Serialize};

pub use self::{
    json::{Node, Rates, SiteView, State, Vip, VipOnNode},
    report::Query,
};
use self::{merge::Unknown, report::Report};
use super::store::StatusStore;
use crate::{
    dataplane::site::{Message, NoReply, Replies},
    host::threads,
};

/// The most that a report may inflate to.
const MAX_REPORT_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Report(Query),
}

/// What the nodes have said, and have yet to be merged.
pub struct Gathered {
    query: Query,
    own: Report,
    replies: Replies,
}

/// The request for the other nodes' reports. It fails if the query does not fit in a packet.
pub fn encode(query: &Query) -> Result<Vec<u8>> {
    let request = serde_json::to_vec(&Request::Report(query.clone()))?;
    ensure!(
        request.len() <= Message::MAX_BODY,
        "the names are past the limit of 1,000 bytes in all; ask for fewer"
    );
    Ok(request)
}

/// Has every node report. `None` without a site, or if felis is stopping.
pub async fn gather(store: &Arc<StatusStore>, query: Query, request: Vec<u8>) -> Option<Gathered> {
    let rpc = &store.feeds.site.as_ref()?.rpc;
    let (own, replies) = tokio::join!(Report::make(store, &query), rpc.call(request));
    Some(Gathered {
        own: own?,
        replies: replies?,
        query,
    })
}

/// This node's reply to another's request: its report, or `null` for what it does not know.
pub async fn reply(store: Arc<StatusStore>, request: &[u8]) -> Vec<u8> {
    let report = match serde_json::from_slice(request) {
        Ok(Request::Report(query)) => Report::make(&store, &query).await,
        Err(_) => None,
    };
    let deflated = threads::blocking(move || {
        let json = serde_json::to_vec(&report).unwrap_or_default();
        let mut deflated = Vec::new();
        DeflateEncoder::new(&json[..], Compression::fast())
            .read_to_end(&mut deflated)
            .ok();
        deflated
    });
    deflated.await.unwrap_or_default()
}

fn decode(reply: &[u8]) -> Result<Report> {
    let mut json = Vec::new();
    DeflateDecoder::new(reply)
        .take(MAX_REPORT_BYTES)
        .read_to_end(&mut json)?;
    serde_json::from_slice::<Option<Report>>(&json)?.context("it does not understand the request")
}

impl Gathered {
    pub fn into_view(self, store: &StatusStore) -> Option<SiteView> {
        let site = store.site()?;
        let min_serving = store.feeds.site.as_ref()?.settings.borrow().min_serving;
        let mut replies = self.replies;
        let mut reports = Vec::new();
        for node in site.nodes {
            let report = match replies
                .remove(&node.address)
                .unwrap_or(Err(NoReply::Silent))
            {
                Ok(reply) => decode(&reply).map_err(|error| Unknown::Unreadable(error.to_string())),
                Err(NoReply::Silent) => Err(Unknown::Silent(node.problem)),
                Err(NoReply::Outdated) => Err(Unknown::Outdated),
                Err(NoReply::TimedOut) => Err(Unknown::TimedOut),
            };
            reports.push((node.address, report));
        }
        let own = site.address?;
        reports.push((own, Ok(self.own)));
        reports.sort_by_key(|(address, _)| *address);
        Some(merge::merge(&reports, own, self.query.limit(), min_serving))
    }
}
