//! All the sessions, on one thread: takes the engine's routes on a lease, and accepts connections.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use ipnet::IpNet;
use tokio::{
    net::TcpListener,
    sync::{Notify, watch},
    task::{JoinSet, spawn_local, yield_now},
};

use super::{
    NeighborStatus, Rib, Session,
    peer::{Driver, OnChange, Peer, SpeakerState},
};
use crate::{
    clock::Heartbeat,
    config::{Bgp, Name, Neighbor, Route, Router},
    host::SharedNetwork,
    sync::Mailbox,
};

/// The wanted route of each prefix that has changed.
pub type Routes = Mailbox<IpNet, Option<Arc<Route>>>;

pub struct Speaker {
    peers: BTreeMap<Name, Peer>,
    state: SpeakerState,
}

impl Speaker {
    pub fn new(router: Router, bgp: &Bgp, network: SharedNetwork, on_change: OnChange) -> Self {
        let mut peers = BTreeMap::new();
        for neighbor in &bgp.neighbors {
            let session = Session::new(
                &router,
                bgp,
                neighbor.clone(),
                fastrand::u64(..),
                Instant::now(),
            );
            let peer = Peer {
                neighbor: neighbor.clone(),
                status: watch::Sender::new(session.status()),
                session: RefCell::new(session),
                accepted: Cell::new(None),
                addresses_changed: Cell::new(false),
                wake: Notify::new(),
            };
            peers.insert(neighbor.name.clone(), peer);
        }

        let state = SpeakerState {
            router,
            rib: RefCell::default(),
            network,
            on_change,
            stopping: Cell::new(false),
        };
        Self { peers, state }
    }

    pub fn statuses(&self) -> impl Iterator<Item = (&Neighbor, watch::Receiver<NeighborStatus>)> {
        self.peers
            .values()
            .map(|peer| (&peer.neighbor, peer.status.subscribe()))
    }

    /// BFD has lost the path to this neighbor.
    pub fn bfd_down(&self, neighbor: &str) {
        if let Some(peer) = self.peers.get(neighbor) {
            peer.session.borrow_mut().bfd_down(Instant::now());
            peer.wake.notify_one();
        }
    }

    /// Announces `routes` for as long as all the `lessors` beat, until `stop`. Must run in a
    /// `LocalSet`.
    pub async fn run(
        self: Rc<Self>,
        listeners: Vec<TcpListener>,
        routes: &Routes,
        lessors: &[&Heartbeat],
        stop: impl Future,
    ) {
        let mut sessions = JoinSet::new();
        for peer in self.peers.values() {
            let name = peer.neighbor.name.clone();
            let speaker = self.clone();
            sessions.spawn_local(async move {
                Driver::run(&speaker.peers[&name], &speaker.state).await;
            });
        }
        for listener in listeners {
            spawn_local(self.clone().accept(listener));
        }

        tokio::select! {
            biased;
            () = self.follow(routes) => {}
            () = self.hold_lease(lessors) => {}
            () = self.follow_addresses() => {}
            _ = stop => {}
        }

        self.state.stopping.set(true);
        for peer in self.peers.values() {
            peer.session.borrow_mut().stop("felis is shutting down");
            peer.wake.notify_one();
        }
        sessions.join_all().await;
    }

    async fn follow(&self, routes: &Routes) {
        loop {
            routes.posted().await;
            let apply = |rib: &mut Rib, (prefix, route)| {
                rib.set(prefix, route);
                prefix
            };
            self.revise(routes.take().into_iter(), apply).await;
        }
    }

    /// Applies changes a slice at a time, so that BFD's timers are served in between.
    async fn revise<T>(
        &self,
        mut changes: impl ExactSizeIterator<Item = T>,
        apply: impl Fn(&mut Rib, T) -> IpNet,
    ) {
        let slice = (4096 / self.peers.len()).max(1);
        loop {
            for change in changes.by_ref().take(slice) {
                let mut rib = self.state.rib.borrow_mut();
                let prefix = apply(&mut rib, change);
                for peer in self.peers.values() {
                    peer.session.borrow_mut().reconsider(prefix, &rib);
                }
            }
            for peer in self.peers.values() {
                peer.wake.notify_one();
            }
            if changes.len() == 0 {
                return;
            }
            yield_now().await;
        }
    }

    /// Counts our own ticks without a beat rather than the time, so that a pause of the whole
    /// process is not taken for a stuck engine.
    async fn hold_lease(&self, lessors: &[&Heartbeat]) {
        let oldest_beat = || lessors.iter().map(|heartbeat| heartbeat.last_beat()).min();
        let mut ticker = Heartbeat::ticker();
        let mut last_seen = oldest_beat();
        let mut silent_ticks = 0_u32;
        loop {
            ticker.tick().await;
            let seen = oldest_beat();
            silent_ticks = if seen == last_seen {
                silent_ticks.saturating_add(1)
            } else {
                0
            };
            last_seen = seen;

            let expired = Heartbeat::INTERVAL * silent_ticks >= Heartbeat::PATIENCE;
            if self.state.rib.borrow().lease_expired == expired {
                continue;
            }
            self.state.rib.borrow_mut().lease_expired = expired;
            if expired {
                tracing::error!("the engine or the probes are stuck: withdrawing every route");
            } else {
                tracing::warn!("the engine and the probes run again: announcing their routes");
            }
            let prefixes: Vec<_> = self.state.rib.borrow().prefixes().collect();
            self.revise(prefixes.into_iter(), |_, prefix| prefix).await;
        }
    }

    /// A next hop may appear long after its session, as an IPv6 address does at boot.
    async fn follow_addresses(&self) {
        let mut changes = self.state.network.changes();
        while changes.changed().await.is_ok() {
            for peer in self.peers.values() {
                peer.addresses_changed.set(true);
                peer.wake.notify_one();
            }
            tokio::time::sleep(Heartbeat::INTERVAL).await;
        }
    }

    async fn accept(self: Rc<Self>, listener: TcpListener) {
        loop {
            let Ok((stream, remote)) = listener.accept().await else {
                // Most likely out of descriptors, which trying again at once would not cure.
                tokio::time::sleep(Heartbeat::INTERVAL).await;
                continue;
            };
            let caller = self.state.network.read(|network| {
                self.peers
                    .values()
                    .find(|peer| network.is_same_host(&peer.neighbor.address, remote))
            });
            if let Some(peer) = caller {
                peer.accepted.set(Some(stream));
                peer.wake.notify_one();
            } else {
                tracing::debug!(%remote, "closed a BGP connection from an address that is no \
                                          neighbor's");
            }
        }
    }
}
