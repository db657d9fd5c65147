//! The thread that finds routers and installs default routes, if the file asks for either. The
//! kernel may keep a change of routes waiting, so this is not for the routing thread.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{Notify, watch};

use crate::{
    config::{Bgp, Locator, Neighbor},
    host::{
        Netlink,
        threads::{self, Worker},
    },
    routing::{
        default_route::{DefaultStatus, Installer},
        discovery,
    },
    status::{Events, StatusStore},
    text,
};

pub fn spawn(
    bgp: &Bgp,
    offers_changed: Arc<Notify>,
    statuses: watch::Sender<Vec<DefaultStatus>>,
    store: Arc<StatusStore>,
) -> Result<Option<Worker>> {
    let neighbors = bgp.neighbors.clone();
    let installer = bgp.install_metric.map(|metric| Installer {
        metric,
        neighbors: store
            .neighbors()
            .map(|feed| (feed.neighbor.clone(), feed.bgp.clone()))
            .collect(),
        offers_changed,
        network: store.network.clone(),
        statuses,
    });
    if installer.is_none()
        && neighbors
            .iter()
            .all(|neighbor| matches!(neighbor.address, Locator::Address(_)))
    {
        return Ok(None);
    }

    let worker = Worker::spawn("felis-paths", move |stop| {
        threads::wake_promptly();
        threads::runtime()?.block_on(async {
            let netlink = Netlink::open()?;
            let installing = async {
                let Some(installer) = &installer else { return std::future::pending().await };
                // A connection of its own, so that no other's list holds up a change.
                installer.run(&Netlink::open()?, |status| report_default(&store.events, status)).await
            };
            tokio::select! {
                biased;
                _ = stop => Ok(()),
                result = installing => result,
                result = discovery::follow(&neighbors, &netlink, &store.network, report_router(&store.events)) => result,
                () = store.heartbeats.paths.keep_beating() => Ok(()),
            }
        })
    });
    worker.map(Some)
}

pub fn report_router(events: &Events) -> impl Fn(&Neighbor, String) {
    |neighbor, message| {
        tracing::info!(neighbor = &*neighbor.name, "{message}");
        events.record("neighbor", Some(neighbor.name.clone()), message);
    }
}

fn report_default(events: &Events, status: &DefaultStatus) {
    let hops = status
        .next_hops
        .iter()
        .map(|hop| format!("{} on {}", hop.address, hop.interface));
    let message = match text::some_of(hops) {
        none if none.is_empty() => format!("no {} default route", status.family),
        hops => format!("{} default route via {hops}", status.family),
    };
    tracing::info!("{message}");
    events.record("route", None, message);
}
