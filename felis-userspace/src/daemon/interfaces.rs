//! Keeps the filter on the interfaces, whatever happens to them.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::{Result, anyhow, bail};

use super::reload::Message;
use crate::{
    config::{Config, Neighbor, XdpMode},
    dataplane::xdp::{Attachment, HostAddresses, Program},
    host,
    host::{Link, Netlink},
    status::{StatusStore, view},
    sync::lock,
};

/// Finds the interfaces that lead to the neighbors, and this host's own addresses on the way.
pub struct UplinkFinder {
    netlink: Netlink,
    network: host::SharedNetwork,
    neighbors: Vec<Neighbor>,
    listen: Option<std::net::IpAddr>,
}

impl UplinkFinder {
    pub fn new(config: &Config, netlink: Netlink, network: host::SharedNetwork) -> Self {
        let listen = config
            .bgp
            .listen
            .map(|address| address.ip())
            .filter(|ip| !ip.is_unspecified());
        Self {
            netlink,
            network,
            neighbors: config.bgp.neighbors.clone(),
            listen,
        }
    }

    /// Whether no interface can ever lead to a neighbor.
    pub fn all_are_local(&self) -> bool {
        let is_local = |neighbor: &Neighbor| {
            self.network
                .read(|network| network.is_local(neighbor.address.ip))
        };
        self.neighbors
            .iter()
            .all(|neighbor| neighbor.address.interface.is_none() && is_local(neighbor))
    }

    async fn look(&self) -> (Vec<String>, HostAddresses) {
        let mut names = Vec::new();
        let mut own = HostAddresses::default();
        own.sessions.extend(self.listen);
        for neighbor in &self.neighbors {
            own.sessions.extend(neighbor.source);
            if let Some(interface) = &neighbor.address.interface {
                names.extend(
                    self.network
                        .read(|network| Some(network.link(&interface.0)?.name.clone())),
                );
            } else if let Some(egress) = self
                .netlink
                .egress_to(neighbor.address.ip, neighbor.source)
                .await
            {
                own.sessions.extend(egress.source);
                let name = |index| {
                    self.network.read(|n| {
                        n.link_at(index)
                            .filter(|link| !link.is_loopback)
                            .map(|l| l.name.clone())
                    })
                };
                names.extend(egress.interfaces.into_iter().filter_map(name));
            }
        }
        (names, own)
    }
}

struct WatchedInterface {
    attachment: Result<Attachment, String>,
    /// The last that it had.
    mode: XdpMode,
}

pub struct Interfaces {
    program: Arc<Program>,
    finder: UplinkFinder,
    mode: XdpMode,
    is_automatic: bool,
    /// An interface that once led to a neighbor stays: a route that flaps should not take the filter with it.
    slots: BTreeMap<String, WatchedInterface>,
    pub own: HostAddresses,
}

impl Interfaces {
    /// Decides where to attach, and does not attach yet.
    pub async fn choose(
        config: &Config,
        program: Arc<Program>,
        finder: UplinkFinder,
    ) -> Result<Self> {
        let mode = config.xdp.mode;
        let is_automatic = config.xdp.interfaces.is_none();
        let mut chosen = Self {
            program,
            finder,
            mode,
            is_automatic,
            slots: BTreeMap::new(),
            own: HostAddresses::default(),
        };
        for name in config.xdp.interfaces.iter().flatten() {
            if chosen.link(&name.0).is_none() {
                bail!(
                    "xdp.interfaces: there is no interface {name}; `ip link` lists those that there are"
                );
            }
            chosen.want(name.0.clone());
        }
        chosen.survey().await;
        Ok(chosen)
    }

    /// Attaches for the first time, when a failure stops the daemon.
    pub fn attach(&mut self, store: &StatusStore) -> Result<()> {
        for name in self.slots.keys().cloned().collect::<Vec<_>>() {
            let link = self
                .link(&name)
                .ok_or_else(|| anyhow!("interface {name} is gone"))?;
            self.settle(&name, Ok(self.program.attach(&link, self.mode)?), store);
        }
        if self.slots.is_empty() {
            tracing::warn!(
                "no interface leads to a neighbor: running unfiltered until one does; see xdp.interfaces"
            );
        }
        self.post(store);
        Ok(())
    }

    pub async fn follow(mut self, store: Arc<StatusStore>, reloader: mpsc::Sender<Message>) {
        let mut changes = self.finder.network.changes();
        loop {
            // Routes are polled: following their news would be costly on a host that has a full table.
            tokio::time::timeout(Duration::from_secs(2), changes.changed())
                .await
                .ok();
            let before = self.own.clone();
            self.survey().await;
            let sessions = store
                .neighbors
                .iter()
                .filter_map(|feed| feed.bgp.borrow().negotiated);
            self.own
                .sessions
                .extend(sessions.map(|session| session.local_address));
            if self.own != before {
                reloader.send(Message::HostAddresses(self.own.clone())).ok();
            }
            for name in self.slots.keys().cloned().collect::<Vec<_>>() {
                self.repair(&name, &store).await;
            }
            self.post(&store);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn repair(&mut self, name: &str, store: &StatusStore) {
        let attachment = match self.link(name) {
            None => Err("there is no such interface".into()),
            Some(link)
                if self.slots[name]
                    .attachment
                    .as_ref()
                    .is_ok_and(|attachment| attachment.is_on(&link)) =>
            {
                return;
            }
            Some(link) => {
                // A driver may take seconds.
                let program = self.program.clone();
                let mode = self.mode;
                let Ok(attached) =
                    tokio::task::spawn_blocking(move || program.attach(&link, mode)).await
                else {
                    return;
                };
                attached.map_err(|error| error.to_string())
            }
        };
        self.settle(name, attachment, store);
    }

    fn settle(&mut self, name: &str, attachment: Result<Attachment, String>, store: &StatusStore) {
        let Some(slot) = self.slots.get_mut(name) else {
            return;
        };
        let message = match &attachment {
            Ok(Attachment { mode, fallback, .. }) => {
                slot.mode = *mode;
                tracing::info!(
                    interface = name,
                    mode = mode.as_str(),
                    why_not_native = fallback,
                    "filter attached"
                );
                format!("filter attached in {} mode", mode.as_str())
            }
            Err(reason) if slot.attachment.as_ref().err() == Some(reason) => return,
            Err(reason) => {
                tracing::error!(interface = name, reason, "filter not attached");
                format!("filter not attached: {reason}")
            }
        };
        slot.attachment = attachment;
        store.events.record("interface", Some(name.into()), message);
    }

    async fn survey(&mut self) {
        let (names, mut own) = self.finder.look().await;
        if self.is_automatic {
            for name in names {
                self.want(name);
            }
        }
        self.finder.network.read(|network| {
            let links = self.slots.keys().filter_map(|name| network.link(name));
            own.interfaces
                .extend(links.flat_map(|link| network.addresses_on(link.index)));
        });
        self.own = own;
    }

    fn want(&mut self, name: String) {
        self.slots.entry(name).or_insert(WatchedInterface {
            attachment: Err("not yet tried".into()),
            mode: self.mode,
        });
    }

    fn link(&self, name: &str) -> Option<Link> {
        self.finder
            .network
            .read(|network| network.link(name).cloned())
    }

    fn post(&self, store: &StatusStore) {
        let views = self.slots.iter().map(|(name, slot)| view::Interface {
            name: name.clone(),
            attached: slot.attachment.is_ok(),
            up: self.link(name).is_some_and(|link| link.is_up),
            mode: slot.mode.as_str().into(),
            detail: slot.attachment.as_ref().map_or_else(
                |reason| Some(reason.clone()),
                |attached| attached.fallback.clone(),
            ),
        });
        *lock(&store.interfaces) = views.collect();
    }
}
