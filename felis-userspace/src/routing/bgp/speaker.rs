//! All the sessions, on one thread: takes the engine's routes on a lease, and accepts connections.

use std::{
    cell::{Cell, RefCell},
    net::SocketAddr,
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
    Failure, LocalAddresses, NeighborStatus, Rib, Session, network,
    peer::{Driver, Peer},
};
use crate::{
    clock::Heartbeat,
    config::{Bgp, Neighbor, Route, Router},
    host,
    sync::Mailbox,
};

/// The wanted route of each prefix that has changed.
pub type Routes = Mailbox<IpNet, Option<Arc<Route>>>;
pub type RouteChange = (IpNet, Option<Arc<Route>>);

/// Hears that a session came up or, with a failure, went down.
pub type OnChange = Box<dyn Fn(&Neighbor, Option<&Failure>) + Send>;

pub struct Speaker {
    router: Router,
    peers: Vec<Peer>,
    pub(super) rib: RefCell<Rib>,
    pub(super) network: host::SharedNetwork,
    pub(super) on_change: OnChange,
    pub(super) stopping: Cell<bool>,
}

impl Speaker {
    pub fn new(
        router: Router,
        bgp: &Bgp,
        network: host::SharedNetwork,
        on_change: OnChange,
    ) -> Self {
        let peers = bgp.neighbors.iter().map(|neighbor| {
            let session = Session::new(
                &router,
                bgp,
                neighbor.clone(),
                fastrand::u64(..),
                Instant::now(),
            );
            Peer {
                neighbor: neighbor.clone(),
                status: watch::Sender::new(session.status()),
                session: session.into(),
                accepted: Cell::new(None),
                addresses_changed: Cell::new(false),
                wake: Notify::new(),
            }
        });
        Self {
            router,
            peers: peers.collect(),
            rib: RefCell::default(),
            network,
            on_change,
            stopping: Cell::new(false),
        }
    }

    /// In the order of `bgp.neighbors`.
    pub fn statuses(&self) -> Vec<watch::Receiver<NeighborStatus>> {
        self.peers
            .iter()
            .map(|peer| peer.status.subscribe())
            .collect()
    }

    /// BFD has lost the path to the neighbor at this position.
    pub fn bfd_down(&self, neighbor: usize) {
        self.peers[neighbor]
            .session
            .borrow_mut()
            .bfd_down(Instant::now());
        self.peers[neighbor].wake.notify_one();
    }

    /// Announces `routes` for as long as the engine's pulse beats, until `stop`. Must run in a `LocalSet`.
    pub async fn run(
        self: Rc<Self>,
        listeners: Vec<TcpListener>,
        routes: &Routes,
        engine: &Heartbeat,
        stop: impl Future,
    ) {
        let mut sessions = JoinSet::new();
        for position in 0..self.peers.len() {
            let speaker = self.clone();
            sessions
                .spawn_local(async move { Driver::run(&speaker.peers[position], &speaker).await });
        }
        for listener in listeners {
            spawn_local(self.clone().accept(listener));
        }
        tokio::select! {
            biased;
            () = self.follow(routes) => {}
            () = self.hold_lease(engine) => {}
            () = self.follow_addresses() => {}
            _ = stop => {}
        }
        self.stopping.set(true);
        for peer in &self.peers {
            peer.session.borrow_mut().stop("felis is shutting down");
            peer.wake.notify_one();
        }
        sessions.join_all().await;
    }

    async fn follow(&self, routes: &Routes) {
        loop {
            routes.posted().await;
            self.revise(routes.take().into_iter(), |rib, (prefix, route)| {
                rib.set(prefix, route);
                prefix
            })
            .await;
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
                let mut rib = self.rib.borrow_mut();
                let prefix = apply(&mut rib, change);
                for peer in &self.peers {
                    peer.session.borrow_mut().reconsider(prefix, &rib);
                }
            }
            for peer in &self.peers {
                peer.wake.notify_one();
            }
            if changes.len() == 0 {
                return;
            }
            yield_now().await;
        }
    }

    /// Counts our own ticks without a beat rather than the time, so that a pause of the whole process is not taken
    /// for a stuck engine.
    async fn hold_lease(&self, engine: &Heartbeat) {
        let mut ticker = Heartbeat::ticker();
        let mut last_beat = engine.last_beat();
        let mut silent_ticks = 0_u32;
        loop {
            ticker.tick().await;
            let before = std::mem::replace(&mut last_beat, engine.last_beat());
            silent_ticks = if before == last_beat {
                silent_ticks.saturating_add(1)
            } else {
                0
            };
            let expired = Heartbeat::INTERVAL * silent_ticks >= Heartbeat::PATIENCE;
            if std::mem::replace(&mut self.rib.borrow_mut().lease_expired, expired) == expired {
                continue;
            }
            if expired {
                tracing::error!("the engine and the probes are stuck: withdrawing every route");
            } else {
                tracing::warn!("the engine runs again: announcing its routes");
            }
            let prefixes: Vec<_> = self.rib.borrow().prefixes().collect();
            self.revise(prefixes.into_iter(), |_, prefix| prefix).await;
        }
    }

    /// A next hop may appear long after its session, as an IPv6 address does at boot.
    async fn follow_addresses(&self) {
        let mut changes = self.network.changes();
        while changes.changed().await.is_ok() {
            for peer in &self.peers {
                peer.addresses_changed.set(true);
                peer.wake.notify_one();
            }
            tokio::time::sleep(Heartbeat::INTERVAL).await;
        }
    }

    pub(super) fn addresses(&self, local: SocketAddr, neighbor: &Neighbor) -> LocalAddresses {
        self.network
            .read(|network| network::addresses(local, &self.router, neighbor, network))
    }

    async fn accept(self: Rc<Self>, listener: TcpListener) {
        loop {
            let Ok((stream, remote)) = listener.accept().await else {
                // Most likely out of descriptors, which trying again at once would not cure.
                tokio::time::sleep(Heartbeat::INTERVAL).await;
                continue;
            };
            let is_remote = |peer: &&Peer| {
                self.network
                    .read(|network| network.is(&peer.neighbor.address, remote))
            };
            if let Some(peer) = self.peers.iter().find(is_remote) {
                peer.accepted.set(Some(stream));
                peer.wake.notify_one();
            } else {
                tracing::debug!(%remote, "closed a BGP connection from an address that is no neighbor's");
            }
        }
    }
}
