//! The maps' values. Most are found by slot: the number that a prefix keeps for as long as it is
//! configured.

use core::ops::AddAssign;

use crate::{site::Site, table::Bank, tap::Controls};

/// The most slots there can be: during a reload, the old prefixes and the new all have one.
pub const SLOTS: u32 = 2 * 65_536;

/// The slot of a hole: addresses inside a VIP's prefix that are not the VIP's. It lies beyond every
/// map.
pub const HOLE: u32 = SLOTS;

/// What the table has for a prefix: its slot, beneath its shield if it has one. With a shield it
/// too lies beyond every map, which takes it off the short path at no cost to the others.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Target(pub u32);

impl Target {
    const SLOT_BITS: u32 = HOLE.ilog2() + 1;

    pub fn new(slot: u32, shield: Option<u32>) -> Self {
        Self(slot | shield.map_or(0, |position| position + 1) << Self::SLOT_BITS)
    }

    #[inline(always)]
    pub fn slot(self) -> u32 {
        self.0 & ((1 << Self::SLOT_BITS) - 1)
    }

    /// Its position among both banks' shields.
    #[inline(always)]
    pub fn shield(self) -> Option<u32> {
        (self.0 >> Self::SLOT_BITS).checked_sub(1)
    }
}

/// Where every packet starts. The daemon maps it into its own memory, and so changes it with single
/// stores.
#[repr(C)]
pub struct Root {
    pub banks: [Bank; 2],
    /// Which bank is in use. A reload fills the other, and then changes this.
    pub active: u64,
    pub site: Site,
    pub tap: Controls,
    /// By slot. The flags live apart from the table, so a table that is being built aside never
    /// holds a stale one.
    pub flags: [Flags; SLOTS as usize],
}

impl Root {
    /// The program loads this number wherever it wants the root's address, and the daemon puts the
    /// address in its place. A global variable would do as much, but aya cannot map one.
    pub const PLACEHOLDER: u64 = 0x6665_6c69_7372_6f6f;

    /// A packet asks once, and so sees one table throughout.
    #[inline(always)]
    pub fn bank(&self) -> &Bank {
        // An index and not a branch, or a processor could read the bank before it reads `active`.
        &self.banks[(self.active & 1) as usize]
    }
}

/// What is done with a prefix's packets.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Flags(u8);

impl Flags {
    const CLOSED: u8 = 1;
    const KEEPS_CONNECTIONS: u8 = 2;

    pub fn new(is_closed: bool, keeps_connections: bool) -> Self {
        let bit = |is_set, bit| if is_set { bit } else { 0 };
        Self(bit(is_closed, Self::CLOSED) | bit(keeps_connections, Self::KEEPS_CONNECTIONS))
    }

    #[inline(always)]
    pub fn is_closed(self) -> bool {
        self.0 & Self::CLOSED != 0
    }

    #[inline(always)]
    pub fn keeps_connections(self) -> bool {
        self.0 & Self::KEEPS_CONNECTIONS != 0
    }
}

/// One CPU's traffic to one prefix.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub passed_packets: u64,
    pub passed_bytes: u64,
    pub dropped_packets: u64,
    pub dropped_bytes: u64,
}

impl AddAssign for Counters {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        self.passed_packets = self.passed_packets.wrapping_add(other.passed_packets);
        self.passed_bytes = self.passed_bytes.wrapping_add(other.passed_bytes);
        self.dropped_packets = self.dropped_packets.wrapping_add(other.dropped_packets);
        self.dropped_bytes = self.dropped_bytes.wrapping_add(other.dropped_bytes);
    }
}

/// One CPU's packets to one prefix that belonged to another node's connection, or might have.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Relayed {
    /// To the node that holds the connection.
    pub sent: u64,
    /// From another node, for a connection here.
    pub taken: u64,
    pub unclaimed: u64,
    pub over_budget: u64,
    pub too_big: u64,
}

impl AddAssign for Relayed {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        self.sent = self.sent.wrapping_add(other.sent);
        self.taken = self.taken.wrapping_add(other.taken);
        self.unclaimed = self.unclaimed.wrapping_add(other.unclaimed);
        self.over_budget = self.over_budget.wrapping_add(other.over_budget);
        self.too_big = self.too_big.wrapping_add(other.too_big);
    }
}

/// One CPU's packets to one prefix that its shield has dropped.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Filtered {
    pub port: u64,
    pub rate: u64,
}

impl Filtered {
    /// The slots of a page. One is made when it is first needed.
    pub const PAGE: u32 = 2048;
}

impl AddAssign for Filtered {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        self.port = self.port.wrapping_add(other.port);
        self.rate = self.rate.wrapping_add(other.rate);
    }
}

/// What a predecessor's filter had counted for the prefix that now has this slot.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Carried {
    pub slot: u64,
    pub counters: Counters,
    pub relayed: Relayed,
    pub filtered: Filtered,
}

impl Carried {
    /// How many one run of `felis_carry` takes.
    pub const AT_ONCE: usize = 32;
}

/// bpftool prints an array as text only if BTF calls its elements characters. Rust has no such
/// type, so `cargo xtask ebpf` marks this one.
pub type Char = i8;

/// A slot as bpftool shows it. No packet reads this. The text is NUL-terminated.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Vip {
    pub name: [Char; 131],
    pub prefix: [Char; 44],
    pub action: Action,
}

/// What happens to a prefix's packets.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(
    non_camel_case_types,
    reason = "bpftool prints the variants as they are spelled here"
)]
pub enum Action {
    pass,
    drop,
}
