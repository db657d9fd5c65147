//! Drives all the sessions from one task.

use std::{collections::BTreeMap, io, net::UdpSocket, num::NonZeroU32, task::Poll, time::Instant};

use anyhow::Result;
use tokio::{io::Interest, sync::watch};

use super::{
    network::{self, Datagram, Listener, Listeners},
    packet::{Packet, State},
    session::{Change, Session, Status},
};
use crate::{
    clock,
    config::{Name, Neighbor},
    host::SharedNetwork,
};

struct Peer {
    neighbor: Neighbor,
    port: u16,
    session: Session,
    /// Opened when first needed, since its address may come late.
    sender: Option<UdpSocket>,
    status: watch::Sender<Status>,
}

pub struct Speaker {
    peers: BTreeMap<Name, Peer>,
    network: SharedNetwork,
}

impl Speaker {
    pub fn new(neighbors: &[Neighbor], network: SharedNetwork) -> Self {
        // Unique, and hard to guess (RFC 5880, section 6.8.1).
        let mut discriminator = NonZeroU32::MIN.saturating_add(fastrand::u32(..1 << 31));
        let mut peers = BTreeMap::new();
        for neighbor in neighbors {
            let Some(bfd) = neighbor.bfd else { continue };
            discriminator = discriminator.saturating_add(1);
            let session = Session::new(bfd, discriminator);
            let peer = Peer {
                neighbor: neighbor.clone(),
                port: bfd.port,
                status: watch::Sender::new(session.status()),
                session,
                sender: None,
            };
            peers.insert(neighbor.name.clone(), peer);
        }
        Self { peers, network }
    }

    /// `None` for a neighbor without BFD.
    pub fn status(&self, neighbor: &str) -> Option<watch::Receiver<Status>> {
        self.peers.get(neighbor).map(|peer| peer.status.subscribe())
    }

    /// Runs until it is dropped.
    pub async fn run(
        &mut self,
        listeners: Listeners,
        on_change: impl Fn(&Name, Change),
    ) -> Result<()> {
        let listeners = listeners.register()?;
        loop {
            // Reading comes before the timers: after a stall of ours, the router's packets may be
            // waiting.
            for listener in &listeners {
                self.receive(listener, &on_change);
            }

            let now = Instant::now();
            for (name, peer) in &mut self.peers {
                if let Some(change) = peer.session.handle_timeout(now) {
                    on_change(name, change);
                }
                peer.transmit(&self.network, now);
            }

            let deadline = self
                .peers
                .values()
                .filter_map(|peer| peer.session.poll_timeout())
                .min();
            tokio::select! {
                () = readable(&listeners) => tokio::task::yield_now().await,
                () = clock::sleep_until(deadline) => {}
            }
        }
    }

    fn receive(&mut self, listener: &Listener, on_change: &impl Fn(&Name, Change)) {
        const MOST_AT_ONCE: usize = 512;
        let socket = &listener.socket;
        let mut buffer = [0; 256];
        for _ in 0..MOST_AT_ONCE {
            // Asks the kernel even if tokio has not heard of a packet yet. The second call only
            // clears readiness.
            let datagram = network::receive(socket, &mut buffer).or_else(|_| {
                socket.try_io(Interest::READABLE, || network::receive(socket, &mut buffer))
            });
            let Ok(datagram) = datagram else { return };

            let mut peers = self.peers.values_mut();
            if let Some(packet) = Packet::decode(&buffer[..datagram.length])
                && let Some(peer) =
                    peers.find(|peer| peer.has_sent(&datagram, listener.port, &self.network))
                && let Some(change) = peer.session.receive(&packet, Instant::now())
            {
                on_change(&peer.neighbor.name, change);
            }
        }
    }

    /// Tells every router that BFD ends on purpose.
    pub fn stop(&mut self) {
        for peer in self.peers.values_mut() {
            peer.session.stop();
            peer.transmit(&self.network, Instant::now());
        }
    }
}

async fn readable(listeners: &[Listener]) {
    std::future::poll_fn(|context| {
        let is_ready = listeners
            .iter()
            .any(|listener| listener.socket.poll_recv_ready(context).is_ready());
        if is_ready {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
}

impl Peer {
    fn has_sent(&self, datagram: &Datagram, port: u16, network: &SharedNetwork) -> bool {
        let address = &self.neighbor.address;
        // A single-hop packet has crossed no router (RFC 5881, section 5). Multihop ones start with
        // any TTL.
        address.ip == datagram.from.ip()
            && self.port == port
            && (datagram.ttl == u8::MAX || self.neighbor.multihop)
            && network.read(|network| network.is_same_host(address, datagram.from))
    }

    fn transmit(&mut self, network: &SharedNetwork, now: Instant) {
        while let Some(packet) = self.session.poll_transmit(now) {
            // A packet that cannot be sent is a packet lost, which is what BFD is there to notice.
            if let Err(error) = self.send(&packet, network) {
                tracing::debug!(neighbor = &*self.neighbor.name, %error, "cannot send a BFD packet");
                // Its address or its interface may be gone. A session that is up must keep its
                // port.
                if self.session.status().state != State::Up {
                    self.sender = None;
                }
            }
        }
        let status = self.session.status();
        self.status
            .send_if_modified(|known| std::mem::replace(known, status) != status);
    }

    fn send(&mut self, packet: &Packet, network: &SharedNetwork) -> io::Result<usize> {
        let Neighbor {
            address, source, ..
        } = &self.neighbor;
        let endpoints = network.read(|network| network.endpoints(address, self.port, *source))?;
        let sender = match &self.sender {
            Some(sender) => sender,
            None => self.sender.insert(network::sender(endpoints.local)?),
        };
        sender.send_to(&packet.encode(), endpoints.remote)
    }
}
