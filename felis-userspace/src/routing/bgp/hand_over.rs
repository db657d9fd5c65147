//! The speaker's part in a take-over: its sessions, and the sockets that go with them.

use std::{collections::BTreeMap, os::fd::OwnedFd, sync::Arc, time::Instant};

use anyhow::Result;
use tokio::net::TcpStream;

use super::{ClosingConnection, Rib, SavedSessions, Session, Side, Speaker};
use crate::{
    config::{Bgp, Name},
    routing::NeighborChange,
};

pub struct OpenStream {
    pub neighbor: Name,
    pub side: Side,
    pub stream: Arc<TcpStream>,
}

impl Speaker {
    pub fn save(&self, wanted: &Rib) -> (SavedSessions, Vec<OpenStream>) {
        let mut streams = Vec::new();
        for (name, peer) in &self.peers {
            for side in Side::BOTH {
                if let Some(stream) = peer.streams.borrow()[side as usize].upgrade() {
                    streams.push(OpenStream {
                        neighbor: name.clone(),
                        side,
                        stream,
                    });
                }
            }
        }
        let sessions: Vec<_> = self
            .peers
            .values()
            .map(|peer| peer.session.borrow())
            .collect();
        (
            SavedSessions::of(sessions.iter().map(|session| &**session), wanted),
            streams,
        )
    }

    /// Restores a predecessor's sessions, in place of any that an earlier call has restored. Call
    /// it before `run`.
    pub fn restore(
        &self,
        saved: &SavedSessions,
        bgp: &Bgp,
        changes: &[NeighborChange],
        wanted: &Rib,
    ) -> Result<Vec<ClosingConnection>> {
        let now = Instant::now();
        let mut sessions = BTreeMap::new();
        for neighbor in &bgp.neighbors {
            let session = Session::new(
                &self.state.router,
                bgp,
                neighbor.clone(),
                fastrand::u64(..),
                now,
            );
            sessions.insert(neighbor.name.clone(), session);
        }
        let closing = saved.restore(&mut sessions, changes, wanted, now)?;

        for (peer, session) in self.peers.values().zip(sessions.into_values()) {
            peer.session.replace(session);
        }
        self.state.rib.replace(Arc::new(wanted.clone()));
        Ok(closing)
    }

    /// Gives the restored sessions their sockets. `socket` gives a connection by the neighbor's
    /// name in the old file.
    pub fn adopt(
        &self,
        changes: &[NeighborChange],
        closing: Vec<ClosingConnection>,
        mut socket: impl FnMut(&Name, Side) -> Option<OwnedFd>,
    ) {
        let closing = closing.into_iter().filter_map(|closing| {
            Some((
                socket(&closing.neighbor, closing.side)?.into(),
                closing.bytes,
            ))
        });
        self.closing.set(closing.collect());

        for change in changes {
            let Some((before, peer)) = change.before().zip(self.peers.get(change.name())) else {
                continue;
            };
            let session = peer.session.borrow();
            peer.inherited.set(Side::BOTH.map(|side| {
                session.connections[side as usize].as_ref()?;
                socket(&before.name, side).map(Into::into)
            }));
            peer.status.send_replace(session.status());
        }
    }
}
