//! What the filter and the daemon know of the site's other nodes. Both write here, though never to
//! the same word unless its comment says so.

use crate::{ip::RawAddress, word::Word};

pub const NODES: usize = 64;
pub const KEYS: usize = 4;

/// Stands for no node, where a node's number is expected.
pub const NO_NODE: u64 = NODES as u64;

const SECOND: u64 = 1_000_000_000;

/// The budget for searches that find nobody: 8,192 offers a second, and 8 seconds' worth at once.
const OFFER_COST: u64 = SECOND / 8192;
const BURST: u64 = 8 * SECOND;

/// How long a node that has yet to hear the others holds unknown segments back.
const GRACE: u64 = SECOND;

/// An address, or a key.
#[repr(C)]
#[derive(Default)]
pub struct Pair([Word; 2]);

impl Pair {
    #[inline(always)]
    pub fn get(&self) -> [u64; 2] {
        [self.0[0].get(), self.0[1].get()]
    }

    #[inline(always)]
    pub fn address(&self) -> RawAddress {
        let [front, back] = self.get();
        RawAddress { front, back }
    }

    pub fn set(&self, [front, back]: [u64; 2]) {
        self.0[0].set(front);
        self.0[1].set(back);
    }

    pub fn set_address(&self, address: RawAddress) {
        self.set([address.front, address.back]);
    }
}

#[repr(C)]
pub struct Site {
    /// This node's address. Zero while the host has none of the nodes' addresses.
    pub own: Pair,
    pub is_ipv6: Word,
    pub port: Word,
    /// The site's keys. The first signs, and unused entries repeat it.
    pub keys: [Pair; KEYS],
    /// The largest packet that reaches every live node.
    pub mtu: Word,
    pub first_live: Word,
    pub live_count: Word,
    /// Whether there has been time to hear every node that is there.
    pub is_settled: Word,
    pub nodes: [Node; NODES],
    /// When the start-up grace period ends. The filter sets it, and the daemon clears it.
    pub grace_ends: Word,
    /// When the searches so far will have been paid for. The filter writes it. CPUs race for it,
    /// and a lost update costs one search.
    paid_at: Word,
    /// The router that last brought a segment, for each of some links. The filter writes it.
    routers: [Word; 64],
    /// An interface that has brought a frame with split headers. The filter sets it, and the daemon
    /// clears it.
    pub splitting_interface: Word,
}

/// A link and a neighbor on it, in one word that can be stored atomically: the neighbor's MAC
/// address, and above it a hash of the link.
#[derive(Clone, Copy, PartialEq)]
pub struct Path(pub u64);

impl Path {
    /// A link is known by this host's MAC address and the VLANs, and not by an interface's index. A
    /// native program runs on a bond's members, which are one link and have one address.
    #[inline(always)]
    pub fn new(ours: [u16; 3], vlans: [u16; 2], neighbor: u64) -> Self {
        const MAC_MASK: u64 = (1 << 48) - 1;
        let address = u64::from(ours[0] ^ ours[1] ^ ours[2].to_be());
        let link = address + 251 * u64::from(vlans[0]) + 7919 * u64::from(vlans[1]);
        // The top bit tells it from the zero of a path that is not known yet.
        Self(1 << 63 | link << 48 | neighbor & MAC_MASK)
    }

    #[inline(always)]
    pub fn link(self) -> u64 {
        self.0 >> 48
    }
}

#[repr(C)]
pub struct Node {
    pub address: Pair,
    pub is_live: Word,
    pub next_live: Word,
    /// When the filter sent the last echo that this node has answered. The filter writes it.
    pub confirmed_at: Word,
    /// The `Path` by which that answer came. The filter writes it.
    pub path: Word,
    /// The largest echo that has returned. The filter raises it, and the daemon clears it.
    pub largest_echo: Word,
    /// How many packets from this node had a wrong tag. The filter writes it.
    pub auth_failures: Word,
}

impl Site {
    #[inline(always)]
    pub fn node(&self, number: u64) -> Option<&Node> {
        self.nodes.get(usize::try_from(number).ok()?)
    }

    /// Where the `Path` to a router on this path's link is kept. It may hold another link's.
    #[inline(always)]
    pub fn router_beside(&self, path: Path) -> &Word {
        &self.routers[(path.link() % 64) as usize]
    }

    /// Pays for offering a segment to every live node, if the budget allows.
    #[inline(always)]
    pub fn pay_for_search(&self, now: u64) -> bool {
        let paid_at = self.paid_at.get().max(now) + self.search_cost();
        let is_allowed = paid_at <= now + BURST;
        if is_allowed {
            self.paid_at.set(paid_at);
        }
        is_allowed
    }

    /// Gives a search's cost back. A search that finds its connection is free, so any number of
    /// them can move at once.
    #[inline(always)]
    pub fn refund_search(&self) {
        self.paid_at
            .set(self.paid_at.get().saturating_sub(self.search_cost()));
    }

    #[inline(always)]
    fn search_cost(&self) -> u64 {
        self.live_count.get() * OFFER_COST
    }

    /// Whether unknown segments are to be dropped for now. A node's routes may draw traffic before
    /// it has heard the other nodes. A segment that is dropped is sent again; one that is passed
    /// would reset its connection.
    #[inline(always)]
    pub fn is_in_grace(&self, now: u64) -> bool {
        if self.is_settled.is_set() {
            return false;
        }
        if !self.grace_ends.is_set() {
            self.grace_ends.set(now + GRACE);
        }
        now < self.grace_ends.get()
    }
}
