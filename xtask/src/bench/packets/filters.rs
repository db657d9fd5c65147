//! felis's program, loaded as the daemon loads it.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use felis::{
    config,
    dataplane::xdp::{self, Filter, FilterPrefix, HostAddresses, LiveNodes, RelayOptions},
};
use felis_lab::Site;
use ipnet::IpNet;

/// What every prefix of a filter is like.
#[derive(Clone, Copy, Default)]
pub struct Setup<'a> {
    pub is_withdrawn: bool,
    /// The keys of the VIP's `filter`.
    pub filter: Option<&'a str>,
    /// Whether the VIPs keep connections, in a site of two nodes of which this is the first.
    pub keeps_connections: bool,
}

impl<'a> Setup<'a> {
    pub fn withdrawn() -> Self {
        Self {
            is_withdrawn: true,
            ..Self::default()
        }
    }

    pub fn filtered(keys: &'a str) -> Self {
        Self {
            filter: Some(keys),
            ..Self::default()
        }
    }

    pub fn keeping_connections(self) -> Self {
        Self {
            keeps_connections: true,
            ..self
        }
    }

    pub fn load(self, prefixes: impl IntoIterator<Item = impl Into<IpNet>>) -> Result<Filter> {
        let filter = match self.filter {
            Some(keys) => {
                let vip = Site::constant_vip("vip", "198.51.100.1");
                let file = format!("schema = 'v1'\n{}{vip}filter = {{ {keys} }}", Site::HEAD);
                let loaded = config::parse("felis.toml", file)?;
                loaded.config.vips["vip"].filter.clone()
            }
            None => None,
        };
        let wanted = prefixes.into_iter().map(|prefix| FilterPrefix {
            starts_closed: self.is_withdrawn,
            keeps_connections: self.keeps_connections,
            filter: filter.clone(),
            ..FilterPrefix::plain(prefix)
        });
        let wanted: Vec<_> = wanted.collect();

        let [own, other] = [1, 2].map(|host| IpAddr::from([203, 0, 113, host]));
        let mut filter = Filter::load(xdp::Options {
            max_prefixes: xdp::Options::default_max_prefixes(wanted.len(), 0),
            exempt: [].into(),
            debug: false,
            multi_buffer: true,
            is_successor: false,
            relay: self.keeps_connections.then(|| RelayOptions {
                nodes: vec![own, other],
                port: 59180,
                keys: vec![[1, 2]],
            }),
        })?;
        if self.keeps_connections {
            let relay = filter.relay.as_ref().context("no relay")?;
            relay.set_live_nodes(&LiveNodes {
                own: Some(own),
                live: vec![other],
                mtu: 1600,
                is_settled: true,
                current: vec![other],
                has_silent_node: false,
            });
            // Until then, the new node is a reason for doubt.
            relay.set_clock(Instant::now() + Duration::from_secs(2));
        }
        filter.install(&wanted, &HostAddresses::default())?;
        if let Some(flows) = filter.relay.as_ref().and_then(|relay| relay.maps.flows()) {
            flows.set_complete(true);
        }
        Ok(filter)
    }
}

/// How many packets it has counted, whatever became of them.
pub fn counted(filter: &Filter) -> Result<u64> {
    let reading = filter.meter.read()?;
    Ok(reading.sum(reading.prefixes()).all_packets())
}
