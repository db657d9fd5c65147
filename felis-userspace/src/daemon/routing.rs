//! The routing thread: BGP and BFD, and nothing that could hold them up.

use std::{net::TcpListener, rc::Rc, sync::Arc};

use anyhow::Result;
use tokio::{sync::oneshot, task::LocalSet};

use crate::{
    clock::Heartbeat,
    config::{Config, Neighbor},
    host,
    host::threads,
    routing::{
        bfd, bgp,
        bgp::{Failure, Routes},
    },
    status::{Events, NeighborFeed, StatusStore},
};

/// The speakers, bound and not yet running.
pub struct Routing {
    bgp: bgp::Speaker,
    bfd: bfd::Speaker,
    listeners: Vec<TcpListener>,
}

impl Routing {
    pub fn bind(
        config: &Config,
        network: &host::SharedNetwork,
        events: Arc<Events>,
    ) -> Result<Self> {
        let tell = move |neighbor: &Neighbor, failure: Option<&Failure>| {
            tell_of_bgp(&events, neighbor, failure)
        };
        Ok(Self {
            listeners: bgp::listen(&config.bgp)?,
            bgp: bgp::Speaker::new(config.router, &config.bgp, network.clone(), Box::new(tell)),
            bfd: bfd::Speaker::bind(&config.bgp.neighbors, network.clone())?,
        })
    }

    pub fn feeds(&self, neighbors: &[Neighbor]) -> Vec<NeighborFeed> {
        let feeds = neighbors
            .iter()
            .cloned()
            .zip(self.bgp.statuses())
            .enumerate();
        feeds
            .map(|(position, (neighbor, bgp))| NeighborFeed {
                neighbor,
                bgp,
                bfd: self.bfd.status(position),
            })
            .collect()
    }

    /// Runs on this thread until `stop`, and then says goodbye to every router.
    pub fn run(
        self,
        routes: &Routes,
        store: &StatusStore,
        stop: oneshot::Receiver<()>,
    ) -> Result<()> {
        let Self {
            bgp,
            mut bfd,
            listeners,
        } = self;
        let bgp = Rc::new(bgp);
        let on_change = |position: usize, change| {
            tell_of_bfd(&store.events, &store.neighbors[position].neighbor, change);
            if let bfd::Change::Failed(_) = change {
                bgp.bfd_down(position);
            }
        };
        let beat = async {
            let mut ticker = Heartbeat::ticker();
            loop {
                ticker.tick().await;
                store.heartbeats.routing.beat();
            }
        };
        threads::wake_promptly();
        LocalSet::new().block_on(&threads::runtime()?, async {
            let listeners = listeners
                .into_iter()
                .map(tokio::net::TcpListener::from_std)
                .collect::<Result<_, _>>()?;
            tokio::select! {
                () = bgp.clone().run(listeners, routes, &store.heartbeats.engine, stop) => {}
                result = bfd.run(on_change) => result?,
                () = beat => {}
            }
            bfd.stop();
            Ok(())
        })
    }
}

fn tell_of_bgp(events: &Events, neighbor: &Neighbor, failure: Option<&Failure>) {
    let name = &*neighbor.name;
    match failure {
        None => {
            tracing::info!(neighbor = name, address = %neighbor.address, "BGP session established")
        }
        Some(failure) => tracing::warn!(
            neighbor = name,
            reason = failure.to_string(),
            "BGP session down"
        ),
    }
    let message = failure.map_or_else(
        || "BGP established".into(),
        |failure| format!("BGP down: {failure}"),
    );
    events.record("neighbor", Some(neighbor.name.clone()), message);
}

fn tell_of_bfd(events: &Events, neighbor: &Neighbor, change: bfd::Change) {
    let message = match change {
        bfd::Change::Up => "BFD up".into(),
        bfd::Change::Failed(reason) => format!("BFD down: {reason}"),
        bfd::Change::Disabled => "BFD switched off by the router".into(),
    };
    tracing::info!(neighbor = &*neighbor.name, "{message}");
    events.record("neighbor", Some(neighbor.name.clone()), message);
}
