//! Where readers take snapshots of the daemon. It is a sink: nothing decides by reading it.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::Path,
    sync::{Arc, Mutex, atomic::AtomicU64},
    time::Instant,
};

use tokio::sync::watch;

use super::{
    cluster::ClusterFeed, events::Events, filter_losses::FilterBaselines,
    recent_traffic::RecentTraffic, telemetry::Telemetry, unheld::UnheldVips, view,
};
use crate::{
    clock,
    config::{Router, SiteSettings},
    dataplane::{
        AttachedFilter, Blocks, InterfaceStatus,
        site::{RpcClient, SiteStatus},
        xdp::{Purpose, TrafficReading},
    },
    engine::{Drains, Latency, PublishedVips},
    host::SharedNetwork,
    lifecycle::Lifecycle,
    probe::{Lanes, Pace},
    routing::{NeighborFeed, Neighbors, bgp::Routes, default_route::DefaultStatus},
    sync::lock,
};

/// The state that other parts own, and the store only reads.
pub struct StatusInputs {
    pub lifecycle: Arc<Lifecycle>,
    pub network: SharedNetwork,
    pub vips: Arc<PublishedVips>,
    pub drains: watch::Receiver<Drains>,
    pub blocks: watch::Receiver<Arc<Blocks>>,
    pub neighbors: Neighbors,
    pub routes: Arc<Routes>,
    /// The installed default routes. Empty without `bgp.install_default`.
    pub defaults: watch::Receiver<Vec<DefaultStatus>>,
    pub filter: Option<Arc<AttachedFilter>>,
    pub site: Option<SiteFeed>,
    pub cluster: Option<ClusterFeed>,
    pub lanes: Arc<Lanes>,
    pub pace: Arc<Pace>,
    /// The addresses that the file expects the host to have, each with its key.
    pub own_addresses: Vec<(&'static str, IpAddr)>,
}

pub struct SiteFeed {
    pub status: watch::Receiver<SiteStatus>,
    pub settings: watch::Receiver<SiteSettings>,
    pub rpc: RpcClient,
}

pub struct StatusStore {
    pub inputs: StatusInputs,
    pub events: Arc<Events>,
    pub telemetry: Telemetry,
    /// How long probes took, by the name of the check's type.
    pub check_durations: Mutex<BTreeMap<&'static str, Latency>>,
    /// When the daemon started. A take-over keeps it.
    pub started: Instant,
    /// When this process started, and with it the counters that a take-over does not keep.
    pub(super) process_started: Instant,
    pub(super) router: Router,
    pub(super) take_overs: AtomicU64,
    pub(super) config: Mutex<view::Config>,
    /// How many reloads have had each outcome, in the order of `view::ReloadOutcome::ALL`.
    pub(super) reloads: Mutex<[u64; 4]>,
    pub(super) filter_baselines: Mutex<FilterBaselines>,
    pub(super) recent_traffic: Mutex<RecentTraffic>,
    pub(super) unheld: Mutex<UnheldVips>,
}

impl StatusStore {
    pub fn new(
        router: Router,
        started: Instant,
        path: &Path,
        inputs: StatusInputs,
        events: Arc<Events>,
    ) -> Self {
        let config = view::Config {
            path: path.to_owned(),
            loaded_at: clock::wall(started),
            generation: 1,
            file_changed: false,
            file_notice: None,
            pending_vips: Vec::new(),
            last_reload: None,
            last_good: None,
        };
        Self {
            inputs,
            events,
            telemetry: Telemetry::default(),
            check_durations: Mutex::default(),
            started,
            process_started: Instant::now(),
            router,
            take_overs: AtomicU64::new(0),
            config: Mutex::new(config),
            reloads: Mutex::default(),
            filter_baselines: Mutex::default(),
            recent_traffic: Mutex::default(),
            unheld: Mutex::default(),
        }
    }

    /// Notes what it takes to run the file as it is on the disk. `None` if that runs already.
    pub fn note_file_difference(&self, remedy: Option<&str>) {
        let mut config = lock(&self.config);
        let path = config.path.display();
        let notice = remedy.map(|remedy| format!("{path} differs from what runs; {remedy}"));
        if let Some(remedy) = remedy
            && notice != config.file_notice
        {
            tracing::warn!(%path, "the file differs from what runs; {remedy}");
        }
        config.file_changed = notice.is_some();
        config.file_notice = notice;
    }

    /// Every neighbor, in order of name.
    pub fn neighbors(&self) -> impl ExactSizeIterator<Item = &NeighborFeed> {
        self.inputs.neighbors.all().iter()
    }

    pub(super) fn interfaces(&self) -> Vec<InterfaceStatus> {
        self.inputs
            .filter
            .as_deref()
            .map(AttachedFilter::statuses)
            .unwrap_or_default()
    }

    pub(super) fn watchers(&self) -> view::Watchers {
        let count = |purpose| {
            self.inputs
                .filter
                .as_ref()
                .map_or(0, |filter| filter.tap.watchers(purpose))
        };
        view::Watchers {
            capture: count(Purpose::Capture),
            sources: count(Purpose::Sources),
        }
    }

    /// The counters. `None` without the filter.
    pub(super) fn traffic(&self) -> Option<TrafficReading> {
        self.inputs.filter.as_ref()?.traffic()
    }

    /// Notes what later readers judge by. Call it every second or so.
    pub fn tick(&self) {
        lock(&self.filter_baselines).advance(&self.inputs.vips, || self.traffic());
        lock(&self.recent_traffic).forget_old();
        self.update_unheld();
    }

    pub(super) fn update_unheld(&self) {
        let StatusInputs {
            vips,
            routes,
            neighbors,
            ..
        } = &self.inputs;
        let version = routes.wanted().borrow().version;
        lock(&self.unheld).update(vips, version, neighbors.recipients());
    }

    /// Why the counters may not see all that arrives.
    pub fn blind_spot(&self) -> Option<String> {
        match &self.inputs.filter {
            Some(filter) => filter.blind_spot(),
            None => Some("the filter is not attached".into()),
        }
    }
}
