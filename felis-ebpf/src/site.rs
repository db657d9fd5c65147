//! What the filter and the daemon know of the site's other nodes. Both write here, though never to
//! the same word unless its comment says so.

use crate::{encap::Echo, ip::RawAddress, word::Word};

pub const NODES: usize = 64;
pub const KEYS: usize = 4;

/// Stands for no node, where a node's number is expected.
pub const NO_NODE: u64 = NODES as u64;

const SECOND: u64 = 1_000_000_000;

/// How long a node that is not heard may still hold connections, in nanoseconds. It is enough for BFD
/// to find another path, or for a daemon to be started again.
pub const DOUBT_TIME: u64 = 5 * SECOND;

/// The budget for searches that find nobody: 8,192 offers a second, and 2 seconds' worth at once.
const OFFER_COST: u64 = SECOND / 8192;
const BURST: u64 = 2 * SECOND;

/// Longer than any search takes, the daemon's included.
pub const SEARCH_TIME: u64 = SECOND;

/// The size of the ring of searches that are left to the daemon, and of that of oversize packets.
pub const SEARCH_RING_BYTES: u32 = 1 << 19;
pub const OVERSIZE_RING_BYTES: u32 = 1 << 21;

/// A set of nodes, with a bit for each number.
#[derive(Clone, Copy)]
pub struct NodeSet(pub u64);

impl NodeSet {
    #[inline(always)]
    pub fn contains(self, node: u64) -> bool {
        node < NO_NODE && self.0 >> node & 1 != 0
    }

    /// The lowest number in the set, or `NO_NODE`.
    #[inline(always)]
    pub fn first(self) -> u64 {
        self.0.trailing_zeros().into()
    }

    #[inline(always)]
    pub fn after(self, node: u64) -> Self {
        Self(self.0 & !1 << (node % NO_NODE))
    }
}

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
    /// The `NodeSet` of those that answer echoes.
    pub live: Word,
    /// The `NodeSet` of the live ones whose echoes have an earlier `REVISION` than ours.
    pub outdated: Word,
    /// Whether a node has fallen silent within `DOUBT_TIME`.
    pub has_silent_node: Word,
    /// When the searches that began before the last node became live will have ended.
    pub stale_searches_end: Word,
    /// Whether there has been time to hear every node that is there.
    pub is_settled: Word,
    /// The monotonic clock in nanoseconds, which the daemon advances. Reading it costs no call.
    pub clock: Word,
    /// The flow table's salt.
    pub salt: Word,
    /// Whether the flow table may lack connections that are older than this filter.
    pub is_table_incomplete: Word,
    pub nodes: [Node; NODES],
    /// When the start-up grace period ends. The filter sets it, and the daemon clears it.
    pub grace_ends: Word,
    /// When the searches so far will have been paid for. The filter writes it. CPUs race for it,
    /// and a lost update costs one search.
    paid_at: Word,
    /// The router that last brought a client's packet, for each of some links. The filter writes it.
    routers: [Word; 64],
    /// An interface that has brought a frame with split headers. The filter sets it, and the daemon
    /// clears it.
    pub splitting_interface: Word,
    /// Until when `felis_gap_guard` drops packets, in nanoseconds on the monotonic clock.
    pub gap_ends: Word,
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
    /// When the filter sent the last echo that this node has answered. The filter writes it.
    pub confirmed_at: Word,
    /// The `Path` by which that answer came. The filter writes it.
    pub path: Word,
    /// The largest echo that has returned. The filter raises it, and the daemon clears it.
    pub largest_echo: Word,
    /// How many packets from this node had a wrong tag. The filter writes it.
    pub auth_failures: Word,
    /// The `REVISION` in this node's last echo. The filter writes it.
    pub revision: Word,
    /// For each uplink, when the last echo that has been answered left by it. The filter writes them.
    pub uplinks: [Word; Echo::UPLINKS],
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

    /// The flow table's clock.
    #[inline(always)]
    pub fn seconds(&self) -> u64 {
        self.clock.get() >> 30
    }

    /// The nodes that may be asked for a connection.
    #[inline(always)]
    pub fn nodes_to_ask(&self, is_quic: bool) -> NodeSet {
        let unable = if is_quic { self.outdated.get() } else { 0 };
        NodeSet(self.live.get() & !unable)
    }

    /// Pays for offering a packet to every live node, if the budget allows.
    #[inline(always)]
    pub fn pay_for_search(&self) -> bool {
        let now = self.clock.get();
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
        u64::from(self.live.get().count_ones()) * OFFER_COST
    }

    /// Whether a node that cannot be asked may hold connections. A packet that nobody claims is then
    /// dropped: the client sends it again, whereas the stack would reset its connection.
    #[inline(always)]
    pub fn is_in_doubt(&self) -> bool {
        self.has_silent_node.is_set()
            || self.clock.get() < self.stale_searches_end.get()
            || self.is_table_incomplete.is_set()
            || self.is_in_grace()
    }

    /// A node's routes may draw traffic before it has heard the other nodes, however long ago it
    /// has started. So this period begins with the first packet that nobody claims.
    #[inline(always)]
    fn is_in_grace(&self) -> bool {
        let now = self.clock.get();
        if self.is_settled.is_set() {
            return false;
        }
        if !self.grace_ends.is_set() {
            self.grace_ends.set(now + DOUBT_TIME);
        }
        now < self.grace_ends.get()
    }
}
