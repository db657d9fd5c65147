//! Drives all the sessions from one task.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::UdpSocket,
    num::NonZeroU32,
    task::Poll,
    time::Instant,
};

use anyhow::Result;
use tokio::{io::Interest, sync::watch};

use super::{Change, Packet, Session, Status, network};
use crate::{clock, config::Neighbor, host};

struct Peer {
    /// In `bgp.neighbors`.
    position: usize,
    neighbor: Neighbor,
    port: u16,
    session: Session,
    /// Opened when first needed, since its address may come late.
    sender: Option<UdpSocket>,
    status: watch::Sender<Status>,
}

pub struct Speaker {
    peers: Vec<Peer>,
    /// By family and port.
    listeners: BTreeMap<(bool, u16), UdpSocket>,
    network: host::SharedNetwork,
}

impl Speaker {
    pub fn bind(neighbors: &[Neighbor], network: host::SharedNetwork) -> Result<Self> {
        let mut speaker = Self {
            peers: Vec::new(),
            listeners: BTreeMap::new(),
            network,
        };
        // Unique, and hard to guess (RFC 5880, section 6.8.1).
        let first = NonZeroU32::MIN.saturating_add(fastrand::u32(..1 << 31));
        for ((position, neighbor), offset) in neighbors.iter().enumerate().zip(0..) {
            let Some(bfd) = neighbor.bfd else { continue };
            if let Entry::Vacant(entry) = speaker
                .listeners
                .entry((neighbor.address.ip.is_ipv4(), bfd.port))
            {
                entry.insert(network::listen(neighbor.address.ip, bfd.port)?);
            }
            let session = Session::new(bfd, first.saturating_add(offset));
            let status = watch::Sender::new(session.status());
            speaker.peers.push(Peer {
                position,
                neighbor: neighbor.clone(),
                port: bfd.port,
                session,
                sender: None,
                status,
            });
        }
        Ok(speaker)
    }

    pub fn status(&self, position: usize) -> Option<watch::Receiver<Status>> {
        self.peers
            .iter()
            .find(|peer| peer.position == position)
            .map(|peer| peer.status.subscribe())
    }

    /// Runs until it is dropped. `on_change` is given the neighbor's position.
    pub async fn run(&mut self, on_change: impl Fn(usize, Change)) -> Result<()> {
        let mut listeners = Vec::new();
        for ((_, port), socket) in std::mem::take(&mut self.listeners) {
            listeners.push((port, tokio::net::UdpSocket::from_std(socket)?));
        }
        loop {
            // Reading comes before the timers: after a stall of ours, the router's packets may be waiting.
            for (port, socket) in &listeners {
                self.receive(*port, socket, &on_change);
            }
            let now = Instant::now();
            for peer in &mut self.peers {
                if let Some(change) = peer.session.handle_timeout(now) {
                    on_change(peer.position, change);
                }
                peer.transmit(&self.network, now);
            }
            let readable = std::future::poll_fn(|context| {
                let is_ready = listeners
                    .iter()
                    .any(|(_, socket)| socket.poll_recv_ready(context).is_ready());
                if is_ready {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            });
            tokio::select! {
                () = readable => tokio::task::yield_now().await,
                () = clock::sleep_until(self.peers.iter().filter_map(|peer| peer.session.poll_timeout()).min()) => {}
            }
        }
    }

    fn receive(
        &mut self,
        port: u16,
        socket: &tokio::net::UdpSocket,
        on_change: &impl Fn(usize, Change),
    ) {
        const MOST_AT_ONCE: usize = 512;
        let mut buffer = [0; 256];
        for _ in 0..MOST_AT_ONCE {
            // Asks the kernel even if tokio has not heard of a packet yet; the second call only clears readiness.
            let datagram = network::receive(socket, &mut buffer).or_else(|_| {
                socket.try_io(Interest::READABLE, || network::receive(socket, &mut buffer))
            });
            let Ok(datagram) = datagram else { return };
            let is_sender = |peer: &&mut Peer| {
                // A single-hop packet has crossed no router (RFC 5881, section 5). Multihop ones start with any TTL.
                (peer.neighbor.address.ip, peer.port) == (datagram.from.ip(), port)
                    && (datagram.ttl == u8::MAX || peer.neighbor.multihop)
                    && self
                        .network
                        .read(|network| network.is(&peer.neighbor.address, datagram.from))
            };
            if let (Some(peer), Some(packet)) = (
                self.peers.iter_mut().find(is_sender),
                Packet::decode(&buffer[..datagram.length]),
            ) && let Some(change) = peer.session.receive(&packet, Instant::now())
            {
                on_change(peer.position, change);
            }
        }
    }

    /// Tells every router that BFD ends on purpose.
    pub fn stop(&mut self) {
        for peer in &mut self.peers {
            peer.session.stop();
            peer.transmit(&self.network, Instant::now());
        }
    }
}

impl Peer {
    fn transmit(&mut self, network: &host::SharedNetwork, now: Instant) {
        while let Some(packet) = self.session.poll_transmit(now) {
            // A packet that cannot be sent is a packet lost, which is what BFD is there to notice.
            if let Err(error) = self.send(&packet, network) {
                tracing::debug!(neighbor = &*self.neighbor.name, %error, "cannot send a BFD packet");
                // Its address or its interface may be gone.
                self.sender
                    .take_if(|_| self.session.status().state != super::State::Up);
            }
        }
        let status = self.session.status();
        self.status
            .send_if_modified(|known| std::mem::replace(known, status) != status);
    }

    fn send(&mut self, packet: &Packet, network: &host::SharedNetwork) -> std::io::Result<usize> {
        let (remote, source) = network.read(|network| {
            network.path(&self.neighbor.address, self.port, self.neighbor.source)
        })?;
        let sender = match &self.sender {
            Some(sender) => sender,
            None => self.sender.insert(network::sender(source)?),
        };
        sender.send_to(&packet.encode(), remote)
    }
}
