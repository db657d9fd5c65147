//! Keeps the filter on the interfaces, whatever happens to them.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    uplinks::UplinkFinder,
    xdp::{Attachment, HostAddresses, Program},
};
use crate::{
    clock::Heartbeat,
    config::{Xdp, XdpMode},
    host::{Link, SharedNetwork},
    sync::lock,
};

/// The filter's links, by interface. The filter is gone from an interface when its link is dropped.
pub type Attachments = Arc<Mutex<BTreeMap<String, Attachment>>>;

/// Hears of an interface's news, in words.
pub type OnChange = Box<dyn Fn(&str, String) + Send + Sync>;

/// This is also part of the API's JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InterfaceStatus {
    pub name: String,
    pub attached: bool,
    pub up: bool,
    /// Where it is not attached, the mode that it last had or is meant to have.
    pub mode: String,
    /// Why it is not attached, or not in native mode.
    pub detail: Option<String>,
}

/// An interface that should have the filter.
struct WatchedInterface {
    /// The last that it had.
    mode: XdpMode,
    /// Why the filter is not attached.
    error: Option<String>,
}

pub struct Interfaces {
    program: Arc<Program>,
    attachments: Attachments,
    finder: UplinkFinder,
    network: SharedNetwork,
    mode: XdpMode,
    follows_neighbors: bool,
    /// An interface that once led to a neighbor stays: a route that flaps should not take the
    /// filter with it.
    watched: BTreeMap<String, WatchedInterface>,
    on_change: OnChange,
    statuses: watch::Sender<Vec<InterfaceStatus>>,
    host_addresses: watch::Sender<HostAddresses>,
}

impl Interfaces {
    /// Attaches for the first time, when any failure stops the daemon.
    pub async fn attach(
        xdp: &Xdp,
        program: Arc<Program>,
        finder: UplinkFinder,
        network: SharedNetwork,
        on_change: OnChange,
    ) -> Result<Self> {
        let mut interfaces = Self {
            program,
            attachments: Attachments::default(),
            finder,
            network,
            mode: xdp.mode,
            follows_neighbors: xdp.interfaces.is_none(),
            watched: BTreeMap::new(),
            on_change,
            statuses: watch::Sender::default(),
            host_addresses: watch::Sender::default(),
        };
        for name in xdp.interfaces.iter().flatten() {
            if interfaces.link(&name.0).is_none() {
                bail!(
                    "xdp.interfaces: there is no interface {name}; \
                     `ip link` lists those that there are"
                );
            }
            interfaces.watch(name.0.clone());
        }
        interfaces.survey(Vec::new()).await;

        for name in interfaces.names() {
            let link = interfaces
                .link(&name)
                .with_context(|| format!("interface {name} is gone"))?;
            let attachment = interfaces.program.attach(&link, xdp.mode)?;
            interfaces.record(&name, Ok(attachment));
        }
        if interfaces.watched.is_empty() {
            tracing::warn!(
                "no interface leads to a neighbor: running unfiltered until one does; \
                 see xdp.interfaces"
            );
        }
        interfaces.publish();
        Ok(interfaces)
    }

    pub fn attachments(&self) -> Attachments {
        self.attachments.clone()
    }

    pub fn statuses(&self) -> watch::Receiver<Vec<InterfaceStatus>> {
        self.statuses.subscribe()
    }

    pub fn host_addresses(&self) -> watch::Receiver<HostAddresses> {
        self.host_addresses.subscribe()
    }

    /// `session_addresses` gives the local addresses of the BGP sessions that are up.
    pub async fn maintain(
        mut self,
        session_addresses: impl Fn() -> Vec<IpAddr>,
        heartbeat: &Heartbeat,
    ) {
        let mut changes = self.network.changes();
        loop {
            heartbeat.beat();
            // Routes are polled: following their news would be costly on a host that has a full
            // table.
            tokio::time::timeout(Duration::from_secs(2), changes.changed())
                .await
                .ok();

            self.survey(session_addresses()).await;
            for name in self.names() {
                self.repair(&name).await;
                heartbeat.beat();
            }
            self.publish();
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Looks for new uplinks, and for the host's own addresses.
    async fn survey(&mut self, session_addresses: Vec<IpAddr>) {
        let uplinks = self.finder.find().await;
        if self.follows_neighbors {
            for name in uplinks.interfaces {
                self.watch(name);
            }
        }

        let mut host = HostAddresses {
            sessions: uplinks.local_addresses,
            ..HostAddresses::default()
        };
        host.sessions.extend(session_addresses);
        self.network.read(|network| {
            for link in self.watched.keys().filter_map(|name| network.link(name)) {
                host.interfaces.extend(network.addresses_on(link.index));
            }
        });
        if *self.host_addresses.borrow() != host {
            self.host_addresses.send_replace(host);
        }
    }

    async fn repair(&mut self, name: &str) {
        let Some(link) = self.link(name) else {
            return self.record(name, Err("there is no such interface".into()));
        };
        if lock(&self.attachments)
            .get(name)
            .is_some_and(|attachment| attachment.is_on(&link))
        {
            return;
        }

        // A driver may take seconds.
        let program = self.program.clone();
        let mode = self.mode;
        if let Ok(result) = tokio::task::spawn_blocking(move || program.attach(&link, mode)).await {
            self.record(name, result.map_err(|error| error.to_string()));
        }
    }

    fn record(&mut self, name: &str, result: Result<Attachment, String>) {
        let Some(watched) = self.watched.get_mut(name) else {
            return;
        };
        match result {
            Ok(attachment) => {
                let mode = attachment.mode.as_str();
                tracing::info!(
                    interface = name,
                    mode,
                    why_not_native = attachment.fallback,
                    "filter attached"
                );
                (self.on_change)(name, format!("filter attached in {mode} mode"));
                watched.mode = attachment.mode;
                watched.error = None;
                lock(&self.attachments).insert(name.to_owned(), attachment);
            }
            Err(reason) if watched.error.as_ref() == Some(&reason) => {}
            Err(reason) => {
                tracing::error!(interface = name, reason, "filter not attached");
                (self.on_change)(name, format!("filter not attached: {reason}"));
                watched.error = Some(reason);
                lock(&self.attachments).remove(name);
            }
        }
    }

    fn watch(&mut self, name: String) {
        self.watched.entry(name).or_insert(WatchedInterface {
            mode: self.mode,
            error: Some("not yet tried".into()),
        });
    }

    fn names(&self) -> Vec<String> {
        self.watched.keys().cloned().collect()
    }

    fn link(&self, name: &str) -> Option<Link> {
        self.network.read(|network| network.link(name).cloned())
    }

    fn publish(&self) {
        let attachments = lock(&self.attachments);
        let statuses = self.watched.iter().map(|(name, watched)| InterfaceStatus {
            name: name.clone(),
            attached: watched.error.is_none(),
            up: self.link(name).is_some_and(|link| link.is_up),
            mode: watched.mode.as_str().into(),
            detail: watched
                .error
                .clone()
                .or_else(|| attachments.get(name)?.fallback.clone()),
        });
        self.statuses.send_replace(statuses.collect());
    }
}
