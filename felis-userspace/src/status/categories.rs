//! What kind of attention each VIP needs, for the page's buttons, banners and order.

use std::sync::Arc;

use super::{
    recent_traffic::PacketRates, store::StatusStore, unheld::is_unheld, view::VipCategory,
};
use crate::{
    dataplane::xdp::TrafficReading,
    engine::{VipState, VipStatus},
    routing::RecipientCounter,
    sync::lock,
};

/// A VIP is flooded while its `filter` and the blocks drop this many packets a second.
const FLOOD_PPS: f64 = 1000.0;

pub(super) struct CategorizedVip<'a> {
    pub vip: &'a VipStatus,
    /// In order of urgency.
    pub categories: Vec<VipCategory>,
}

/// The sessions and the counters at one moment, by which VIPs are judged.
pub(super) struct SessionsAndTraffic {
    pub recipients: RecipientCounter,
    /// `None` without the filter.
    pub reading: Option<Arc<TrafficReading>>,
    pub rates: Option<PacketRates>,
}

impl SessionsAndTraffic {
    pub fn of(store: &StatusStore) -> Self {
        store.update_unheld();
        let reading = store.traffic().map(Arc::new);
        Self {
            recipients: store.inputs.neighbors.recipients(),
            rates: reading
                .as_ref()
                .and_then(|reading| lock(&store.recent_traffic).add(reading)),
            reading,
        }
    }

    pub fn categorize<'a>(&mut self, vip: &'a VipStatus) -> CategorizedVip<'a> {
        let rates = self.rates.as_ref();
        let is_flooded =
            rates.is_some_and(|rates| rates.filtered(&vip.latest().prefixes) >= FLOOD_PPS);
        let has_failed = vip
            .hook_record()
            .is_some_and(|record| record.last_error.is_some());
        let is_unheld = is_unheld(vip, &mut self.recipients);
        let is_troubled = is_unheld || is_flooded || has_failed;
        let all = [
            (VipCategory::NoRouter, is_unheld),
            (VipCategory::Flooded, is_flooded),
            (VipCategory::OnChangeFailed, has_failed),
            (VipCategory::Withdrawn, vip.state == VipState::Withdrawn),
            (VipCategory::Pending, vip.shadow.is_some()),
            (VipCategory::Pessimized, vip.state == VipState::Pessimized),
            (
                VipCategory::Announced,
                vip.state == VipState::Announced && !is_troubled,
            ),
        ];
        let categories = all
            .into_iter()
            .filter(|(_, applies)| *applies)
            .map(|(category, _)| category)
            .collect();
        CategorizedVip { vip, categories }
    }
}
