//! `/api/v1/traffic`, made from the store.

use std::collections::HashMap;

use ipnet::IpNet;
use serde::Deserialize;

use super::{counters::VipCounters, store::StatusStore, view};
use crate::host::connections::{self, Connection};

#[derive(Debug, Default, Deserialize)]
pub struct Options {
    /// Whether to count the connections too, which takes long if there are millions.
    #[serde(default)]
    connections: bool,
}

pub fn sample(store: &StatusStore, options: &Options) -> view::TrafficSample {
    let connections = options.connections.then(|| connections(store)).flatten();
    let quic = options
        .connections
        .then(|| quic_connections(store))
        .flatten();
    let vips = store.inputs.vips.all();
    let reading = store.traffic();
    let uptime_seconds = store.started.elapsed().as_secs_f64();
    let unreadable = || {
        reading
            .is_none()
            .then(|| "the counters cannot be read".into())
    };
    let blind_spot = store.blind_spot().or_else(unreadable);

    let reading = reading.unwrap_or_default();
    let vips = vips.iter().map(|vip| {
        let prefixes = &vip.latest().prefixes;
        let count =
            |all: &HashMap<_, _>| prefixes.iter().filter_map(|prefix| all.get(prefix)).sum();
        view::VipTraffic {
            name: vip.name.clone(),
            prefixes: prefixes.to_vec(),
            state_name: vip.state,
            drained: Some(vip.drain.is_some()),
            traffic: reading.total(prefixes.iter()).into(),
            counters: VipCounters::of(&reading, prefixes),
            connections: connections.as_ref().map(count),
            quic_connections: if vip.latest().keeps_connections {
                quic.as_ref().map(count)
            } else {
                None
            },
        }
    });
    view::TrafficSample {
        uptime_seconds,
        counting: blind_spot.is_none(),
        blind_spot,
        vips: vips.collect(),
        site: store.site(),
    }
}

/// The TCP connections from other hosts, by prefix. `None` if the kernel does not tell.
fn connections(store: &StatusStore) -> Option<HashMap<IpNet, u64>> {
    let mut counts = HashMap::new();
    let network = &store.inputs.network;
    let is_vip = |address| network.read(|network| network.is_vip(address));
    let counted = connections::for_each(is_vip, |Connection { client, server }| {
        let (client, server) = (client.ip(), server.ip());
        network.read(|network| {
            let is_from_here = client == server || network.is_local(client);
            if !is_from_here && let Some(prefix) = network.vip_of(server) {
                *counts.entry(prefix).or_default() += 1;
            }
        });
    });
    counted.ok().map(|()| counts)
}

/// The QUIC connections, for each prefix that keeps them.
fn quic_connections(store: &StatusStore) -> Option<HashMap<IpNet, u64>> {
    let relay = store.inputs.filter.as_ref()?.relay.as_ref()?;
    Some(relay.maps.count_quic())
}
