//! The routing thread: BGP and BFD, and nothing that could hold them up.

use std::{
    collections::BTreeMap,
    net::{IpAddr, TcpListener},
    rc::Rc,
    sync::Arc,
};

use anyhow::Result;
use tokio::{
    sync::{Notify, oneshot},
    task::LocalSet,
};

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

    pub fn defaults_changed(&self) -> Arc<Notify> {
        self.bgp.defaults_changed()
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
            bfd,
            bfd_listeners,
        } = self;
        let bgp = Rc::new(bgp);
        let bgp_listeners = bgp_listeners
            .into_iter()
            .map(tokio::net::TcpListener::from_std)
            .collect::<Result<_, _>>()?;
        let client = BfdClient {
            bgp: &bgp,
            events: &store.events,
        };
        let heartbeats = &store.heartbeats;
        let lessors = [&heartbeats.engine, &heartbeats.probes];
        // BFD ends after BGP has said goodbye.
        let bgp_runs = bgp.clone().run(bgp_listeners, routes, &lessors, stop);
        tokio::select! {
            result = bfd.run(bfd_listeners, &client, bgp_runs) => result,
            () = heartbeats.routing.keep_beating() => Ok(()),
        }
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
    events.record("neighbor", Some(neighbor.name.clone()), message);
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
    events.record("neighbor", Some(neighbor.clone()), message);
}
