//! `/api/v1/site`: the VIPs on every node.
//!
//! [`gather`] sends the other nodes a [`Query`]. Each makes a `Report` of itself, in [`reply`]. The
//! reports are merged into a [`SiteView`], to which `warnings` adds what an operator should see.
//! Nothing is kept from one view to the next.

mod json;
mod merge;
mod report;
mod warnings;

use std::sync::Arc;

use self::report::Report;
pub use self::{
    json::{Node, Rates, SiteView, State, Vip, VipOnNode},
    report::Query,
};
use super::{node_request, store::StatusStore};
use crate::dataplane::site::Replies;

/// What the nodes have said, and have yet to be merged.
pub struct SiteReports {
    query: Query,
    own: Report,
    replies: Replies,
}

/// Has every node report. `None` without a site, or if felis is stopping.
pub async fn gather(
    store: &Arc<StatusStore>,
    query: Query,
    request: Vec<u8>,
) -> Option<SiteReports> {
    let rpc = &store.inputs.site.as_ref()?.rpc;
    let (own, replies) = tokio::join!(Report::make(store, &query), rpc.call(request));
    Some(SiteReports {
        own: own?,
        replies: replies?,
        query,
    })
}

/// This node's reply to another's query.
pub async fn reply(store: &Arc<StatusStore>, query: &Query) -> Vec<u8> {
    node_request::encode_reply(Report::make(store, query).await).await
}

impl SiteReports {
    pub fn into_view(self, store: &StatusStore) -> Option<SiteView> {
        let site = store.site()?;
        let min_serving = store.inputs.site.as_ref()?.settings.borrow().min_serving;
        let mut reports = node_request::decode_replies(site.nodes, self.replies);
        let own = site.address?;
        reports.push((own, Ok(self.own)));
        reports.sort_by_key(|(address, _)| *address);
        Some(merge::merge(&reports, own, self.query.limit(), min_serving))
    }
}
