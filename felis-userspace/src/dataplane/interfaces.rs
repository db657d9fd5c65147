//! Keeps the filter on the interfaces, whatever happens to them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    placement::{self, Place, Refusals},
    uplinks::{Sessions, Stack, UplinkFinder},
    xdp::{Attachment, HostAddresses, Program},
};
use crate::{
    clock::Heartbeat,
    config::{Xdp, XdpMode},
    host::{Link, Network, SharedNetwork, threads},
    sync::lock,
};

/// The filter's links, by interface index. The filter is gone from an interface when its link is
/// dropped.
pub type Attachments = Arc<Mutex<BTreeMap<u32, Attachment>>>;

/// Hears of an interface's news, in words.
pub type OnChange = Box<dyn Fn(&str, String) + Send + Sync>;

/// This is also part of the API's JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(clippy::struct_excessive_bools, reason = "each is a field of the API")]
pub struct InterfaceStatus {
    pub name: String,
    pub attached: bool,
    pub up: bool,
    /// Where it is not attached, the mode that it last had or is meant to have.
    pub mode: String,
    /// Why it is not attached, or not in native mode.
    pub detail: Option<String>,
    /// A tunnel that leads to a neighbor. It can have no filter, and readiness does not ask for
    /// one.
    #[serde(default)]
    pub unfilterable: bool,
    /// It was deleted, or has not been made yet.
    #[serde(default)]
    pub missing: bool,
}

pub struct Interfaces {
    program: Arc<Program>,
    attachments: Attachments,
    finder: UplinkFinder,
    network: SharedNetwork,
    mode: XdpMode,
    /// `xdp.interfaces`, each with the index that it last had. Without it, the neighbors decide.
    named: Option<BTreeMap<String, u32>>,
    refusals: Refusals,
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
        let mut named = BTreeMap::new();
        for name in xdp.interfaces.iter().flatten() {
            let Some(index) = network.read(|network| Some(network.link(&name.0)?.index)) else {
                bail!(
                    "xdp.interfaces: there is no interface {name}; \
                     `ip link` lists those that there are"
                );
            };
            named.insert(name.0.clone(), index);
        }

        let mut interfaces = Self {
            program,
            attachments: Attachments::default(),
            finder,
            network,
            mode: xdp.mode,
            named: xdp.interfaces.is_some().then_some(named),
            refusals: Refusals::new(),
            on_change,
            statuses: watch::Sender::default(),
            host_addresses: watch::Sender::default(),
        };
        interfaces.wait_for_bridge_ports().await;
        let statuses = interfaces
            .converge(&Sessions::new(), &Heartbeat::default())
            .await;
        if let Some(failed) = statuses
            .iter()
            .find(|status| !status.attached && !status.unfilterable)
        {
            bail!("{}", failed.detail.as_deref().unwrap_or_default());
        }
        interfaces.publish(statuses);
        Ok(interfaces)
    }

    /// Attaching may reset a link, so it is best done before there is a session to lose.
    async fn wait_for_bridge_ports(&mut self) {
        let deadline = Instant::now() + Duration::from_millis(1500);
        loop {
            let uplinks = self
                .finder
                .find(&Sessions::new(), self.named.is_none())
                .await;
            if !uplinks.stacks.iter().any(Stack::lacks_port) || Instant::now() >= deadline {
                return;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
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

    pub async fn maintain(mut self, sessions: impl Fn() -> Sessions, heartbeat: &Heartbeat) {
        let mut changes = self.network.changes();
        loop {
            heartbeat.beat();
            // Routes are polled: following their news would be costly on a host that has a full
            // table.
            tokio::time::timeout(Duration::from_secs(2), changes.changed())
                .await
                .ok();
            let statuses = self.converge(&sessions(), heartbeat).await;
            self.publish(statuses);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Puts the filter where it should be, and takes it from everywhere else.
    async fn converge(
        &mut self,
        sessions: &Sessions,
        heartbeat: &Heartbeat,
    ) -> Vec<InterfaceStatus> {
        let uplinks = self.finder.find(sessions, self.named.is_none()).await;
        'choosing: loop {
            let places = self.network.read(|network| {
                self.refusals
                    .retain(|index, _| network.link_at(*index).is_some());
                match &mut self.named {
                    Some(named) => named_places(named, network),
                    None => placement::choose(&uplinks.stacks, &self.refusals, network),
                }
            });
            let mut host = HostAddresses {
                sessions: uplinks.local_addresses.clone(),
                ..HostAddresses::default()
            };
            self.network
                .read(|network| add_addresses(&mut host, &places, network));
            if *self.host_addresses.borrow() != host {
                self.host_addresses.send_replace(host);
            }

            // First, because the kernel refuses a device while one above it has a program.
            self.detach_all_but(&places).await;
            let mut statuses = Vec::new();
            for (name, place) in places {
                let attached = self.ensure_attached(place.link.as_ref()).await;
                heartbeat.beat();
                if let (Err(reason), Some(link), true) =
                    (&attached, &place.link, place.has_fallback)
                {
                    self.refusals.insert(link.index, reason.clone());
                    continue 'choosing;
                }
                statuses.push(self.describe(name, place, attached.err()));
            }
            return statuses;
        }
    }

    async fn detach_all_but(&self, places: &BTreeMap<String, Place>) {
        let is_wanted = |attachment: &Attachment| {
            places
                .values()
                .flat_map(|place| &place.link)
                .any(|link| attachment.is_on(link))
        };
        let unwanted: Vec<_> = lock(&self.attachments)
            .extract_if(.., |_, attachment| !is_wanted(attachment))
            .collect();
        if !unwanted.is_empty() {
            // A driver may take seconds.
            threads::aside(move || drop(unwanted)).await.ok();
        }
    }

    async fn ensure_attached(&self, link: Option<&Link>) -> Result<(), String> {
        let link = link.ok_or("there is no such interface")?.clone();
        let index = link.index;
        if lock(&self.attachments).contains_key(&index) {
            return Ok(());
        }

        let program = self.program.clone();
        let mode = self.mode;
        let attached = threads::aside(move || program.attach(&link, mode)).await;
        let attachment = attached
            .map_err(|error| error.to_string())?
            .map_err(|error| error.to_string())?;
        lock(&self.attachments).insert(index, attachment);
        Ok(())
    }

    fn describe(&self, name: String, place: Place, error: Option<String>) -> InterfaceStatus {
        let attachments = lock(&self.attachments);
        let link = place.link.as_ref();
        let attachment = link.and_then(|link| attachments.get(&link.index));
        let last_mode = || {
            let statuses = self.statuses.borrow();
            let last = statuses.iter().find(|status| status.name == name);
            last.map_or(self.mode.as_str().into(), |status| status.mode.clone())
        };
        InterfaceStatus {
            attached: attachment.is_some(),
            up: link.is_some_and(|link| link.is_up),
            mode: attachment.map_or_else(last_mode, |attachment| attachment.mode.as_str().into()),
            detail: error
                .or(place.remark)
                .or_else(|| attachment?.fallback.clone()),
            unfilterable: self.named.is_none()
                && link.is_some_and(|link| !link.has_ethernet_header),
            missing: link.is_none(),
            name,
        }
    }

    /// Tells of what has changed.
    fn publish(&self, statuses: Vec<InterfaceStatus>) {
        let before = self.statuses.send_replace(statuses);
        let statuses = self.statuses.borrow().clone();
        for gone in before
            .iter()
            .filter(|old| old.attached && statuses.iter().all(|new| new.name != old.name))
        {
            tracing::info!(interface = gone.name, "filter no longer wanted here");
            (self.on_change)(&gone.name, "filter no longer wanted here".into());
        }

        for status in &statuses {
            let InterfaceStatus {
                name, mode, detail, ..
            } = status;
            let is_same = |old: &InterfaceStatus| {
                old.name == *name
                    && old.attached == status.attached
                    && (old.attached || old.detail == *detail)
            };
            if before.iter().any(is_same) || status.unfilterable {
                continue;
            }
            if status.attached {
                tracing::info!(
                    interface = name,
                    mode,
                    why_not_native = detail,
                    "filter attached"
                );
                (self.on_change)(name, format!("filter attached in {mode} mode"));
            } else {
                let reason = detail.as_deref().unwrap_or_default();
                tracing::error!(interface = name, reason, "filter not attached");
                (self.on_change)(name, format!("filter not attached: {reason}"));
            }
        }
    }
}

/// A device that is renamed is still the one that was meant, until another takes its name.
fn named_places(named: &mut BTreeMap<String, u32>, network: &Network) -> BTreeMap<String, Place> {
    let mut places = BTreeMap::new();
    for (name, index) in named {
        let link = network.link(name).or(network.link_at(*index));
        *index = link.map_or(0, |link| link.index);
        let name_now = link.map_or(name, |link| &link.name);
        let place = Place {
            link: link.cloned(),
            has_fallback: false,
            remark: (name_now != name)
                .then(|| format!("xdp.interfaces knows it by its old name, {name}")),
        };
        places.insert(name_now.clone(), place);
    }
    places
}

/// A bridge's, a bond's or a VLAN's address is reached through the filter on the device beneath.
fn add_addresses(host: &mut HostAddresses, places: &BTreeMap<String, Place>, network: &Network) {
    for link in places.values().flat_map(|place| &place.link) {
        for link in network.links_above(link).into_iter().chain([link]) {
            host.interfaces.extend(network.addresses_on(link.index));
        }
    }
}
