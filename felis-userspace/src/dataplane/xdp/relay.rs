//! The daemon's handle on the part of the filter that relays connections.

use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};
use felis_ebpf::{ip::RawAddress, segment::Flow, site::NO_NODE};
use serde::{Deserialize, Serialize};

use super::root::SharedWords;

/// How many connections that others hold are remembered, and how many that nobody has claimed.
pub(super) const HOLDERS: u32 = 131_072;
pub(super) const UNCLAIMED: u32 = 32_768;

#[derive(Clone)]
pub struct RelayOptions {
    /// The site's nodes. A node's number is its position here.
    pub nodes: Vec<IpAddr>,
    pub port: u16,
    pub keys: Vec<[u64; 2]>,
}

pub struct Relay {
    root: SharedWords,
    nodes: Vec<IpAddr>,
    holders: MapData,
}

/// What the filter has seen of one node.
#[derive(Clone, Copy, Default)]
pub struct EchoRecord {
    /// When the node last answered an echo. Only a change of it matters.
    pub confirmed_at: u64,
    pub auth_failures: u64,
    /// The largest echo that has returned since the last look.
    pub largest_echo: u64,
}

/// Whom the filter may ask.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LiveNodes {
    pub own: Option<IpAddr>,
    pub live: Vec<IpAddr>,
    /// The largest packet that reaches them all.
    pub mtu: u64,
    pub is_settled: bool,
}

/// The relay, as a successor is handed it.
#[derive(Serialize, Deserialize)]
pub struct SavedRelay {
    live_nodes: LiveNodes,
    /// The nodes by number, each with its path.
    nodes: Vec<(IpAddr, u64)>,
}

impl Relay {
    pub(super) fn new(
        options: RelayOptions,
        root: &MapData,
        numbers: Map,
        holders: MapData,
    ) -> Result<Self> {
        let RelayOptions { nodes, port, keys } = options;
        let root = SharedWords::map(root)?;
        let site = root.site();
        site.is_ipv6.set(nodes.iter().any(IpAddr::is_ipv6).into());
        site.port.set(port.into());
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
            root,
            nodes,
            holders,
        };
        relay.set_live_nodes(&LiveNodes::default());
        Ok(relay)
    }

    fn number_of(&self, address: IpAddr) -> Option<usize> {
        self.nodes.iter().position(|node| *node == address)
    }

    pub fn take_evidence(&self, address: IpAddr) -> Option<EchoRecord> {
        let node = &self.root.site().nodes[self.number_of(address)?];
        let evidence = EchoRecord {
            confirmed_at: node.confirmed_at.get(),
            auth_failures: node.auth_failures.get(),
            largest_echo: node.largest_echo.get(),
        };
        node.largest_echo.set(0);
        Some(evidence)
    }

    /// An interface that has, since the last call, brought a frame whose headers were not all in
    /// its first buffer. Such a frame cannot be relayed.
    pub fn take_splitting_interface(&self) -> Option<u32> {
        let word = &self.root.site().splitting_interface;
        let index = word.get();
        if index == 0 {
            return None;
        }
        word.set(0);
        index.try_into().ok()
    }

    pub fn set_live_nodes(&self, live_nodes: &LiveNodes) {
        let site = self.root.site();
        site.own
            .set_address(live_nodes.own.map(RawAddress::from).unwrap_or_default());
        site.mtu.set(live_nodes.mtu);

        // From the end, so that a search which is under way always finds a whole list ahead of it.
        let mut next = NO_NODE;
        let mut count = 0;
        for (number, address) in self.nodes.iter().enumerate().rev() {
            let node = &site.nodes[number];
            let is_live = live_nodes.live.contains(address);
            node.next_live.set(next);
            node.is_live.set(is_live.into());
            if is_live {
                next = number as u64;
                count += 1;
            }
        }
        site.live_count.set(count);
        site.first_live.set(next);

        site.is_settled.set(live_nodes.is_settled.into());
        if live_nodes.is_settled {
            site.grace_ends.set(0);
        }
    }

    pub fn live_nodes(&self) -> LiveNodes {
        let site = self.root.site();
        let is_own = |address: &IpAddr| RawAddress::from(*address) == site.own.address();
        let live = self
            .nodes
            .iter()
            .zip(&site.nodes)
            .filter(|(_, node)| node.is_live.is_set());
        LiveNodes {
            own: self.nodes.iter().copied().find(is_own),
            live: live.map(|(address, _)| *address).collect(),
            mtu: site.mtu.get(),
            is_settled: site.is_settled.is_set(),
        }
    }

    pub fn save(&self) -> SavedRelay {
        let nodes = self.nodes.iter().zip(&self.root.site().nodes);
        SavedRelay {
            live_nodes: self.live_nodes(),
            nodes: nodes
                .map(|(address, node)| (*address, node.path.get()))
                .collect(),
        }
    }

    /// Takes over a predecessor's view of the nodes. Call it before this filter is on any link.
    pub fn restore(&self, saved: &SavedRelay) {
        for (address, path) in &saved.nodes {
            if let Some(number) = self.number_of(*address) {
                self.root.site().nodes[number].path.set(*path);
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

    pub fn holders_map(&self) -> BorrowedFd<'_> {
        self.holders.fd().as_fd()
    }

    /// Learns what a predecessor knew. A connection that comes before its turn is sought again.
    pub fn copy_holders(&self, old_map: OwnedFd, saved: &SavedRelay) -> Result<()> {
        let open = |map| -> Result<HashMap<MapData, Flow, u64>> {
            Ok(Map::from_map_data(MapData::from_fd(map)?)?.try_into()?)
        };
        let mut holders = open(self.holders_map().try_clone_to_owned()?)?;
        for entry in &open(old_map)? {
            let (flow, old_number) = entry?;
            let holder = saved.nodes.get(usize::try_from(old_number)?);
            if let Some(number) = holder.and_then(|(address, _)| self.number_of(*address)) {
                holders.insert(flow, number as u64, 0)?;
            }
        }
        Ok(())
    }
}
