//! Drives all the sessions from one task.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap},
    future::pending,
    io,
    net::{IpAddr, UdpSocket},
    num::NonZeroU32,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{
    sync::{Notify, watch},
    task::yield_now,
};

use super::{
    hint::{self, HintInputs},
    network::{Channel, IdleChannel, Receiver},
    packet::{self, Packet, State},
    session::{Change, Session, Status},
};
use crate::{
    config::{Bfd, Name, Neighbor},
    host::{SharedNetwork, socket},
};

/// The protocol that BFD runs for.
pub trait Client {
    /// The address at this end of its session with a neighbor, while that is up.
    fn local_address(&self, neighbor: &Name) -> Option<IpAddr>;
    fn on_change(&self, neighbor: &Name, change: Change);
}

pub(super) struct Peer {
    neighbor: Neighbor,
    pub config: Bfd,
    pub session: RefCell<Session>,
    /// A predecessor's sockets until the session is driven, and then the driver's own.
    pub inherited: Cell<Option<IdleChannel>>,
    pub channel: RefCell<Weak<Channel>>,
    router_authenticates: Cell<bool>,
    pub status: watch::Sender<Status>,
    wake: Notify,
}

pub struct Speaker {
    pub(super) peers: BTreeMap<Name, Peer>,
    pub(super) by_discriminator: HashMap<u32, Name>,
    network: SharedNetwork,
    stopping: Cell<bool>,
}

impl Speaker {
    pub fn new(neighbors: &[Neighbor], network: SharedNetwork) -> Self {
        let mut peers = BTreeMap::new();
        let mut by_discriminator = HashMap::new();
        for neighbor in neighbors {
            let Some(config) = neighbor.bfd else { continue };
            // Unique, and hard to guess (RFC 5880, section 6.8.1).
            let discriminator = loop {
                let candidate = NonZeroU32::MIN.saturating_add(fastrand::u32(..));
                if !by_discriminator.contains_key(&candidate.get()) {
                    break candidate;
                }
            };
            by_discriminator.insert(discriminator.get(), neighbor.name.clone());

            let session = Session::new(config, discriminator);
            let peer = Peer {
                neighbor: neighbor.clone(),
                config,

                status: watch::Sender::new(session.status()),
                session: RefCell::new(session),
                inherited: Cell::new(None),
                channel: RefCell::default(),
                router_authenticates: Cell::new(false),
                wake: Notify::new(),
            };
            peers.insert(neighbor.name.clone(), peer);
        }
        Self {
            peers,
            by_discriminator,
            network,
            stopping: Cell::new(false),
        }
    }

    /// A neighbor's status. `None` if it has no BFD.
    pub fn status(&self, neighbor: &str) -> Option<watch::Receiver<Status>> {
        self.peers.get(neighbor).map(|peer| peer.status.subscribe())
    }

    /// Runs until `stop`, and then tells every router that BFD ends on purpose.
    pub async fn run(&self, client: &impl Client, stop: impl Future) {
        let stopping = async {
            stop.await;
            self.stopping.set(true);
            for peer in self.peers.values() {
                peer.session.borrow_mut().stop();
                peer.wake.notify_one();
            }
        };
        let sessions = join_all(self.peers.values().map(|peer| self.drive(peer, client)));
        tokio::join!(biased; sessions, stopping);
    }

    /// Registers a listening socket with the current runtime, and admits the packets of the
    /// single-hop sessions. Those may come from any address once they name the session (RFC 5881,
    /// section 6).
    pub fn register(&self, listener: UdpSocket) -> io::Result<Receiver> {
        let sessions = self.by_discriminator.iter();
        let single_hop = sessions.filter(|(_, name)| !self.peers[*name].config.multihop);
        let discriminators: Vec<u32> = single_hop
            .map(|(discriminator, _)| *discriminator)
            .collect();
        Receiver::listening(listener, &discriminators)
    }

    /// Takes the packets of a listening socket, for ever.
    pub async fn listen(&self, listener: &Receiver, client: &impl Client) {
        loop {
            listener.readable().await;
            self.receive(listener, None, client);
            yield_now().await;
        }
    }

    /// Takes the packets that wait on a socket. `sender` is the neighbor whose socket it is, if it
    /// is one's.
    fn receive(&self, socket: &Receiver, sender: Option<&Peer>, client: &impl Client) {
        const MAX_PACKETS_PER_POLL: usize = 64;
        let mut buffer = [0; 256];
        for _ in 0..MAX_PACKETS_PER_POLL {
            let Some(bytes) = socket.take(&mut buffer) else {
                return;
            };
            if let Some(sender) = sender {
                sender
                    .router_authenticates
                    .set(packet::is_authenticated(bytes));
            }
            let Some(packet) = Packet::decode(bytes) else {
                continue;
            };

            // RFC 5880, section 6.3.
            let peer = match packet.your_discriminator {
                0 => sender,
                named => self
                    .by_discriminator
                    .get(&named)
                    .map(|name| &self.peers[name]),
            };
            let Some(peer) = peer else { continue };
            let is_senders_own = sender.is_some_and(|sender| std::ptr::eq(sender, peer));
            // A multihop socket has not checked the TTL.
            if !is_senders_own && sender.is_some_and(|sender| sender.config.multihop) {
                continue;
            }

            let change = peer.session.borrow_mut().receive(&packet, Instant::now());
            if let Some(change) = change {
                client.on_change(&peer.neighbor.name, change);
            }
            if !is_senders_own {
                peer.wake.notify_one();
            }
        }
    }

    async fn drive(&self, peer: &Peer, client: &impl Client) {
        let inherited = peer.inherited.take().and_then(|idle| idle.register().ok());
        let mut channel = inherited.map(|channel| peer.keep(channel));
        let mut unprotected_since = None;
        loop {
            // Reading comes before the timers: after a stall of ours, the router's packets may be
            // waiting.
            let now = Instant::now();
            if let Some(channel) = &channel {
                self.receive(&channel.receiver, Some(peer), client);
            }
            let change = peer.session.borrow_mut().handle_timeout(now);
            if let Some(change) = change {
                client.on_change(&peer.neighbor.name, change);
            }

            let local = client.local_address(&peer.neighbor.name);
            while let Some(packet) = { peer.session.borrow_mut().poll_transmit(now) } {
                // A packet that cannot be sent is a packet lost, which is what BFD is there to
                // notice.
                if let Err(error) = self.send(peer, &packet, local, &mut channel) {
                    tracing::debug!(neighbor = &*peer.neighbor.name, %error, "cannot send BFD");
                }
            }
            if self.stopping.get() {
                return;
            }

            let status = peer.session.borrow().status();
            let is_unprotected = local.is_some() && status.state != State::Up;
            unprotected_since = is_unprotected.then(|| unprotected_since.unwrap_or(now));
            peer.publish(status, unprotected_since.map(|since| now - since), client);

            let next_look = now + Duration::from_secs(1);
            let deadline = peer
                .session
                .borrow()
                .poll_timeout()
                .map_or(next_look, |at| at.min(next_look));
            tokio::select! {
                () = readable(channel.as_deref()) => yield_now().await,
                () = peer.wake.notified() => {}
                () = tokio::time::sleep_until(deadline.into()) => {}
            }
        }
    }

    /// Sends a packet. Until the session is up, its sockets follow the address that it should be
    /// on.
    fn send(
        &self,
        peer: &Peer,
        packet: &Packet,
        local: Option<IpAddr>,
        channel: &mut Option<Arc<Channel>>,
    ) -> io::Result<()> {
        if packet.state != State::Up || channel.is_none() {
            let Neighbor {
                address, source, ..
            } = &peer.neighbor;
            let mut endpoints = self
                .network
                .read(|network| network.endpoints(address, peer.config.port, source.or(local)))?;
            if endpoints.local.ip().is_unspecified() {
                endpoints.local = socket::default_source(endpoints.remote)?;
            }
            if channel
                .as_ref()
                .is_none_or(|channel| channel.endpoints != endpoints)
            {
                *channel = Some(peer.keep(Channel::open(endpoints, peer.config.multihop)?));
            }
        }
        if let Some(channel) = channel {
            channel.send(&packet.encode())?;
        }
        Ok(())
    }
}

impl Peer {
    fn keep(&self, channel: Channel) -> Arc<Channel> {
        let channel = Arc::new(channel);
        self.channel.replace(Arc::downgrade(&channel));
        channel
    }
    fn publish(&self, mut status: Status, unprotected_for: Option<Duration>, client: &impl Client) {
        if unprotected_for.is_some_and(|time| time >= hint::HINT_DELAY) {
            let inputs = HintInputs {
                is_internal: self.neighbor.is_internal(),
                router_authenticates: self.router_authenticates.get(),
            };
            let cause = hint::likely_cause(&status, &self.config, &inputs);
            status.hint = Some(cause);
            if self.status.borrow().hint != status.hint {
                client.on_change(&self.neighbor.name, Change::NotComingUp(cause));
            }
        }
        self.status
            .send_if_modified(|known| std::mem::replace(known, status) != status);
    }
}

async fn readable(channel: Option<&Channel>) {
    match channel {
        Some(channel) => channel.receiver.readable().await,
        None => pending().await,
    }
}
