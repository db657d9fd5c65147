//! The speaker's part in a take-over: its sessions, and the sockets that go with them.

use std::{
    collections::BTreeMap,
    net::UdpSocket,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    SavedSession, Speaker, State,
    network::{Channel, IdleChannel},
};
use crate::{config::Name, host::Endpoints, routing::NeighborChange};

#[derive(Serialize, Deserialize)]
pub struct SavedPeer {
    session: SavedSession,
    /// The addresses of the session's sockets, if it has any.
    endpoints: Option<Endpoints>,
}

pub type SavedPeers = BTreeMap<Name, SavedPeer>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Sender,
    Receiver,
}

pub struct OpenChannel {
    pub neighbor: Name,
    channel: Arc<Channel>,
}

impl OpenChannel {
    pub fn sockets(&self) -> [(Direction, BorrowedFd<'_>); 2] {
        [
            (Direction::Sender, self.channel.sender.as_fd()),
            (Direction::Receiver, self.channel.receiver.0.as_fd()),
        ]
    }
}

impl Speaker {
    /// How long the sessions may stand still: half of what the most impatient router would bear.
    pub fn max_pause(&self) -> Option<Duration> {
        let pauses = self.peers.values().filter_map(|peer| {
            let status = peer.session.borrow().status();
            let spare_packets = u32::from(peer.config.multiplier - 1);
            (status.state == State::Up).then(|| status.transmit_interval * spare_packets / 2)
        });
        pauses.min()
    }

    pub fn save(&self) -> (SavedPeers, Vec<OpenChannel>) {
        let mut saved = SavedPeers::new();
        let mut channels = Vec::new();
        for (name, peer) in &self.peers {
            let channel = peer.channel.borrow().upgrade();
            let endpoints = channel.as_ref().map(|channel| channel.endpoints);
            let session = SavedSession::of(&peer.session.borrow());
            saved.insert(name.clone(), SavedPeer { session, endpoints });
            if let Some(channel) = channel {
                channels.push(OpenChannel {
                    neighbor: name.clone(),
                    channel,
                });
            }
        }
        (saved, channels)
    }

    /// Takes over a predecessor's sessions. Call it before `run`. `socket` gives a socket by the
    /// neighbor's name in the old file.
    pub fn adopt(
        &mut self,
        saved: &SavedPeers,
        changes: &[NeighborChange],
        mut socket: impl FnMut(&Name, Direction) -> Option<OwnedFd>,
    ) {
        for change in changes {
            let Some(before) = change.before() else {
                continue;
            };
            let Some((saved, old_config)) = saved.get(&before.name).zip(before.bfd) else {
                continue;
            };
            let mut take = |direction| socket(&before.name, direction).map(UdpSocket::from);
            let channel = saved.endpoints.and_then(|endpoints| {
                Some(IdleChannel {
                    endpoints,
                    sender: take(Direction::Sender)?,
                    receiver: take(Direction::Receiver)?,
                })
            });

            if change.keeps_bfd()
                && let Some(peer) = self.peers.get(change.name())
            {
                let session = saved.session.restore(peer.config);
                peer.status.send_replace(session.status());
                peer.session.replace(session);
                peer.inherited.set(channel);
            } else if let Some(channel) = channel {
                // So that the router does not take the silence for a failure.
                let mut session = saved.session.restore(old_config);
                session.stop();
                while let Some(packet) = session.poll_transmit(Instant::now()) {
                    channel
                        .sender
                        .send_to(&packet.encode(), channel.endpoints.remote)
                        .ok();
                }
            }
        }

        let discriminators = self
            .peers
            .iter()
            .map(|(name, peer)| (peer.session.borrow().discriminator.get(), name.clone()));
        self.by_discriminator = discriminators.collect();
    }
}
