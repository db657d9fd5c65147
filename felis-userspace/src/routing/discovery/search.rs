//! Runs all the searches, and reports what they find.

use std::time::Duration;

use futures_util::future::join_all;

use super::{gateway, link};
use crate::{
    config::{Locator, Neighbor},
    host::{DefaultRouteEvents, FoundRouter, Netlink, SharedNetwork},
};

/// Searches for ever. `on_found` is told, as a sentence, that a neighbor has a new address.
pub async fn follow(
    neighbors: &[Neighbor],
    netlink: &Netlink,
    mut events: DefaultRouteEvents,
    network: &SharedNetwork,
    on_found: impl Fn(&Neighbor, String),
) {
    let links = neighbors.iter().filter_map(|neighbor| {
        let Locator::Link(interface) = &neighbor.address else {
            return None;
        };
        let on_found = &on_found;
        Some(link::follow(interface, netlink, network, move |found| {
            publish(neighbor, found, network, on_found);
        }))
    });
    let gateways = async {
        if !neighbors.iter().any(is_gateway) {
            // Or the kernel would queue notifications that nobody reads.
            drop(events);
            return std::future::pending::<()>().await;
        }

        loop {
            locate_gateways(neighbors, netlink, network, &on_found).await;
            tokio::time::timeout(Duration::from_secs(10), events.changed())
                .await
                .ok();
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::join!(gateways, join_all(links));
}

fn is_gateway(neighbor: &Neighbor) -> bool {
    matches!(neighbor.address, Locator::Gateway(_))
}

/// Looks up each `gateway` neighbor once.
pub async fn locate_gateways(
    neighbors: &[Neighbor],
    netlink: &Netlink,
    network: &SharedNetwork,
    on_found: &impl Fn(&Neighbor, String),
) {
    for neighbor in neighbors.iter().filter(|neighbor| is_gateway(neighbor)) {
        let routes = netlink
            .default_routes()
            .await
            .map_err(|error| format!("{error:#}"));
        let found = network.read(|network| {
            match routes
                .and_then(|routes| gateway::find(neighbor.address.family(), &routes, network))
            {
                Ok(address) => FoundRouter {
                    address: Some(address),
                    problem: None,
                },
                // A route that goes for a moment should not end the session.
                Err(problem) => FoundRouter {
                    address: network.locate(&neighbor.address).cloned(),
                    problem: Some(problem),
                },
            }
        });
        publish(neighbor, found, network, on_found);
    }
}

fn publish(
    neighbor: &Neighbor,
    found: FoundRouter,
    network: &SharedNetwork,
    on_found: &impl Fn(&Neighbor, String),
) {
    let address = found.address.clone();
    if let Some(before) = network.set_router(&neighbor.address, found)
        && let Some(address) = address.filter(|address| before.address.as_ref() != Some(address))
    {
        on_found(neighbor, format!("the router is {address}"));
    }
}
