//! Keeps the filter on the interfaces, whatever happens to them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    gro::SuspendedGro,
    linger::Linger,
    mode_change::{SavedAttachment, ensure_mode_is_possible},
    placement::{self, FilterPlacement, Refusals},
    uplinks::{Sessions, Stack, UplinkFinder},
    xdp::{Attachment, GapGuard, HostAddresses, Occupied, Program},
};
use crate::{
    clock::Heartbeat,
    config::{Xdp, XdpMode},
    host::{Link, Network, SharedNetwork, threads},
    sync::lock,
};

/// The filter's links, by interface index.
pub type Attachments = Arc<Mutex<BTreeMap<u32, Attachment>>>;

/// Is told of each change to an interface, as a sentence.
pub type OnChange = Box<dyn Fn(&str, String) + Send + Sync>;

/// One interface and its filter. This is also part of the API's JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(clippy::struct_excessive_bools, reason = "each is a field of the API")]
pub struct InterfaceStatus {
    pub name: String,
    pub attached: bool,
    pub up: bool,
    /// The XDP mode or, if the filter is not attached, the mode that it last had or is meant to
    /// have.
    pub mode: String,
    /// Why the filter is not attached, or not in native mode.
    pub detail: Option<String>,
    /// Whether it is a tunnel that leads to a neighbor. It can have no filter, and readiness does
    /// not ask for one.
    #[serde(default)]
    pub unfilterable: bool,
    /// Whether felis has chosen it, and another XDP program is on it. Readiness does not ask for
    /// the filter there either.
    #[serde(default)]
    pub occupied: bool,
    /// Why connections cannot be kept here, or packets are not counted one by one.
    #[serde(default)]
    pub problem: Option<String>,
    /// Whether the interface was deleted, or has not been made yet.
    #[serde(default)]
    pub missing: bool,
}

impl InterfaceStatus {
    /// Whether the filter is not attached, although the node needs it to be.
    pub fn has_failed(&self) -> bool {
        !self.attached && !self.unfilterable && !self.occupied
    }
}

const SPLITS_HEADERS: &str = "in native mode its driver puts headers beyond a frame's first \
                              buffer, where they cannot be changed to relay a connection";

pub struct Interfaces {
    pub(super) program: Arc<Program>,
    pub(super) attachments: Attachments,
    pub(super) finder: UplinkFinder,
    pub(super) network: SharedNetwork,
    pub(super) mode: XdpMode,
    /// `xdp.interfaces`, each with the index that it last had. Without it, the neighbors decide.
    pub(super) named: Option<BTreeMap<String, u32>>,
    pub(super) refusals: Refusals,
    /// Until a take-over's commit: the predecessor's attachments, by interface index.
    pub(super) awaited: BTreeMap<u32, SavedAttachment>,
    /// The interfaces that a take-over could attach to only after its commit. Nothing may fail
    /// then, so these fall back to generic mode whatever `xdp.mode` says.
    deferred: BTreeSet<u32>,
    /// The interfaces that still have a predecessor's mode, and what covers them while that changes.
    pub(super) outdated: BTreeSet<u32>,
    pub(super) gap_guard: Option<GapGuard>,
    /// The interfaces whose native mode splits headers, while some VIP keeps connections.
    splitting: BTreeSet<u32>,
    pub(super) gro: SuspendedGro,
    pub(super) linger: Linger,
    on_change: OnChange,
    pub(super) statuses: watch::Sender<Vec<InterfaceStatus>>,
    host_addresses: watch::Sender<HostAddresses>,
}

impl Interfaces {
    pub fn new(
        xdp: &Xdp,
        program: Arc<Program>,
        gap_guard: Option<GapGuard>,
        finder: UplinkFinder,
        network: SharedNetwork,
        on_change: OnChange,
    ) -> Self {
        let named = xdp
            .interfaces
            .as_ref()
            .map(|names| names.iter().map(|name| (name.0.clone(), 0)).collect());
        Self {
            program,
            attachments: Attachments::default(),
            finder,
            network,
            mode: xdp.mode,
            named,
            refusals: Refusals::new(),
            awaited: BTreeMap::new(),
            deferred: BTreeSet::new(),
            outdated: BTreeSet::new(),
            gap_guard,
            splitting: BTreeSet::new(),
            gro: SuspendedGro::default(),
            linger: Linger::default(),
            on_change,
            statuses: watch::Sender::default(),
            host_addresses: watch::Sender::default(),
        }
    }

    /// Attaches for the first time. A failure stops the start, unless a predecessor runs with the
    /// same failure.
    pub async fn attach(&mut self, sessions: &Sessions) -> Result<()> {
        let inherited = self.statuses.borrow().clone();
        let is_news = |name: &str| inherited.iter().all(|old| old.name != name || old.attached);
        for (name, index) in self.named.iter().flatten() {
            let exists = self
                .network
                .read(|network| network.link(name).or(network.link_at(*index)).is_some());
            if !exists && is_news(name) {
                bail!(
                    "xdp.interfaces: there is no interface {name}; \
                     `ip link` lists those that there are"
                );
            }
        }

        self.wait_for_bridge_ports().await;
        let statuses = self.converge(sessions, &Heartbeat::default()).await;
        let has_failed = |status: &&InterfaceStatus| status.has_failed() && is_news(&status.name);
        if let Some(failed) = statuses.iter().find(has_failed) {
            bail!("{}", failed.detail.as_deref().unwrap_or_default());
        }
        if self.awaited.is_empty() {
            self.publish(statuses);
        }
        Ok(())
    }

    /// Whether the kernel would refuse the link because of the predecessor's filter.
    fn is_awaited(&self, link: &Link) -> bool {
        self.network.read(|network| {
            let is_above = |upper: &Link, lower: &Link| network.links_above(lower).contains(&upper);
            let mut taken = self
                .awaited
                .keys()
                .filter_map(|index| network.link_at(*index));
            taken.any(|other| other == link || is_above(other, link) || is_above(link, other))
        })
    }

    /// Waits briefly for bridges to learn the neighbors' ports. Attaching may reset a link, so it
    /// is best done before there is a session to lose.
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

    /// Takes note that native mode cannot relay on this device, or on the bond that it is a member
    /// of.
    pub(super) fn note_split_headers(&mut self, index: u32) {
        self.network.read(|network| {
            let link = network.link_at(index);
            let above = link.iter().flat_map(|link| network.links_above(link));
            self.splitting
                .extend(above.chain(link).map(|link| link.index));
        });
    }

    /// Whether `auto` must pass over native mode, in which the interface cannot relay.
    fn must_be_generic(&self, index: u32) -> bool {
        self.mode == XdpMode::Auto && self.splitting.contains(&index)
    }

    pub(super) async fn update(&mut self, sessions: &Sessions, heartbeat: &Heartbeat) {
        let statuses = self.converge(sessions, heartbeat).await;
        self.gap_guard = None;
        self.publish(statuses);
    }

    /// Puts the filter where it should be, and takes it from everywhere else.
    async fn converge(
        &mut self,
        sessions: &Sessions,
        heartbeat: &Heartbeat,
    ) -> Vec<InterfaceStatus> {
        let uplinks = self.finder.find(sessions, self.named.is_none()).await;
        let _guards = self.guard_outdated();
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
                    self.refusals.insert(link.index, reason.to_string());
                    continue 'choosing;
                }
                statuses.push(self.describe(name, place, attached.err()));
            }
            self.suspend_gro(&mut statuses);
            return statuses;
        }
    }

    fn suspend_gro(&mut self, statuses: &mut [InterfaceStatus]) {
        let mut generic: Vec<u32> = Vec::new();
        for (index, attachment) in &*lock(&self.attachments) {
            generic.extend((attachment.mode == XdpMode::Generic).then_some(index));
        }
        let beneath = self.network.read(|network| {
            let uppers = generic.iter().filter_map(|index| network.link_at(*index));
            uppers
                .flat_map(|upper| network.links_beneath(upper))
                .map(|link| link.index)
                .collect()
        });
        if let Err(error) = self.gro.limit_to(&beneath) {
            for status in statuses
                .iter_mut()
                .filter(|status| status.mode == XdpMode::Generic.as_str())
            {
                status.problem = Some(format!("it may see merged packets: {error:#}"));
            }
        }
    }

    async fn detach_all_but(&mut self, places: &BTreeMap<String, FilterPlacement>) {
        let outdated = std::mem::take(&mut self.outdated);
        let is_wanted = |index: u32, attachment: &Attachment| {
            let mut links = places.values().flat_map(|place| &place.link);
            links.any(|link| attachment.is_on(link))
                && !outdated.contains(&index)
                && !(attachment.mode == XdpMode::Native && self.must_be_generic(index))
        };
        let unwanted: Vec<_> = lock(&self.attachments)
            .extract_if(.., |index, attachment| !is_wanted(*index, attachment))
            .collect();
        if !unwanted.is_empty() {
            // A driver may take seconds.
            threads::on_new_thread(move || {
                for (_, attachment) in unwanted {
                    attachment.detach();
                }
            })
            .await
            .ok();
        }
    }

    async fn ensure_attached(&mut self, link: Option<&Link>) -> Result<()> {
        let link = link.context("there is no such interface")?.clone();
        let index = link.index;
        if lock(&self.attachments).contains_key(&index) {
            return Ok(());
        }
        if self.is_awaited(&link) {
            self.deferred.insert(index);
            let predecessors = self.awaited.get(&index);
            return ensure_mode_is_possible(self.mode, &link.name, index, predecessors);
        }

        let program = self.program.clone();
        let mode = match self.mode {
            XdpMode::Native if self.deferred.contains(&index) => XdpMode::Auto,
            _ if self.must_be_generic(index) => XdpMode::Generic,
            mode => mode,
        };
        let mut attachment = threads::on_new_thread(move || program.attach(&link, mode)).await??;
        if self.must_be_generic(index) {
            attachment.fallback = Some(SPLITS_HEADERS.into());
        }
        lock(&self.attachments).insert(index, attachment);
        Ok(())
    }

    fn describe(
        &self,
        name: String,
        place: FilterPlacement,
        error: Option<anyhow::Error>,
    ) -> InterfaceStatus {
        let attachments = lock(&self.attachments);
        let link = place.link.as_ref();
        let attachment = link.and_then(|link| attachments.get(&link.index));
        let cannot_relay = link.is_some_and(|link| self.splitting.contains(&link.index))
            && attachment.is_some_and(|attachment| attachment.mode == XdpMode::Native);
        let last_mode = || {
            let statuses = self.statuses.borrow();
            let last = statuses.iter().find(|status| status.name == name);
            last.map_or(self.mode.as_str().into(), |status| status.mode.clone())
        };
        InterfaceStatus {
            attached: attachment.is_some()
                || error.is_none() && link.is_some_and(|link| self.is_awaited(link)),
            up: link.is_some_and(|link| link.is_up),
            mode: attachment.map_or_else(last_mode, |attachment| attachment.mode.as_str().into()),
            occupied: self.named.is_none()
                && error.as_ref().is_some_and(anyhow::Error::is::<Occupied>),
            detail: error
                .map(|error| error.to_string())
                .or(place.remark)
                .or_else(|| attachment?.fallback.clone()),
            unfilterable: self.named.is_none()
                && link.is_some_and(|link| !link.has_ethernet_header),
            problem: cannot_relay
                .then(|| format!("{SPLITS_HEADERS}; set xdp.mode to auto, or lower the MTU")),
            missing: link.is_none(),
            name,
        }
    }

    /// Publishes the statuses, and reports what has changed.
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

/// Where `xdp.interfaces` puts the filter. A device that is renamed is still the one that was
/// meant, until another takes its name.
fn named_places(
    named: &mut BTreeMap<String, u32>,
    network: &Network,
) -> BTreeMap<String, FilterPlacement> {
    let mut places = BTreeMap::new();
    for (name, index) in named {
        let link = network.link(name).or(network.link_at(*index));
        *index = link.map_or(0, |link| link.index);
        let name_now = link.map_or(name, |link| &link.name);
        let place = FilterPlacement {
            link: link.cloned(),
            has_fallback: false,
            remark: (name_now != name)
                .then(|| format!("xdp.interfaces knows it by its old name, {name}")),
        };
        places.insert(name_now.clone(), place);
    }
    places
}

/// Adds the addresses of these interfaces to the host's own. A bridge's, a bond's or a VLAN's
/// address is reached through the filter on the device beneath.
fn add_addresses(
    host: &mut HostAddresses,
    places: &BTreeMap<String, FilterPlacement>,
    network: &Network,
) {
    for link in places.values().flat_map(|place| &place.link) {
        for link in network.links_above(link).into_iter().chain([link]) {
            host.interfaces.extend(network.addresses_on(link.index));
        }
    }
}
