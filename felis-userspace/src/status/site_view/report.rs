//! What a node says of itself. These names are part of the format between nodes.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::json::Rates;
use crate::{
    config::{Name, Percent, Priority, Weight},
    dataplane::xdp::{Counter, TrafficReading},
    engine::{Drain, VipState, VipStatus},
    host::threads,
    routing::RecipientCounter,
    status::{counters::VipCounters, snapshot, store::StatusStore, unheld},
    text::one_line,
};

/// The time over which rates are measured. The counters are read only for a report.
pub const RATE_WINDOW: Duration = Duration::from_millis(400);

/// Which VIPs a view has.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    /// Their names. With none, any will do.
    pub vips: Vec<String>,
    /// Part of their names.
    pub q: String,
    /// A name that all of theirs come after.
    pub after: String,
    pub limit: Option<usize>,
}

impl Query {
    pub const MAX_VIPS: usize = 1000;

    pub(super) fn limit(&self) -> usize {
        self.limit.unwrap_or(usize::MAX).min(Self::MAX_VIPS)
    }

    /// The first VIPs by name. There is one more than the limit, if there is a next page.
    fn select(&self, store: &StatusStore) -> Vec<Arc<VipStatus>> {
        let part = self.q.trim().to_lowercase();
        let is_selected = |vip: &&Arc<VipStatus>| {
            *vip.name > *self.after
                && (self.vips.is_empty() || self.vips.iter().any(|name| **name == *vip.name))
                && (part.is_empty() || vip.name.to_lowercase().contains(&part))
        };
        store.inputs.vips.read(|vips| {
            vips.values()
                .filter(is_selected)
                .take(self.limit() + 1)
                .cloned()
                .collect()
        })
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub hostname: String,
    pub version: String,
    pub config_digest: String,
    /// The first reason why the node is not ready.
    pub not_ready: Option<String>,
    /// Why it has no rates.
    pub blind_spot: Option<String>,
    pub drain: Option<Arc<Drain>>,
    pub weight_percent: Option<Percent>,
    pub announced: usize,
    pub all_vips: usize,
    pub rates: Rates,
    pub vips: Vec<VipReport>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct VipReport {
    pub name: Name,
    pub state: VipState,
    pub reason: String,
    /// `None` if no router holds a route that it should.
    pub priority: Option<Priority>,
    /// Whether routers choose among the nodes for it. They do not for a node's own address, or for
    /// a VIP that is announced to nobody.
    pub is_balanced: bool,
    pub drain: Option<Arc<Drain>>,
    pub weight: Option<f64>,
    pub passed_pps: Option<u64>,
    pub routed_pps: Option<u64>,
}

/// The counts that rates are made from, in the order of the fields of `Rates`.
type Counts = [u64; 4];

/// The counts of the node and of the selected VIPs, at one moment.
struct Sample {
    at: Instant,
    node: Counts,
    vips: HashMap<Name, Counts>,
}

impl Sample {
    /// `None` if the counters do not see everything.
    fn take(store: &StatusStore, vips: &[Arc<VipStatus>]) -> Option<Self> {
        if store.blind_spot().is_some() {
            return None;
        }
        let reading = store.traffic()?;
        let at = Instant::now();
        let all: Vec<_> = reading.prefixes().copied().collect();
        let vips = vips
            .iter()
            .map(|vip| (vip.name.clone(), counts(&reading, &vip.latest().prefixes)));
        Some(Self {
            at,
            node: counts(&reading, &all),
            vips: vips.collect(),
        })
    }
}

fn counts(reading: &TrafficReading, prefixes: &[IpNet]) -> Counts {
    let (traffic, others) = (reading.total(prefixes), VipCounters::of(reading, prefixes));
    let arrived = traffic.passed_packets + traffic.dropped_packets + others.diverted();
    [
        traffic.passed_packets,
        traffic.passed_bytes.saturating_mul(8),
        traffic.dropped_packets,
        arrived.saturating_sub(others[Counter::RelayedIn]),
    ]
}

/// The rates between two samples, of the counts that `pick` finds in both.
fn rates(samples: Option<&[Sample; 2]>, pick: impl Fn(&Sample) -> Option<&Counts>) -> Rates {
    let rate = |at: usize| {
        let [before, after] = samples?;
        let count = pick(after)?[at].saturating_sub(pick(before)?[at]);
        let micros = (after.at - before.at).as_micros();
        (u128::from(count) * 1_000_000)
            .checked_div(micros)?
            .try_into()
            .ok()
    };
    Rates {
        passed_pps: rate(0),
        passed_bps: rate(1),
        dropped_pps: rate(2),
        routed_pps: rate(3),
    }
}

impl Report {
    /// Measures the rates, and reports. `None` without a site, or if felis is stopping.
    pub async fn make(store: &Arc<StatusStore>, query: &Query) -> Option<Self> {
        let (its_store, its_query) = (store.clone(), query.clone());
        let first =
            threads::blocking(move || Sample::take(&its_store, &its_query.select(&its_store)));
        let first = first.await.ok()?;
        if let Some(first) = &first {
            tokio::time::sleep_until((first.at + RATE_WINDOW).into()).await;
        }
        let (store, query) = (store.clone(), query.clone());
        threads::blocking(move || Self::since(first, &store, &query))
            .await
            .ok()?
    }

    pub fn vip(&self, name: &Name) -> Option<&VipReport> {
        let position = self.vips.binary_search_by_key(&name, |vip| &vip.name);
        self.vips.get(position.ok()?)
    }

    fn since(first: Option<Sample>, store: &StatusStore, query: &Query) -> Option<Self> {
        let vips = query.select(store);
        let samples = first.zip(Sample::take(store, &vips)).map(<[_; 2]>::from);
        let mut recipients = store.inputs.neighbors.recipients();
        let reports = vips.iter().map(|vip| {
            let rates = rates(samples.as_ref(), |sample| sample.vips.get(&vip.name));
            VipReport::of(vip, rates, &mut recipients)
        });
        let (announced, all_vips) = store.inputs.vips.read(|vips| {
            (
                vips.values()
                    .filter(|vip| vip.state == VipState::Announced)
                    .count(),
                vips.len(),
            )
        });
        let drains = store.inputs.drains.borrow().clone();
        let config_digest = store
            .inputs
            .site
            .as_ref()?
            .settings
            .borrow()
            .config_digest
            .clone();
        Some(Self {
            hostname: snapshot::hostname(),
            version: crate::VERSION.into(),
            config_digest,
            not_ready: store.not_ready().into_iter().next(),
            blind_spot: store.blind_spot(),
            drain: drains.node,
            weight_percent: drains.weights.node,
            announced,
            all_vips,
            rates: rates(samples.as_ref(), |sample| Some(&sample.node)),
            vips: reports.collect(),
        })
    }
}

impl VipReport {
    fn of(vip: &VipStatus, rates: Rates, recipients: &mut RecipientCounter) -> Self {
        let holders = unheld::holders(vip, recipients);
        let priority = if holders == Some(0) {
            None
        } else {
            vip.priority()
        };
        let mut reasons = vec![vip.reason()];
        reasons.extend(vip.other_trouble());
        reasons.extend(snapshot::weight_notes(vip));
        if priority != vip.priority() {
            reasons.insert(0, "no router holds its route".into());
        }
        Self {
            name: vip.name.clone(),
            state: vip.state,
            reason: one_line(&reasons.join("; ")),
            priority,
            is_balanced: holders.is_some() && vip.latest().policy.node_drain,
            drain: vip.drain.clone(),
            weight: vip.weight().map(Weight::number),
            passed_pps: rates.passed_pps,
            routed_pps: rates.routed_pps,
        }
    }
}
