//! The routing thread: BGP and BFD, and nothing that could hold them up.

use std::{collections::BTreeMap, net::TcpListener, rc::Rc, sync::Arc};

use anyhow::Result;
use tokio::{sync::oneshot, task::LocalSet};

use super::resources::Resources;
use crate::{
    config::{Config, Name, Neighbor},
    host::{
        SharedNetwork,
        threads::{self, Worker},
    },
    routing::{
        bfd,
        bgp::{self, Failure, Routes},
    },
    status::{Events, NeighborFeed, StatusStore},
};

/// The speakers, before they run. Until they do, no router has heard of this node.
pub struct RoutingThread {
    bgp: bgp::Speaker,
    bgp_listeners: Vec<TcpListener>,
    bfd: bfd::Speaker,
    bfd_listeners: bfd::Listeners,
}

impl RoutingThread {
    pub fn new(
        config: &Config,
        resources: &Resources,
        network: &SharedNetwork,
        events: Arc<Events>,
    ) -> Result<Self> {
        let on_change = Box::new(move |neighbor: &Neighbor, failure: Option<&Failure>| {
            report_bgp(&events, neighbor, failure);
        });
        Ok(Self {
            bgp: bgp::Speaker::new(config.router, &config.bgp, network.clone(), on_change),
            bgp_listeners: resources
                .bgp
                .iter()
                .map(TcpListener::try_clone)
                .collect::<Result<_, _>>()?,
            bfd: bfd::Speaker::new(&config.bgp.neighbors, network.clone()),
            bfd_listeners: resources.bfd.try_clone()?,
        })
    }

    pub fn feeds(&self) -> BTreeMap<Name, NeighborFeed> {
        let feeds = self.bgp.statuses().map(|(neighbor, bgp)| {
            let feed = NeighborFeed {
                neighbor: neighbor.clone(),
                bgp,
                bfd: self.bfd.status(&neighbor.name),
            };
            (neighbor.name.clone(), feed)
        });
        feeds.collect()
    }

    /// When it is stopped, it says goodbye to every router.
    pub fn spawn(self, routes: Arc<Routes>, store: Arc<StatusStore>) -> Result<Worker> {
        Worker::spawn("felis-routing", move |stop| {
            threads::wake_promptly();
            LocalSet::new().block_on(&threads::runtime()?, self.run(&routes, &store, stop))
        })
    }

    async fn run(
        self,
        routes: &Routes,
        store: &StatusStore,
        stop: oneshot::Receiver<()>,
    ) -> Result<()> {
        let Self {
            bgp,
            bgp_listeners,
            mut bfd,
            bfd_listeners,
        } = self;
        let bgp = Rc::new(bgp);
        let bgp_listeners = bgp_listeners
            .into_iter()
            .map(tokio::net::TcpListener::from_std)
            .collect::<Result<_, _>>()?;
        let on_bfd_change = |neighbor: &Name, change| {
            report_bfd(&store.events, neighbor, change);
            if let bfd::Change::Failed(_) = change {
                bgp.bfd_down(neighbor);
            }
        };

        let heartbeats = &store.heartbeats;
        let lessors = [&heartbeats.engine, &heartbeats.probes];
        tokio::select! {
            () = bgp.clone().run(bgp_listeners, routes, &lessors, stop) => {}
            result = bfd.run(bfd_listeners, on_bfd_change) => result?,
            () = heartbeats.routing.keep_beating() => {}
        }
        bfd.stop();
        Ok(())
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
    events.record("neighbor", Some(neighbor.name.clone()), message);
}

fn report_bfd(events: &Events, neighbor: &Name, change: bfd::Change) {
    let message = match change {
        bfd::Change::Up => "BFD up".into(),
        bfd::Change::Failed(reason) => format!("BFD down: {reason}"),
        bfd::Change::Disabled => "BFD switched off by the router".into(),
    };
    tracing::info!(neighbor = &**neighbor, "{message}");
    events.record("neighbor", Some(neighbor.clone()), message);
}
