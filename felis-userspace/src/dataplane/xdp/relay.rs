//! The daemon's handle on the part of the filter that relays connections.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};
use felis_ebpf::{
    encap::{Echo, REVISION},
    ip::RawAddress,
    site::{NodeSet, SEARCH_TIME, Site},
    word::Word,
};
use serde::{Deserialize, Serialize};

use super::{
    relay_maps::{OuterMaps, RelayMaps},
    root::SharedWords,
};
use crate::clock::Moment;

#[derive(Clone)]
pub struct RelayOptions {
    /// The site's nodes. A node's number is its position here.
    pub nodes: Vec<IpAddr>,
    pub port: u16,
    pub keys: Vec<[u64; 2]>,
}

pub struct Relay {
    root: Arc<SharedWords>,
    nodes: Vec<IpAddr>,
    pub maps: RelayMaps,
}

/// What the filter has seen of one node.
#[derive(Clone, Copy, Default)]
pub struct EchoRecord {
    /// When the node last answered an echo. Only a change of it matters.
    pub confirmed_at: u64,
    pub auth_failures: u64,
    /// The largest echo that has returned since the last look.
    pub largest_echo: u64,
    /// Whether the node's filter has our revision of the protocol, or a later one.
    pub is_current: bool,
    /// For each uplink, when the last echo that has been answered left by it.
    pub uplinks: [u64; Echo::UPLINKS],
}

/// Whom the filter may ask.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LiveNodes {
    pub own: Option<IpAddr>,
    pub live: Vec<IpAddr>,
    /// The largest packet that reaches them all.
    pub mtu: u64,
    pub is_settled: bool,
    /// The live nodes that have our revision of the protocol.
    #[serde(default)]
    pub current: Vec<IpAddr>,
    /// Whether a node that is not live may still hold connections.
    #[serde(default)]
    pub has_silent_node: bool,
}

/// The relay, as a successor is handed it.
#[derive(Serialize, Deserialize)]
pub struct SavedRelay {
    live_nodes: LiveNodes,
    /// The nodes by number, each with its path.
    nodes: Vec<(IpAddr, u64)>,
    /// The salt of the flow table. `None` if the predecessor has no such table.
    pub salt: Option<u64>,
}

impl Relay {
    pub(super) fn new(
        options: RelayOptions,
        root: &MapData,
        numbers: Map,
        maps: OuterMaps,
    ) -> Result<Self> {
        let RelayOptions { nodes, port, keys } = options;
        let root = Arc::new(SharedWords::map(root)?);
        let site = root.site();
        site.is_ipv6.set(nodes.iter().any(IpAddr::is_ipv6).into());
        site.port.set(port.into());
        site.salt.set(RandomState::new().hash_one(0) | 1);
        for (place, key) in site.keys.iter().zip(keys.iter().cycle()) {
            place.set(*key);
        }

        let mut numbers = HashMap::<_, RawAddress, u64>::try_from(numbers)?;
        for (number, (node, address)) in (0..).zip(site.nodes.iter().zip(&nodes)) {
            let address = RawAddress::from(*address);
            node.address.set_address(address);
            numbers.insert(address, number, 0)?;
        }

        let relay = Self {
            maps: RelayMaps::new(root.clone(), maps),
            root,
            nodes,
        };
        relay.set_clock(Instant::now());
        relay.set_live_nodes(&LiveNodes::default());
        Ok(relay)
    }

    pub fn site(&self) -> &Site {
        self.root.site()
    }

    /// Tells the filter the time, by which its entries expire and its budget grows.
    pub fn set_clock(&self, now: Instant) {
        self.site().clock.set(Moment::from(now).nanoseconds());
    }

    pub fn address_of(&self, number: u64) -> Option<IpAddr> {
        self.nodes.get(usize::try_from(number).ok()?).copied()
    }

    /// The nodes in a set, each with its number.
    pub fn nodes_in(&self, set: NodeSet) -> impl Iterator<Item = (u64, IpAddr)> {
        (0..)
            .zip(self.nodes.iter().copied())
            .filter(move |(number, _)| set.contains(*number))
    }

    fn set_of(&self, nodes: &[IpAddr]) -> NodeSet {
        let numbers = nodes.iter().filter_map(|node| self.number_of(*node));
        NodeSet(numbers.fold(0, |set, number| set | 1 << number))
    }

    pub fn number_of(&self, address: IpAddr) -> Option<usize> {
        self.nodes.iter().position(|node| *node == address)
    }

    pub fn take_evidence(&self, address: IpAddr) -> Option<EchoRecord> {
        let node = &self.site().nodes[self.number_of(address)?];
        let evidence = EchoRecord {
            confirmed_at: node.confirmed_at.get(),
            auth_failures: node.auth_failures.get(),
            largest_echo: node.largest_echo.get(),
            is_current: node.revision.get() >= REVISION.into(),
            uplinks: node.uplinks.each_ref().map(Word::get),
        };
        node.largest_echo.set(0);
        Some(evidence)
    }

    /// An interface that has, since the last call, brought a frame whose headers were not all in
    /// its first buffer. Such a frame cannot be relayed.
    pub fn take_splitting_interface(&self) -> Option<u32> {
        let word = &self.site().splitting_interface;
        let index = word.get();
        if index == 0 {
            return None;
        }
        word.set(0);
        index.try_into().ok()
    }

    pub fn set_live_nodes(&self, live_nodes: &LiveNodes) {
        let site = self.site();
        site.own
            .set_address(live_nodes.own.map(RawAddress::from).unwrap_or_default());
        site.mtu.set(live_nodes.mtu);

        // In this order, no search misses a node and finds no doubt about it.
        if live_nodes.has_silent_node {
            site.has_silent_node.set(1);
        }
        let live = self.set_of(&live_nodes.live).0;
        let current = live & self.set_of(&live_nodes.current).0;
        if live & !site.live.get() != 0 || current & !site.nodes_to_ask(true).0 != 0 {
            site.stale_searches_end.set(site.clock.get() + SEARCH_TIME);
        }
        site.outdated.set(live & !current);
        site.live.set(live);
        site.has_silent_node.set(live_nodes.has_silent_node.into());

        site.is_settled.set(live_nodes.is_settled.into());
        if live_nodes.is_settled {
            site.grace_ends.set(0);
        }
    }

    pub fn live_nodes(&self) -> LiveNodes {
        let site = self.site();
        let is_own = |address: &IpAddr| RawAddress::from(*address) == site.own.address();
        let addresses = |set| self.nodes_in(set).map(|(_, address)| address).collect();
        LiveNodes {
            own: self.nodes.iter().copied().find(is_own),
            live: addresses(site.nodes_to_ask(false)),
            current: addresses(site.nodes_to_ask(true)),
            has_silent_node: site.has_silent_node.is_set(),
            mtu: site.mtu.get(),
            is_settled: site.is_settled.is_set(),
        }
    }

    pub fn save(&self) -> SavedRelay {
        let nodes = self.nodes.iter().zip(&self.site().nodes);
        SavedRelay {
            live_nodes: self.live_nodes(),
            salt: Some(self.site().salt.get()),
            nodes: nodes
                .map(|(address, node)| (*address, node.path.get()))
                .collect(),
        }
    }

    /// Takes over a predecessor's view of the nodes. Call it before this filter is on any link.
    pub fn restore(&self, saved: &SavedRelay) {
        self.set_clock(Instant::now());
        for (address, path) in &saved.nodes {
            if let Some(number) = self.number_of(*address) {
                let node = &self.site().nodes[number];
                node.path.set(*path);
                if saved.live_nodes.current.contains(address) {
                    node.revision.set(REVISION.into());
                }
            }
        }
        if saved
            .live_nodes
            .own
            .is_some_and(|own| self.nodes.contains(&own))
        {
            self.set_live_nodes(&saved.live_nodes);
        }
    }
}
