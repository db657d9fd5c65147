//! Longest-prefix match on a packet's source, for `filter.deny`, `filter.trust` and blocks.
//!
//! One cuckoo hash table holds the prefixes of all lengths, and a lookup is a binary search over the
//! lengths that are in use (Waldvogel and others, 1997). A prefix leaves a marker at each shorter
//! length on the way to it, and the marker holds the best match so far. A lookup thus takes one probe
//! for one length, and at most six for IPv4 or eight for IPv6, however many prefixes there are.
//!
//! The table holds a salted 64-bit hash of each prefix, and not the prefix. In the largest table, one
//! address in 10^12 is taken for another.

use crate::{hash::mix, ip::RawAddress, maps::SLOTS, word::Word};

/// The most blocks, and the most entries of all `deny` and `trust` lists together.
pub const MAX_PREFIXES: usize = 100_000;

/// A table is made of pages, so that a small one takes little memory.
pub const PAGE_ENTRIES: usize = 1 << 17;
pub const MAX_PAGES: u32 = 16;
pub type Page = [Entry; PAGE_ENTRIES];

/// The lists have a table for each bank, and the blocks have two as well.
pub const TABLES: u32 = 4;

/// Each block counts its drops. This many counters are the most that a per-CPU value can hold.
pub const COUNTERS_PER_PAGE: usize = 4096;
pub const COUNTER_PAGES: usize = MAX_PREFIXES.div_ceil(COUNTERS_PER_PAGE);

/// The prefix lengths of both families.
pub const LENGTHS: usize = 33 + 129;
const MAX_PROBES: usize = 8;

/// What a source is to a VIP. It is also the value of an entry in the lists' table.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListMatch {
    No,
    Denied,
    Trusted,
}

/// The set of prefixes that a lookup searches. In the lists' table, it is a `VipFilter`'s position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope(pub u32);

impl Scope {
    /// In the blocks' table: those for all VIPs. Each VIP that has its own has a number from 1 on.
    pub const ALL_VIPS: Self = Self(0);
    const SPARED: Self = Self(SLOTS);
    const SLOTS: Self = Self(SLOTS + 1);
}

/// A hash of what is looked up. Its low bits choose a position, and its high bits are in the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

/// A key's high bits, above its value. A value of zero is no match.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Entry(u64);

impl Entry {
    const VALUE: u64 = (1 << 20) - 1;

    #[inline(always)]
    pub fn new(key: Key, value: u32) -> Self {
        Self(key.0 & !Self::VALUE | u64::from(value))
    }

    #[inline(always)]
    fn value_of(self, key: Key) -> Option<u32> {
        (self.0 ^ key.0 <= Self::VALUE).then_some((self.0 & Self::VALUE) as u32)
    }
}

/// One step of the search. A number from `LENGTHS` on ends it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SearchStep {
    pub mask: RawAddress,
    /// The next step after a miss, and after a hit.
    pub next: [u8; 2],
}

/// How to search one table.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SourceIndex {
    pub salt: u64,
    pub first_page: u32,
    /// The number of entries, which is a power of two, less one.
    pub position_mask: u32,
    /// The first step for IPv4, and for IPv6.
    pub first: [u8; 2],
    pub lengths: [SearchStep; LENGTHS],
}

/// The pages of all tables.
pub trait Pages {
    fn page(&self, number: u32) -> Option<&Page>;
}

impl SourceIndex {
    pub const END: u8 = u8::MAX;

    pub fn empty() -> Self {
        Self {
            salt: 0,
            first_page: 0,
            position_mask: 0,
            first: [Self::END; 2],
            lengths: [SearchStep::default(); LENGTHS],
        }
    }

    /// The key of a prefix, whose length and family are those of `step`.
    #[inline(always)]
    pub fn key(&self, scope: Scope, step: u8, prefix: RawAddress) -> Key {
        // Without the salt here too, another address could make up for another scope or length.
        let place = (u64::from(scope.0) << 8 | u64::from(step)).wrapping_mul(self.salt | 1);
        Key(mix(mix(prefix.front ^ self.salt) ^ prefix.back ^ place))
    }

    /// The key of an address that no block touches.
    #[inline(always)]
    pub fn key_of_spared(&self, address: RawAddress, is_ipv6: bool) -> Key {
        self.key(Scope::SPARED, is_ipv6.into(), address)
    }

    /// The key whose value is the scope of a slot's VIP.
    #[inline(always)]
    pub fn key_of_slot(&self, slot: u32) -> Key {
        self.key(Scope::SLOTS, 0, RawAddress::from_ipv4(slot.to_le_bytes()))
    }

    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "it takes the low bits")]
    pub fn position(&self, key: Key) -> usize {
        key.0 as usize & self.position_mask as usize
    }

    /// The second of an entry's two positions, given either. Both are in one page.
    #[inline(always)]
    pub fn other_position(&self, entry: Entry, position: usize) -> usize {
        position ^ ((entry.0 >> 40) as usize & self.position_mask as usize & (PAGE_ENTRIES - 1))
    }

    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "there are few pages")]
    pub fn get(&self, pages: &impl Pages, key: Key) -> Option<u32> {
        let first = self.position(key);
        let second = self.other_position(Entry::new(key, 0), first);
        let page = pages.page(self.first_page.wrapping_add((first / PAGE_ENTRIES) as u32))?;
        page[first % PAGE_ENTRIES]
            .value_of(key)
            .or_else(|| page[second % PAGE_ENTRIES].value_of(key))
    }

    /// The value of the scope's longest prefix that covers `address`, or zero.
    #[inline(always)]
    pub fn lookup(
        &self,
        pages: &impl Pages,
        scope: Scope,
        address: RawAddress,
        is_ipv6: bool,
    ) -> u32 {
        let mut best = 0;
        let mut step = self.first[usize::from(is_ipv6)];
        for _ in 0..MAX_PROBES {
            let Some(length) = self.lengths.get(usize::from(step)) else {
                break;
            };
            let [after_miss, after_hit] = length.next;
            (best, step) = match self.get(pages, self.key(scope, step, address.and(length.mask))) {
                Some(value) => (value, after_hit),
                None => (best, after_miss),
            };
        }
        best
    }
}

/// The blocks' two tables. The daemon fills the one that is not in use, and then changes `active`.
#[repr(C)]
pub struct BlockTables {
    /// Zero while there is no block. Otherwise its lowest bit says which table is in use.
    pub active: Word,
    pub tables: [BlockTable; 2],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct BlockTable {
    pub index: SourceIndex,
    /// Whether some block is for one VIP.
    pub has_vip_scopes: bool,
    /// Whether some block covers an address that is to be spared.
    pub has_spared: bool,
}

impl BlockTables {
    #[inline(always)]
    pub fn in_use(&self) -> Option<&BlockTable> {
        let active = self.active.get();
        (active != 0).then(|| &self.tables[(active & 1) as usize])
    }
}
