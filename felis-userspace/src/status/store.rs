//! Where every part of the daemon posts its state, and where readers take snapshots without waiting on any of them.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use prometheus::HistogramVec;
use tokio::sync::watch;

use super::{Events, metrics, view};
use crate::{
    clock,
    clock::Heartbeat,
    config::{Name, Neighbor, Router},
    dataplane::xdp::{Meter, TrafficReading},
    engine::{Drains, VipStatus},
    host,
    routing::{
        bfd,
        bgp::{NeighborStatus, SessionState},
    },
    sync::{Mailbox, lock},
    text,
};

pub struct NeighborFeed {
    pub neighbor: Neighbor,
    pub bgp: watch::Receiver<NeighborStatus>,
    pub bfd: Option<watch::Receiver<bfd::Status>>,
}

#[derive(Default)]
pub struct Heartbeats {
    /// The probe scheduler shares the engine's thread, and so its fate.
    pub engine: Heartbeat,
    pub routing: Heartbeat,
}

pub struct StatusStore {
    pub router: Router,
    pub started: Instant,
    /// The engine posts the VIPs that have changed, and `None` for those that are gone. Readers fold them in.
    pub changed_vips: Mailbox<Name, Option<Arc<VipStatus>>>,
    vips: Mutex<BTreeMap<Name, Arc<VipStatus>>>,
    pub neighbors: Vec<NeighborFeed>,
    pub interfaces: Mutex<Vec<view::Interface>>,
    pub config: Mutex<view::Config>,
    /// In the order of `view::ReloadOutcome::ALL`.
    pub reloads: Mutex<[u64; 4]>,
    pub drains: Mutex<Drains>,
    pub meter: Option<Arc<Meter>>,
    pub network: host::SharedNetwork,
    pub events: Arc<Events>,
    pub heartbeats: Heartbeats,
    pub check_durations: HistogramVec,
    pub probe_runtime: tokio::runtime::Handle,
    pub stopping: AtomicBool,
}

impl StatusStore {
    /// Must be called within the runtime that the probes run on.
    pub fn new(
        router: Router,
        path: &std::path::Path,
        neighbors: Vec<NeighborFeed>,
        meter: Option<Arc<Meter>>,
        network: host::SharedNetwork,
        events: Arc<Events>,
    ) -> Self {
        let started = Instant::now();
        let config = view::Config {
            path: path.to_owned(),
            loaded_at: clock::wall(started),
            generation: 1,
            file_changed: false,
            pending_vips: Vec::new(),
            last_reload: None,
        };
        Self {
            router,
            started,
            changed_vips: Mailbox::default(),
            vips: Mutex::default(),
            neighbors,
            interfaces: Mutex::default(),
            config: config.into(),
            reloads: Mutex::default(),
            drains: Mutex::default(),
            meter,
            network,
            events,
            heartbeats: Heartbeats::default(),
            check_durations: metrics::check_durations(),
            probe_runtime: tokio::runtime::Handle::current(),
            stopping: AtomicBool::new(false),
        }
    }

    /// Looks at the VIPs as they are now. Other readers wait meanwhile; the engine does not.
    pub fn with_vips<T>(&self, read: impl FnOnce(&BTreeMap<Name, Arc<VipStatus>>) -> T) -> T {
        let mut vips = lock(&self.vips);
        for (name, status) in self.changed_vips.take() {
            match status {
                Some(status) => vips.insert(name, status),
                None => vips.remove(&name),
            };
        }
        read(&vips)
    }

    /// A snapshot, in order of name.
    pub fn vips(&self) -> Vec<Arc<VipStatus>> {
        self.with_vips(|vips| vips.values().cloned().collect())
    }

    pub fn vip(&self, name: &str) -> Option<Arc<VipStatus>> {
        self.with_vips(|vips| vips.get(name).cloned())
    }

    /// `None` without the filter.
    pub fn traffic(&self) -> Option<TrafficReading> {
        self.meter
            .as_ref()?
            .read()
            .inspect_err(|error| tracing::warn!(%error, "cannot read the counters"))
            .ok()
    }

    /// Whether the counters see all that arrives.
    pub fn is_counting(&self) -> bool {
        let interfaces = lock(&self.interfaces);
        self.meter.is_some()
            && !interfaces.is_empty()
            && interfaces.iter().all(|link| link.attached || !link.up)
    }

    /// Why the daemon is not alive. No service or neighbor bears on this.
    pub fn not_alive(&self) -> Vec<String> {
        let parts = [
            (
                &self.heartbeats.engine,
                "the engine and the probe scheduler have",
            ),
            (&self.heartbeats.routing, "the BGP thread has"),
        ];
        let stuck = parts.into_iter().filter(|(pulse, _)| pulse.is_stuck());
        stuck
            .map(|(pulse, part)| {
                format!(
                    "{part} been stuck for {}",
                    text::age(pulse.last_beat().elapsed())
                )
            })
            .collect()
    }

    /// Why the node is not ready.
    pub fn not_ready(&self) -> Vec<String> {
        let mut reasons = self.not_alive();
        if self.stopping.load(Ordering::Relaxed) {
            reasons.push("felis is stopping".to_owned());
        }
        for interface in lock(&self.interfaces)
            .iter()
            .filter(|interface| !interface.attached)
        {
            let why = interface.detail.as_deref().unwrap_or_default();
            reasons.push(format!(
                "the filter is not attached to {}: {why}",
                interface.name
            ));
        }
        let unprobed = self.with_vips(|vips| {
            let unprobed = vips
                .iter()
                .filter(|(_, vip)| vip.runs.iter().any(|run| run.last.is_none()));
            text::some_of(unprobed.map(|(name, _)| name))
        });
        if !unprobed.is_empty() {
            reasons.push(format!("no first check result for {unprobed}"));
        }
        for feed in self.neighbors.iter().filter(|feed| feed.neighbor.required) {
            let status = feed.bgp.borrow().clone();
            if status.state != SessionState::Established {
                let why = status
                    .last_failure
                    .map(|failure| format!(": {failure}"))
                    .unwrap_or_default();
                reasons.push(format!(
                    "neighbor {} is not established{why}",
                    feed.neighbor.name
                ));
            }
        }
        reasons
    }
}
