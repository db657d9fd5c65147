//! Who the router on one link is, without I/O.
//!
//! In each round felis asks everybody that it knows of whether they are still there, so a router
//! that has been swapped out stops counting within three rounds.

use std::{collections::BTreeMap, net::Ipv6Addr};

use super::message::Message;

const MAX_MISSES: u8 = 3;
/// The most nodes that are tracked, which is far more than a point-to-point link has.
const MAX_NODES: usize = 64;

/// The state machine that chooses a link's router.
///
/// In each round its driver calls `begin_round` and solicits the nodes that it returns, gives every
/// answer to `receive`, and then calls `decide`.
#[derive(Default)]
pub struct RouterSelector {
    nodes: BTreeMap<Ipv6Addr, Node>,
    router: Option<Ipv6Addr>,
}

#[derive(Default)]
struct Node {
    /// What the node seems to be. `None` until it has been heard.
    role: Option<Role>,
    /// The rounds since it was last heard.
    misses: u8,
}

/// How much a node looks like the router.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Host,
    /// It sends router advertisements with no lifetime, as felis itself does.
    Advertiser,
    Router,
}

impl RouterSelector {
    /// Starts with the router that a predecessor had found.
    pub fn presume(&mut self, router: Ipv6Addr) {
        self.receive(router, Message::RouterAdvertisement { is_gateway: true });
        self.router = Some(router);
    }

    /// Adds a node that may be there, going by the kernel's neighbor table.
    pub fn suggest(&mut self, address: Ipv6Addr) {
        self.node(address);
    }

    /// Takes a message, and returns whether its sender is new.
    pub fn receive(&mut self, from: Ipv6Addr, message: Message) -> bool {
        let (address, role) = match message {
            Message::RouterAdvertisement { is_gateway: true } => (from, Role::Router),
            Message::RouterAdvertisement { is_gateway: false } => (from, Role::Advertiser),
            Message::NeighborAdvertisement {
                target,
                is_router: true,
            } => (target, Role::Router),
            Message::NeighborAdvertisement {
                target,
                is_router: false,
            } => (target, Role::Host),
        };
        let Some(node) = self.node(address) else {
            return false;
        };
        let is_new = node.role.is_none() || node.misses > MAX_MISSES;
        node.role = node.role.max(Some(role));
        node.misses = 0;
        is_new
    }

    fn node(&mut self, address: Ipv6Addr) -> Option<&mut Node> {
        let has_room = self.nodes.len() < MAX_NODES || self.nodes.contains_key(&address);
        (has_room && address.is_unicast_link_local())
            .then(|| self.nodes.entry(address).or_default())
    }

    /// Starts a round, and returns whom to ask.
    pub fn begin_round(&mut self) -> Vec<Ipv6Addr> {
        self.nodes.retain(|address, node| {
            node.misses = node.misses.saturating_add(1);
            node.misses <= MAX_MISSES || self.router == Some(*address)
        });
        self.nodes.keys().copied().collect()
    }

    /// The nodes that are there and look most like the router.
    pub fn candidates(&self) -> Vec<Ipv6Addr> {
        let role = |node: &Node| {
            if node.misses <= MAX_MISSES {
                node.role
            } else {
                None
            }
        };
        let best = self.nodes.values().filter_map(role).max();
        let nodes = self
            .nodes
            .iter()
            .filter(|(_, node)| best.is_some() && role(node) == best);
        nodes.map(|(address, _)| *address).collect()
    }

    /// The router's address. It stays until one other has clearly taken its place: neither silence
    /// nor a second router ends a session that works.
    pub fn decide(&mut self) -> Option<Ipv6Addr> {
        match self.candidates()[..] {
            [only] => self.router = Some(only),
            [] => {}
            ref several => self.router = self.router.filter(|router| several.contains(router)),
        }
        self.router
    }

    /// Whether there is one router, which has answered in this round.
    pub fn is_settled(&self) -> bool {
        let router = self.router.and_then(|router| self.nodes.get(&router));
        router.is_some_and(|router| router.misses == 0) && self.candidates().len() == 1
    }
}

#[test]
fn second_router_waits_for_first() {
    let [old, new, host] = ["fe80::1", "fe80::2", "fe80::3"].map(|text| text.parse().unwrap());
    let router = Message::RouterAdvertisement { is_gateway: true };
    let mut selector = RouterSelector::default();
    selector.receive(
        host,
        Message::NeighborAdvertisement {
            target: host,
            is_router: false,
        },
    );
    selector.receive(old, router);
    assert_eq!(selector.decide(), Some(old));

    for _ in 0..MAX_MISSES {
        selector.begin_round();
        selector.receive(new, router);
        assert_eq!(selector.decide(), Some(old));
        assert_eq!(selector.candidates(), [old, new]);
    }
    selector.begin_round();
    assert_eq!(selector.decide(), Some(new));
}
