//! The thread that finds routers and installs default routes, if the file asks for either. The
//! kernel may keep a change of routes waiting, so this is not for the routing thread.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::OptionFuture;
use tokio::sync::watch;

use super::shared::Daemon;
use crate::{
    config::{Bgp, Locator, Neighbor},
    engine::Command,
    host::{
        DefaultRouteEvents, Netlink, SharedNetwork,
        threads::{self, ReservedThread, Worker},
    },
    reconcile::EngineRequest,
    routing::{
        Neighbors, bgp,
        default_route::{DefaultStatus, Installer},
        discovery,
    },
    status::{Events, view::EventKind},
    text,
};

/// The thread, before it runs. Each job has netlink sockets of its own, so that one's long list
/// does not hold up the other.
pub struct PathsThread {
    thread: ReservedThread,
    discovery: (Vec<Neighbor>, Netlink, DefaultRouteEvents),
    installer: Option<(Installer, Netlink, DefaultRouteEvents)>,
}

impl PathsThread {
    /// Reserves the thread and opens its sockets. `None` if there is nothing for it to do.
    pub fn new(
        section: &Bgp,
        speaker: &bgp::Speaker,
        neighbors: &Neighbors,
        network: &SharedNetwork,
        statuses: watch::Sender<Vec<DefaultStatus>>,
    ) -> Result<Option<Self>> {
        let is_fixed = |neighbor: &Neighbor| matches!(neighbor.address, Locator::Address(_));
        if section.install_metric.is_none() && section.neighbors.iter().all(is_fixed) {
            return Ok(None);
        }

        let thread = ReservedThread::new("felis-paths")?;
        let runtime = thread.runtime.clone();
        let _sockets_belong_to = runtime.enter();
        let mut installer = None;
        if let Some(metric) = section.install_metric {
            let feeds = neighbors.all().iter();
            let settings = Installer {
                metric,
                neighbors: feeds
                    .map(|feed| (feed.neighbor.clone(), feed.bgp.clone()))
                    .collect(),
                offers_changed: speaker.defaults_changed(),
                network: network.clone(),
                statuses,
            };
            installer = Some((settings, Netlink::open()?, DefaultRouteEvents::subscribe()?));
        }
        let discovery = (
            section.neighbors.clone(),
            Netlink::open()?,
            DefaultRouteEvents::subscribe()?,
        );
        Ok(Some(Self {
            thread,
            discovery,
            installer,
        }))
    }

    pub fn start(self, daemon: Arc<Daemon>) -> Worker {
        self.thread.run_async(async move |stop| {
            threads::request_short_slices();
            let (lifecycle, events) = (&daemon.node.lifecycle, &daemon.status.events);
            let installing = self
                .installer
                .map(async |(installer, netlink, route_events)| {
                    let on_change = |status: &_| report_default(events, status);
                    let on_missing = |families| {
                        let command = Command::MissingDefaultRoutes(families);
                        daemon.node.engine.send(EngineRequest::Command(command));
                    };
                    installer
                        .run(
                            &netlink,
                            route_events,
                            &lifecycle.faults,
                            on_change,
                            on_missing,
                        )
                        .await;
                });
            let (neighbors, netlink, route_events) = self.discovery;
            let work = async {
                tokio::join!(
                    OptionFuture::from(installing),
                    discovery::follow(
                        &neighbors,
                        &netlink,
                        route_events,
                        &daemon.node.network,
                        report_router(events)
                    ),
                    lifecycle.heartbeats.paths.keep_beating(),
                )
            };
            tokio::select! {
            biased;
            _ = stop => {}
            _ = work => {}
            }
        })
    }
}

pub fn report_router(events: &Events) -> impl Fn(&Neighbor, String) {
    |neighbor, message| {
        tracing::info!(neighbor = &*neighbor.name, "{message}");
        events.record(EventKind::Neighbor, Some(neighbor.name.clone()), message);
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
    events.record(EventKind::Route, None, message);
}
