//! The routing thread: BGP and BFD, and nothing that could hold them up.

use std::{net::IpAddr, rc::Rc, sync::Arc};

use anyhow::Result;
use futures_util::future::join_all;
use tokio::{net::TcpListener, sync::mpsc, task::LocalSet};

use super::{
    fd_name::{FdName, NamedFds},
    shared::Daemon,
    take_over::Switch,
};
use crate::{
    config::{Config, Name, Neighbor},
    engine::Command,
    host::{
        SharedNetwork,
        threads::{self, ReservedThread, StopSignal, Worker},
    },
    reconcile::EngineRequest,
    routing::{
        NeighborChange, Neighbors, bfd,
        bgp::{self, ClosingConnection, Failure},
    },
    status::{Events, view::EventKind},
};

/// The speakers, before they run. Until they do, no router has heard of this node.
pub struct RoutingThread {
    thread: ReservedThread,
    pub bgp: bgp::Speaker,
    bfd: bfd::Speaker,
}

impl RoutingThread {
    pub fn new(config: &Config, network: &SharedNetwork, events: Arc<Events>) -> Result<Self> {
        let on_change = Box::new(move |neighbor: &Neighbor, failure: Option<&Failure>| {
            report_bgp(&events, neighbor, failure);
        });
        Ok(Self {
            thread: ReservedThread::new("felis-routing")?,
            bgp: bgp::Speaker::new(config.router, &config.bgp, network.clone(), on_change),
            bfd: bfd::Speaker::new(&config.bgp.neighbors, network.clone()),
        })
    }

    /// Takes a predecessor's sockets, once BGP's sessions are restored.
    pub fn adopt(
        &mut self,
        changes: &[NeighborChange],
        closing: Vec<ClosingConnection>,
        bfd: &bfd::SavedPeers,
        fds: &mut NamedFds,
    ) {
        self.bfd.adopt(bfd, changes, |name, direction| {
            fds.remove(&FdName::BfdSocket(name.clone(), direction))
        });
        for name in changes.iter().map(NeighborChange::name) {
            let is_up = self
                .bfd
                .status(name)
                .is_some_and(|status| status.borrow().state == bfd::State::Up);
            self.bgp.set_bfd_up(name, is_up);
        }
        self.bgp.adopt(changes, closing, |name, side| {
            fds.remove(&FdName::BgpConnection(name.clone(), side))
        });
    }

    pub fn neighbors(&self) -> Neighbors {
        Neighbors::of(&self.bgp, &self.bfd)
    }

    /// Starts the speakers. When the worker is stopped, it closes every session in order. Each
    /// `Switch` that is sent to it is given the speakers while they stand still.
    pub fn start(self, daemon: Arc<Daemon>) -> (Worker, mpsc::UnboundedSender<Switch>) {
        let (sender, switches) = mpsc::unbounded_channel();
        let worker = self.thread.run_async(async move |stop| {
            threads::request_short_slices();
            LocalSet::new()
                .run_until(run(&daemon, Rc::new(self.bgp), &self.bfd, switches, stop))
                .await;
        });
        (worker, sender)
    }
}

async fn run(
    daemon: &Daemon,
    bgp: Rc<bgp::Speaker>,
    bfd: &bfd::Speaker,
    mut switches: mpsc::UnboundedReceiver<Switch>,
    stop: StopSignal,
) {
    let lifecycle = &daemon.node.lifecycle;
    let client = BfdClient {
        bgp: &bgp,
        events: &daemon.status.events,
    };
    let listen = async |name: FdName| match name {
        FdName::BgpListener(_) => {
            let listener = daemon
                .listener(&name, |fd| TcpListener::from_std(fd.into()))
                .await;
            bgp.clone().accept(listener).await;
        }
        FdName::BfdListener(_) => {
            let listener = daemon.listener(&name, |fd| bfd.register(fd.into())).await;
            bfd.listen(&listener, &client).await;
        }
        _ => {}
    };
    let listening = join_all(daemon.fd_names(|_| true).into_iter().map(listen));
    let until_replaced = async {
        while !lifecycle.is_replaced() {
            match switches.recv().await {
                Some(switch) => switch.attempt(&bgp, bfd, lifecycle),
                None => std::future::pending().await,
            }
        }
    };
    let following = bgp.follow_sessions(|has_session| {
        let command = Command::HasSession(has_session);
        daemon.node.engine.send(EngineRequest::Command(command));
    });
    let watched = [&lifecycle.heartbeats.engine, &lifecycle.heartbeats.probes];
    let bgp_runs = bgp.clone().run(&daemon.routes, &watched, stop);
    tokio::select! {
    () = until_replaced => {}
    // BFD ends after BGP has closed its sessions.
    () = bfd.run(&client, bgp_runs) => {}
    _ = async { tokio::join!(listening, following, lifecycle.heartbeats.routing.keep_beating()) } => {}
    }
}

struct BfdClient<'a> {
    bgp: &'a bgp::Speaker,
    events: &'a Events,
}

impl bfd::Client for BfdClient<'_> {
    fn local_address(&self, neighbor: &Name) -> Option<IpAddr> {
        self.bgp.local_address(neighbor)
    }

    fn on_change(&self, neighbor: &Name, change: bfd::Change) {
        report_bfd(self.events, neighbor, change);
        self.bgp.set_bfd_up(neighbor, change == bfd::Change::Up);
        if let bfd::Change::Failed(_) = change {
            self.bgp.bfd_down(neighbor);
        }
    }
}

fn report_bgp(events: &Events, neighbor: &Neighbor, failure: Option<&Failure>) {
    let name = &*neighbor.name;
    let message = if let Some(failure) = failure {
        tracing::warn!(
            neighbor = name,
            reason = failure.to_string(),
            "BGP session down"
        );
        format!("BGP down: {failure}")
    } else {
        tracing::info!(neighbor = name, address = %neighbor.address, "BGP session established");
        "BGP established".into()
    };
    events.record(EventKind::Neighbor, Some(neighbor.name.clone()), message);
}

fn report_bfd(events: &Events, neighbor: &Name, change: bfd::Change) {
    let message = match change {
        bfd::Change::Up => "BFD up".into(),
        bfd::Change::Failed(reason) => format!("BFD down: {reason}"),
        bfd::Change::Disabled => "BFD switched off by the router".into(),
        bfd::Change::NotComingUp(cause) => format!("BGP is up and BFD is not: {cause}"),
    };
    if change == bfd::Change::Up {
        tracing::info!(neighbor = &**neighbor, "{message}");
    } else {
        tracing::warn!(neighbor = &**neighbor, "{message}");
    }
    events.record(EventKind::Neighbor, Some(neighbor.clone()), message);
}
