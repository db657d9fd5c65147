//! All the sessions, on one thread: takes the engine's routes on a lease, and accepts connections.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    net::IpAddr,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Notify, watch},
    task::{JoinSet, spawn_local},
};

use super::{
    NeighborStatus, Routes, Session,
    peer::{Driver, OnChange, Peer, SpeakerState, close_gracefully},
    routes::SentRoutesRequest,
};
use crate::{
    clock::Heartbeat,
    config::{Bgp, Name, Neighbor, Router},
    host::SharedNetwork,
};

pub struct Speaker {
    pub(super) peers: BTreeMap<Name, Peer>,
    pub(super) state: SpeakerState,
    /// A predecessor's connections that are to end, each with its last bytes.
    pub(super) closing: Cell<Vec<(std::net::TcpStream, Vec<u8>)>>,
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
                inherited: Cell::default(),
                streams: RefCell::default(),
                network_changed: Cell::new(true),
                wake: Notify::new(),
            };
            peers.insert(neighbor.name.clone(), peer);
        }

        let state = SpeakerState {
            router,
            rib: RefCell::default(),
            progress: Notify::new(),
            defaults_changed: Arc::default(),
            network,
            on_change,
            sessions_changed: Notify::new(),
            stopping: Cell::new(false),
        };
        Self {
            peers,
            state,
            closing: Cell::default(),
        }
    }

    pub fn statuses(&self) -> impl Iterator<Item = (&Neighbor, watch::Receiver<NeighborStatus>)> {
        self.peers
            .values()
            .map(|peer| (&peer.neighbor, peer.status.subscribe()))
    }

    /// The address at this end, while the session is up.
    pub fn local_address(&self, neighbor: &str) -> Option<IpAddr> {
        let negotiated = self.peers.get(neighbor)?.status.borrow().negotiated?;
        Some(negotiated.local_address)
    }

    /// Notified when a neighbor's default route comes or goes.
    pub fn defaults_changed(&self) -> Arc<Notify> {
        self.state.defaults_changed.clone()
    }

    /// Reports whether any session is established: now, and after each change. It never returns.
    pub async fn follow_sessions(&self, report: impl Fn(bool)) {
        let is_established = |peer: &Peer| peer.session.borrow().is_established();
        loop {
            report(self.peers.values().any(is_established));
            self.state.sessions_changed.notified().await;
        }
    }

    pub fn set_bfd_up(&self, neighbor: &str, is_up: bool) {
        if let Some(peer) = self.peers.get(neighbor) {
            peer.session.borrow_mut().set_bfd_up(is_up);
            peer.wake.notify_one();
        }
    }

    /// BFD has lost the path to this neighbor.
    pub fn bfd_down(&self, neighbor: &str) {
        if let Some(peer) = self.peers.get(neighbor) {
            peer.session.borrow_mut().bfd_down(Instant::now());
            peer.wake.notify_one();
        }
    }

    /// Announces `routes` for as long as all the `watched` loops beat, until `stop`. Must run in a
    /// `LocalSet`.
    pub async fn run(self: Rc<Self>, routes: &Routes, watched: &[&Heartbeat], stop: impl Future) {
        let mut sessions = JoinSet::new();
        for peer in self.peers.values() {
            let name = peer.neighbor.name.clone();
            let speaker = self.clone();
            let is_inherited = peer
                .session
                .borrow()
                .connections
                .iter()
                .any(Option::is_some);
            let mut is_configured = routes.is_configured.subscribe();
            sessions.spawn_local(async move {
                is_configured
                    .wait_for(|it_is| *it_is || is_inherited)
                    .await
                    .ok();
                Driver::run(&speaker.peers[&name], &speaker.state).await;
            });
        }
        for (stream, bytes) in self.closing.take() {
            if let Ok(stream) = TcpStream::from_std(stream) {
                spawn_local(close_gracefully(stream, bytes));
            }
        }

        tokio::select! {
            biased;
            () = self.follow_routes(routes, watched) => {}
            () = self.report_withdrawals(routes) => {}
            () = self.follow_network() => {}
            () = self.answer_requests(routes) => {}
            _ = stop => {}
        }

        self.state.stopping.set(true);
        for peer in self.peers.values() {
            peer.session.borrow_mut().stop("felis is shutting down");
            peer.wake.notify_one();
        }
        sessions.join_all().await;
    }

    async fn follow_routes(&self, routes: &Routes, watched: &[&Heartbeat]) {
        let mut wanted = routes.wanted();
        let mut lease = Lease::new(watched);
        loop {
            let rib = if lease.has_expired {
                Arc::default()
            } else {
                wanted.borrow_and_update().clone()
            };
            self.state.rib.replace(rib);
            for peer in self.peers.values() {
                peer.wake.notify_one();
            }

            tokio::select! {
                Ok(()) = wanted.changed() => {}
                () = lease.changed() => {}
            }
        }
    }

    /// Tells the engine how far the withdrawals have got, so that the filter can close behind them.
    async fn report_withdrawals(&self, routes: &Routes) {
        loop {
            let latest = self.state.rib.borrow().last_withdrawal;
            if routes.withdrawals_written() < latest {
                let now = Instant::now();
                let each = self
                    .peers
                    .values()
                    .filter_map(|peer| peer.session.borrow().withdrawals_written(now));
                routes.note_withdrawals_written(each.fold(latest, u64::min));
            }

            let is_waiting = routes.withdrawals_written() < latest;
            tokio::select! {
                () = self.state.progress.notified() => {}
                () = tokio::time::sleep(Session::STALL / 5), if is_waiting => {}
            }
        }
    }

    async fn answer_requests(&self, routes: &Routes) {
        loop {
            routes.requests.posted().await;
            for SentRoutesRequest { neighbor, reply } in routes.requests.take().into_values() {
                let peer = self.peers.get(&neighbor);
                reply
                    .send(peer.and_then(|peer| peer.session.borrow().advertised().cloned()))
                    .ok();
            }
        }
    }

    /// Tells the sessions of changes to the host's network. Links go down and come up, and a next
    /// hop may appear long after its session, as an IPv6 address does at boot.
    async fn follow_network(&self) {
        let mut changes = self.state.network.changes();
        while changes.changed().await.is_ok() {
            for peer in self.peers.values() {
                peer.network_changed.set(true);
                peer.wake.notify_one();
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Takes the neighbors' connections, for ever.
    pub async fn accept(self: Rc<Self>, listener: TcpListener) {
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

/// The routes' lease, which lasts for as long as all the `watched` loops beat.
struct Lease<'a> {
    watched: &'a [&'a Heartbeat],
    ticker: tokio::time::Interval,
    oldest_beat: Option<Instant>,
    /// For how many of our own ticks a loop has been silent. Counting time instead would take a
    /// pause of the whole process for a stuck engine.
    silent_ticks: u32,
    has_expired: bool,
}

impl<'a> Lease<'a> {
    fn new(watched: &'a [&'a Heartbeat]) -> Self {
        Self {
            watched,
            ticker: Heartbeat::ticker(),
            oldest_beat: None,
            silent_ticks: 0,
            has_expired: false,
        }
    }

    /// Returns when the lease expires, or is renewed after that.
    async fn changed(&mut self) {
        let had_expired = self.has_expired;
        while self.has_expired == had_expired {
            self.ticker.tick().await;
            let oldest_beat = self
                .watched
                .iter()
                .filter_map(|heartbeat| heartbeat.last_beat())
                .min();
            self.silent_ticks = if oldest_beat == self.oldest_beat {
                self.silent_ticks.saturating_add(1)
            } else {
                0
            };
            self.oldest_beat = oldest_beat;
            self.has_expired = Heartbeat::INTERVAL * self.silent_ticks >= Heartbeat::TIMEOUT;
        }

        if self.has_expired {
            tracing::error!("the engine or the probes are stuck: withdrawing every route");
        } else {
            tracing::warn!("the engine and the probes run again: announcing their routes");
        }
    }
}
