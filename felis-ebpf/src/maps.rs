//! The maps' values. Most are found by slot: the number that a prefix keeps for as long as it is
//! configured.

use crate::{site::Site, sources::BlockTables, table::Bank, tap::Controls, word::Word};

/// The most slots there can be: during a reload, the old prefixes and the new all have one.
pub const SLOTS: u32 = 2 * 65_536;

/// The slot of a hole: addresses inside a VIP's prefix that are not the VIP's. It lies beyond every
/// map.
pub const HOLE: u32 = SLOTS;

/// What the table holds for a prefix: its slot in the low bits, and above those its `VipFilter` if
/// it has one.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Target(pub u32);

impl Target {
    const SLOT_BITS: u32 = HOLE.ilog2() + 1;

    pub fn new(slot: u32, filter: Option<u32>) -> Self {
        Self(slot | filter.map_or(0, |position| position + 1) << Self::SLOT_BITS)
    }

    #[inline(always)]
    pub fn slot(self) -> u32 {
        self.0 & ((1 << Self::SLOT_BITS) - 1)
    }

    /// The `VipFilter`'s position among those of both banks.
    #[inline(always)]
    pub fn filter(self) -> Option<u32> {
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
    pub blocks: BlockTables,
    pub site: Site,
    pub tap: Controls,
    /// The flags, by slot. They live apart from the table, so a table that is being built aside
    /// never holds a stale one.
    pub flags: [Flags; SLOTS as usize],
    pub unreadable: Unreadable,
    /// Always zero, which the verifier does not know.
    pub zero: u16,
}

/// The frames that may be IP, and whose destination could not be found.
#[repr(C)]
pub struct Unreadable {
    pub frames: Word,
    /// When the last one came, in nanoseconds on the monotonic clock.
    pub last_at: Word,
}

impl Root {
    /// The program loads this number wherever it wants the root's address, and the daemon puts the
    /// address in its place. A global variable would do as much, but aya cannot map one.
    pub const PLACEHOLDER: u64 = 0x6665_6c69_7372_6f6f;

    /// The bank in use. A packet reads it once, and so sees one table throughout.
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
    const OWN_ADDRESS: u8 = 4;

    pub fn new(is_closed: bool, keeps_connections: bool, is_own_address: bool) -> Self {
        let bit = |is_set, bit| if is_set { bit } else { 0 };
        Self(
            bit(is_closed, Self::CLOSED)
                | bit(keeps_connections, Self::KEEPS_CONNECTIONS)
                | bit(is_own_address, Self::OWN_ADDRESS),
        )
    }

    #[inline(always)]
    pub fn is_closed(self) -> bool {
        self.0 & Self::CLOSED != 0
    }

    #[inline(always)]
    pub fn keeps_connections(self) -> bool {
        self.0 & Self::KEEPS_CONNECTIONS != 0
    }

    /// Whether the prefix is the node's own, which the blocks for all VIPs leave alone.
    #[inline(always)]
    pub fn is_own_address(self) -> bool {
        self.0 & Self::OWN_ADDRESS != 0
    }
}

pub const MAX_QUIC_PORTS: usize = 8;

/// The UDP ports on which a prefix has QUIC. The unused ones are zero.
pub type QuicPorts = [u16; MAX_QUIC_PORTS];

/// One CPU's traffic to one prefix.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub passed_packets: u64,
    pub passed_bytes: u64,
    pub dropped_packets: u64,
    pub dropped_bytes: u64,
}

/// A debug line: a CPU has dropped this many of a slot's packets.
#[repr(C)]
pub struct LoggedDrop {
    pub slot: u64,
    pub number: u64,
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
