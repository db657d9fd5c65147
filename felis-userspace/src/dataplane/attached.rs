//! The filter of a running daemon, as all threads share it.

use std::{
    collections::BTreeMap,
    io,
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    hand_over::SavedInterfaces,
    interfaces::{InterfaceStatus, Interfaces},
    uplinks::Sessions,
    xdp::{
        CounterImporter, HostAddresses, Meter, PageId, Relay, SavedRelay, Tap, TrafficReading,
        UnreadableFrames,
    },
};
use crate::{
    config::XdpMode,
    host::SharedNetwork,
    lifecycle::{Fault, Lifecycle},
    sync::lock,
};

pub struct AttachedFilter {
    /// The interfaces. `None` once they are a successor's.
    interfaces: tokio::sync::Mutex<Option<Interfaces>>,
    statuses: watch::Receiver<Vec<InterfaceStatus>>,
    /// The host's own addresses, for the table.
    pub host_addresses: watch::Receiver<HostAddresses>,
    /// `xdp.mode`.
    pub mode: XdpMode,
    meter: Arc<Meter>,
    pub tap: Arc<Tap>,
    /// The relay. `None` without a site.
    pub relay: Option<Arc<Relay>>,
    /// The importer of a predecessor's counters, until it has been used.
    importer: Mutex<Option<CounterImporter>>,
}

/// The filter, as a successor is handed it.
#[derive(Serialize, Deserialize)]
pub struct SavedFilter {
    interfaces: SavedInterfaces,
    slots: Vec<(IpNet, u32)>,
    relay: Option<SavedRelay>,
    #[serde(default)]
    unreadable: UnreadableFrames,
}

/// The descriptors that go with a `SavedFilter`.
#[derive(Default)]
pub struct FilterFds {
    /// The BPF links, by interface index.
    pub links: BTreeMap<u32, OwnedFd>,
    pub counters: BTreeMap<PageId, OwnedFd>,
    pub flows: Option<OwnedFd>,
}

impl AttachedFilter {
    pub fn new(
        interfaces: Interfaces,
        meter: Arc<Meter>,
        tap: Arc<Tap>,
        relay: Option<Arc<Relay>>,
        importer: Option<CounterImporter>,
    ) -> Self {
        Self {
            statuses: interfaces.statuses(),
            host_addresses: interfaces.host_addresses(),
            mode: interfaces.mode,
            interfaces: Some(interfaces).into(),
            meter,
            tap,
            relay,
            importer: Mutex::new(importer),
        }
    }

    pub fn statuses(&self) -> Vec<InterfaceStatus> {
        self.statuses.borrow().clone()
    }

    /// Why the counters may not see all that arrives.
    pub fn blind_spot(&self) -> Option<String> {
        let interfaces = self.statuses.borrow();
        if interfaces.is_empty() {
            return Some("the filter is not attached".into());
        }
        // Nothing arrives on a link that is down. One that is missing may be there by another name.
        let blind = interfaces
            .iter()
            .find(|link| !link.attached && (link.up || link.missing))?;
        Some(format!("the filter is not attached to {}", blind.name))
    }

    pub fn traffic(&self) -> Option<TrafficReading> {
        let reading = self.meter.read();
        reading
            .inspect_err(|error| tracing::warn!(%error, "cannot read the counters"))
            .ok()
    }

    /// The packets that each block has dropped, by its number.
    pub fn blocked(&self) -> Option<Vec<u64>> {
        let counts = lock(&self.meter.blocked).read();
        counts
            .inspect_err(|error| tracing::warn!(%error, "cannot read the blocks' counters"))
            .ok()
    }

    /// Keeps the filter on the interfaces, until they are a successor's.
    pub async fn maintain(
        &self,
        network: &SharedNetwork,
        sessions: impl Fn() -> Sessions,
        lifecycle: &Lifecycle,
    ) {
        let heartbeat = &lifecycle.heartbeats.interfaces;
        let mut changes = network.changes();
        loop {
            heartbeat.beat();
            match &mut *self.interfaces.lock().await {
                Some(interfaces) => {
                    if let Some(index) = self
                        .relay
                        .as_ref()
                        .and_then(|relay| relay.take_splitting_interface())
                        && self.meter.keeps_connections()
                    {
                        interfaces.note_split_headers(index);
                    }
                    interfaces.update(&sessions(), heartbeat).await;
                    let lingering = interfaces.linger.update(
                        lock(&interfaces.attachments).values(),
                        self.meter.keeps_connections(),
                    );
                    lifecycle
                        .faults
                        .note(&Fault::Linger, &lingering.map_err(Into::into));
                }
                None => return,
            }

            tokio::time::sleep(Duration::from_millis(50)).await;
            // Routes are polled: following their changes would be costly on a host that has a full
            // table.
            tokio::time::timeout(Duration::from_secs(2), changes.changed())
                .await
                .ok();
        }
    }

    /// Stops following the interfaces, and switches on again what felis has switched off on them.
    pub async fn release(&self) {
        self.interfaces.lock().await.take();
    }

    pub fn unreadable(&self) -> UnreadableFrames {
        self.meter.unreadable()
    }

    /// Keeps the filter where it is for as long as the guard is held, or for good if it is emptied.
    pub fn pause(&self) -> tokio::sync::MutexGuard<'_, Option<Interfaces>> {
        self.interfaces.blocking_lock()
    }

    /// The filter's state and descriptors. `interfaces` are from `pause`.
    pub fn save(&self, interfaces: &Interfaces) -> io::Result<(SavedFilter, FilterFds)> {
        let relay = self.relay.as_deref();
        let saved = SavedFilter {
            interfaces: interfaces.save(),
            slots: self.meter.slots(),
            relay: relay.map(Relay::save),
            unreadable: self.meter.unreadable(),
        };
        let flows = relay.map(|relay| relay.maps.flows_fd());
        let fds = FilterFds {
            links: interfaces.links()?,
            counters: self.meter.descriptors()?,
            flows: flows.transpose()?.flatten(),
        };
        Ok((saved, fds))
    }

    /// Puts this filter in the place of a predecessor's, and adds what that has counted and
    /// learned.
    pub fn replace(&self, saved: &SavedFilter, fds: FilterFds) {
        if let Some((relay, its)) = self.relay.as_ref().zip(saved.relay.as_ref()) {
            relay.restore(its);
            if let Some((table, salt)) = fds.flows.zip(its.salt)
                && let Err(error) = relay.maps.adopt(table, salt, &saved.slots)
            {
                tracing::error!("the open QUIC connections will not be kept: {error:#}");
            }
        }
        if let Some(interfaces) = &mut *self.pause() {
            interfaces.adopt(&saved.interfaces, fds.links);
        }

        self.meter.inherit_unreadable(saved.unreadable);
        if let Some(importer) = lock(&self.importer).take()
            && let Err(error) = importer.import(fds.counters, &saved.slots, &self.meter)
        {
            tracing::error!("the counters start from zero: {error:#}");
        }
    }
}
