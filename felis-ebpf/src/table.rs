//! Longest-prefix match over tables that the daemon lays out.
//!
//! Each `Level` is a cuckoo hash table of prefixes of one length, and the levels are tried longest
//! first. A prefix is at its first position or, rarely, at its second, and then the entry at the
//! first says so. Hit or miss, a lookup thus costs about one array read a level.
//!
//! With more lengths than there are levels, the shorter prefixes are sorted `Ranges` instead.

use crate::sources::SourceIndex;

/// The most levels. Beyond this many, a binary search is quicker than trying each.
pub const LEVELS: usize = 4;

/// How many of the ranges' starts the index itself holds.
pub const MARKS: usize = 64;

/// The most ranges for each mark. With more, the verifier would not see that the search ends.
pub const MAX_STRIDE: u32 = 1 << 13;

/// An address as the table holds it: a number in host byte order.
pub trait Address: Copy + Default + Eq {
    fn and(self, mask: Self) -> Self;

    fn is_below(self, other: Self) -> bool;

    /// Hashes the address into one word.
    fn fold(self, multiplier: u64) -> u64;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ipv4(pub u32);

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ipv6 {
    pub high: u64,
    pub low: u64,
}

impl Address for Ipv4 {
    #[inline(always)]
    fn and(self, mask: Self) -> Self {
        Self(self.0 & mask.0)
    }

    #[inline(always)]
    fn is_below(self, other: Self) -> bool {
        self.0 < other.0
    }

    #[inline(always)]
    fn fold(self, _multiplier: u64) -> u64 {
        self.0.into()
    }
}

impl Address for Ipv6 {
    #[inline(always)]
    fn and(self, mask: Self) -> Self {
        Self {
            high: self.high & mask.high,
            low: self.low & mask.low,
        }
    }

    #[inline(always)]
    fn is_below(self, other: Self) -> bool {
        self.high < other.high || self.high == other.high && self.low < other.low
    }

    #[inline(always)]
    fn fold(self, multiplier: u64) -> u64 {
        // A product carries only upwards. Without the swap, the top bits of the two halves could
        // cancel out under every multiplier.
        self.high.wrapping_mul(multiplier).swap_bytes() ^ self.low
    }
}

/// One position of a level, or the start of a range. No position is vacant: a spare one repeats some
/// prefix of the level, and so is right if it matches.
#[repr(C, packed(4))]
#[derive(Clone, Copy, Default)]
pub struct Entry<A> {
    address: A,
    /// The slot, above one bit that is set if a prefix whose first position is this one sits at its
    /// second.
    tag: u32,
}

impl<A: Address> Entry<A> {
    pub fn new(address: A, slot: u32, has_spilled: bool) -> Self {
        Self {
            address,
            tag: slot << 1 | u32::from(has_spilled),
        }
    }

    #[inline(always)]
    fn slot_of(&self, address: A) -> Option<u32> {
        ({ self.address } == address).then_some(self.slot())
    }

    #[inline(always)]
    fn slot(&self) -> u32 {
        self.tag >> 1
    }

    #[inline(always)]
    fn has_spilled(&self) -> bool {
        self.tag & 1 != 0
    }
}

/// The array of entries: a BPF map in the kernel, a slice on the host.
pub trait Entries<A> {
    fn at(&self, position: u32) -> Option<&Entry<A>>;
}

impl<A> Entries<A> for [Entry<A>] {
    fn at(&self, position: u32) -> Option<&Entry<A>> {
        self.get(position as usize)
    }
}

/// The table of one prefix length: `2^(64 - shift)` entries, from `base` on.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Level<A> {
    pub multiplier: u64,
    pub shift: u32,
    pub base: u32,
    pub mask: A,
}

impl<A: Address> Level<A> {
    /// A prefix's first position, by multiply-shift. That is as cheap as a hash gets, and it
    /// spreads runs of addresses without collisions.
    #[inline(always)]
    pub fn first(&self, prefix: A) -> u32 {
        self.position(prefix.fold(self.multiplier))
    }

    /// A prefix's second position. This hash is fully mixed, since two linear hashes would repeat
    /// each other's collisions on regular sets of addresses.
    #[inline(always)]
    pub fn second(&self, prefix: A) -> u32 {
        let other = self.multiplier.swap_bytes() | 1;
        let word = prefix.fold(other);
        let word = (word ^ word >> 29).wrapping_mul(other);
        self.position(word ^ word >> 32)
    }

    #[inline(always)]
    #[allow(
        clippy::cast_possible_truncation,
        reason = "the shift leaves fewer than 32 bits"
    )]
    fn position(&self, word: u64) -> u32 {
        self.base
            .wrapping_add(word.wrapping_mul(self.multiplier).wrapping_shr(self.shift) as u32)
    }

    #[inline(always)]
    fn find(&self, entries: &(impl Entries<A> + ?Sized), address: A) -> Option<u32> {
        let prefix = address.and(self.mask);
        let first = entries.at(self.first(prefix))?;
        match first.slot_of(prefix) {
            None if first.has_spilled() => entries.at(self.second(prefix))?.slot_of(prefix),
            found => found,
        }
    }
}

/// The starts of `MARKS` × `stride` ranges, in order, in the entries from `base` on. Each range ends
/// where the next starts. The last is repeated until `stride` is a power of two.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Ranges<A> {
    pub base: u32,
    /// The ranges for each mark. Zero if there are none.
    pub stride: u32,
    /// Where the last range ends.
    pub last: A,
    /// The start of one range in each stride. The search begins here, where a step costs less.
    pub marks: [A; MARKS],
}

impl<A: Address> Ranges<A> {
    pub fn none() -> Self {
        Self {
            base: 0,
            stride: 0,
            last: A::default(),
            marks: [A::default(); MARKS],
        }
    }

    #[inline(always)]
    fn find(&self, entries: &(impl Entries<A> + ?Sized), address: A) -> Option<u32> {
        if self.stride == 0 || address.is_below(self.marks[0]) || self.last.is_below(address) {
            return None;
        }
        let mut mark = 0_u32;
        for power in (0..MARKS.ilog2()).rev() {
            let middle = mark | 1 << power;
            if !address.is_below(*self.marks.get(middle as usize)?) {
                mark = middle;
            }
        }

        let mut start = self.base.wrapping_add(mark.wrapping_mul(self.stride));
        let mut step = self.stride / 2 % MAX_STRIDE;
        while step != 0 {
            let middle = start.wrapping_add(step);
            if !address.is_below(entries.at(middle)?.address) {
                start = middle;
            }
            step /= 2;
        }
        entries.at(start).map(Entry::slot)
    }
}

/// How to search one family's entries.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Index<A> {
    /// The number of levels in use after the first, which always is.
    pub further: u32,
    /// Whether there are further levels, or ranges.
    pub has_more: bool,
    /// The levels, longest prefix first.
    pub levels: [Level<A>; LEVELS],
    /// The prefixes that are in no level.
    pub ranges: Ranges<A>,
}

impl<A: Address> Index<A> {
    /// The slot of the longest prefix that covers `address`. Between two ranges, it is a hole's.
    #[inline(always)]
    pub fn lookup(&self, entries: &(impl Entries<A> + ?Sized), address: A) -> Option<u32> {
        let [first, others @ ..] = &self.levels;
        let found = first.find(entries, address);
        if found.is_some() || !self.has_more {
            return found;
        }
        for (_, level) in (0..self.further).zip(others) {
            let found = level.find(entries, address);
            if found.is_some() {
                return found;
            }
        }
        self.ranges.find(entries, address)
    }
}

/// A whole table: both families, every length.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Bank {
    pub ipv4: Index<Ipv4>,
    pub ipv6: Index<Ipv6>,
    pub has_vip_filters: bool,
    /// The filters' `deny` and `trust` lists.
    pub lists: SourceIndex,
}
