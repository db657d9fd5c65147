//! The moment at which everything changes hands, as the old daemon's routing thread sees it. It
//! blocks throughout, so no byte moves between the state that it sends and the outcome.

use std::{
    os::fd::AsFd,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;

use super::format::{Refusable, RoutingState};
use crate::{
    daemon::fd_name::{FdName, NamedFds},
    host::{Channel, descriptors::FdTransfer, systemd},
    lifecycle::{Lifecycle, Phase},
    routing::{
        bfd,
        bgp::{self, Rib},
    },
};

const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_millis(250);

pub struct Switch {
    pub(super) channel: Arc<Channel>,
    /// The descriptors to hand over, but for the sessions' sockets, which the routing thread adds.
    pub(super) fds: Arc<NamedFds>,
    pub(super) wanted: Arc<Rib>,
    pub(super) done: mpsc::Sender<Result<()>>,
}

impl Switch {
    /// Offers everything to the successor. If it takes the offer, the speakers must be dropped
    /// without sending anything more.
    pub fn attempt(self, bgp: &bgp::Speaker, bfd: &bfd::Speaker, lifecycle: &Lifecycle) {
        let outcome = self.offer_sockets(bgp, bfd).map(|are_taken| {
            if are_taken {
                if let Ok(successor) = self.channel.peer() {
                    systemd::pass_on_to(successor.pid().cast_unsigned());
                }
                lifecycle.enter(Phase::Replaced);
            }
        });
        self.done.send(outcome).ok();
    }

    /// Returns whether the successor has taken the descriptors.
    fn offer_sockets(&self, bgp: &bgp::Speaker, bfd: &bfd::Speaker) -> Result<bool> {
        let pause = bfd
            .max_pause()
            .unwrap_or(MAX_PAUSE)
            .clamp(MIN_PAUSE, MAX_PAUSE);
        let deadline = Instant::now() + pause;
        let (bgp, streams) = bgp.save(&self.wanted);
        let (bfd, channels) = bfd.save();

        let mut all: Vec<_> = self
            .fds
            .iter()
            .map(|(name, descriptor)| (name.clone(), descriptor.as_fd()))
            .collect();
        for open in &streams {
            all.push((
                FdName::BgpConnection(open.neighbor.clone(), open.side),
                open.stream.as_fd(),
            ));
        }
        for open in &channels {
            for (direction, socket) in open.sockets() {
                all.push((FdName::BfdSocket(open.neighbor.clone(), direction), socket));
            }
        }
        let (names, descriptors): (Vec<_>, Vec<_>) = all.into_iter().unzip();

        let transfer = FdTransfer::offer(&descriptors)?;
        let state = RoutingState {
            bgp,
            bfd,
            fds: names,
        };
        self.channel
            .send(&Refusable::Ok(state), &[transfer.as_fd()])?;
        // Whatever the successor says or fails to say, the transfer decides.
        self.channel.wait(deadline);
        Ok(!transfer.revoke())
    }
}
