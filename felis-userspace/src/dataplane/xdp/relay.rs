//! The daemon's handle on the part of the filter that relays connections.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Instant,
};

use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData};
use felis_ebpf::{
    encap::{Echo, REVISION},
    ip::RawAddress,
    site::{NODES, Node, NodeSet, SEARCH_TIME, Site},
    word::Word,
};
use serde::{Deserialize, Serialize};

use super::{
    relay_maps::{OuterMaps, RelayMaps},
    root::SharedWords,
};
use crate::{clock::Moment, sync::lock};

#[derive(Clone)]
pub struct RelayOptions {
    /// The nodes to begin with. Each one's number is its position here.
    pub nodes: Vec<IpAddr>,
    pub port: u16,
    pub keys: Vec<[u64; 2]>,
}

pub struct Relay {
    root: Arc<SharedWords>,
    /// The node that has each number. It keeps that for as long as it is in the site.
    nodes: Mutex<[Option<IpAddr>; NODES]>,
    numbers: Mutex<HashMap<MapData, RawAddress, u64>>,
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
        site.port.set(port.into());
        site.salt.set(RandomState::new().hash_one(0) | 1);
        for (place, key) in site.keys.iter().zip(keys.iter().cycle()) {
            place.set(*key);
        }

        let relay = Self {
            maps: RelayMaps::new(root.clone(), maps),
            root,
            nodes: Mutex::new([None; NODES]),
            numbers: Mutex::new(numbers.try_into()?),
        };
        relay.set_nodes(&nodes)?;
        relay.set_clock(Instant::now());
        relay.set_live_nodes(&LiveNodes::default());
        Ok(relay)
    }

    pub fn site(&self) -> &Site {
        self.root.site()
    }

    /// Makes these the site's nodes. The flow table may still name a number that has gone to another
    /// node, which then returns the packet, and the search begins again.
    pub fn set_nodes(&self, wanted: &[IpAddr]) -> Result<()> {
        let (site, mut numbers) = (self.site(), lock(&self.numbers));
        let mut nodes = lock(&self.nodes);
        for (number, place) in nodes.iter_mut().enumerate() {
            if let Some(gone) = place.filter(|node| !wanted.contains(node)) {
                site.live.set(site.live.get() & !(1 << number));
                numbers.remove(&gone.into())?;
                *place = None;
            }
        }
        site.is_ipv6.set(wanted.iter().any(IpAddr::is_ipv6).into());
        for &address in wanted {
            if !nodes.contains(&Some(address)) {
                let number = nodes.iter().position(Option::is_none);
                let number = number.context("past the limit of 64 nodes in a site")?;
                reset(&site.nodes[number], address);
                numbers.insert(RawAddress::from(address), number as u64, 0)?;
                nodes[number] = Some(address);
            }
        }
        Ok(())
    }

    /// Tells the filter the time, by which its entries expire and its budget grows.
    pub fn set_clock(&self, now: Instant) {
        self.site().clock.set(Moment::from(now).nanoseconds());
    }

    pub fn address_of(&self, number: u64) -> Option<IpAddr> {
        *lock(&self.nodes).get(usize::try_from(number).ok()?)?
    }

    /// The nodes in a set, each with its number.
    pub fn nodes_in(&self, set: NodeSet) -> impl Iterator<Item = (u64, IpAddr)> {
        let nodes = (0..).zip(*lock(&self.nodes));
        nodes.filter_map(move |(number, node)| set.contains(number).then_some((number, node?)))
    }

    fn set_of(&self, nodes: &[IpAddr]) -> NodeSet {
        let numbers = nodes.iter().filter_map(|node| self.number_of(*node));
        NodeSet(numbers.fold(0, |set, number| set | 1 << number))
    }

    pub fn number_of(&self, address: IpAddr) -> Option<usize> {
        lock(&self.nodes)
            .iter()
            .position(|node| *node == Some(address))
    }

    pub fn take_echo_record(&self, address: IpAddr) -> Option<EchoRecord> {
        let node = &self.site().nodes[self.number_of(address)?];
        let record = EchoRecord {
            confirmed_at: node.confirmed_at.get(),
            auth_failures: node.auth_failures.get(),
            largest_echo: node.largest_echo.get(),
            is_current: node.revision.get() >= REVISION.into(),
            uplinks: node.uplinks.each_ref().map(Word::get),
        };
        node.largest_echo.set(0);
        Some(record)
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
        let own = lock(&self.nodes).iter().flatten().copied().find(is_own);
        LiveNodes {
            own,
            live: addresses(site.nodes_to_ask(false)),
            current: addresses(site.nodes_to_ask(true)),
            has_silent_node: site.has_silent_node.is_set(),
            mtu: site.mtu.get(),
            is_settled: site.is_settled.is_set(),
        }
    }

    pub fn save(&self) -> SavedRelay {
        let addresses = *lock(&self.nodes);
        let nodes = addresses.into_iter().zip(&self.site().nodes);
        SavedRelay {
            live_nodes: self.live_nodes(),
            salt: Some(self.site().salt.get()),
            nodes: nodes
                .filter_map(|(address, node)| Some((address?, node.path.get())))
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
            .is_some_and(|own| self.number_of(own).is_some())
        {
            self.set_live_nodes(&saved.live_nodes);
        }
    }
}

/// Gives a record to a node of which nothing is known.
fn reset(node: &Node, new_address: IpAddr) {
    let Node {
        address,
        confirmed_at,
        path,
        largest_echo,
        auth_failures,
        revision,
        uplinks,
    } = node;
    address.set_address(new_address.into());
    let words = [confirmed_at, path, largest_echo, auth_failures, revision];
    for word in words.into_iter().chain(uplinks) {
        word.set(0);
    }
}
