//! Longest-prefix match over a cuckoo hash table that the daemon lays out.
//!
//! A prefix is at its first position or, rarely, at its second, and then the entry at the first says so. Hit or
//! miss, a lookup thus costs about one array read for each prefix length in use.

/// An address as the table holds it: a number in host byte order.
pub trait Address: Copy + Default + Eq {
    const BITS: u8;

    /// The mask that keeps the first `bits` bits.
    fn mask(bits: u8) -> Self;

    fn and(self, mask: Self) -> Self;

    /// Squeezes a prefix into one word.
    fn fold(self, bits: u8, multiplier: u64) -> u64;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ipv4(pub u64);

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ipv6 {
    pub high: u64,
    pub low: u64,
}

fn leading_ones(count: u8) -> u64 {
    !u64::MAX.checked_shr(count.into()).unwrap_or(0)
}

impl Address for Ipv4 {
    const BITS: u8 = 32;

    fn mask(bits: u8) -> Self {
        Self(leading_ones(bits) >> 32)
    }

    #[inline(always)]
    fn and(self, mask: Self) -> Self {
        Self(self.0 & mask.0)
    }

    #[inline(always)]
    fn fold(self, bits: u8, _multiplier: u64) -> u64 {
        self.0 | u64::from(Self::BITS.wrapping_sub(bits)) << 32
    }
}

impl Address for Ipv6 {
    const BITS: u8 = 128;

    fn mask(bits: u8) -> Self {
        Self { high: leading_ones(bits), low: leading_ones(bits.saturating_sub(64)) }
    }

    #[inline(always)]
    fn and(self, mask: Self) -> Self {
        Self { high: self.high & mask.high, low: self.low & mask.low }
    }

    #[inline(always)]
    fn fold(self, bits: u8, multiplier: u64) -> u64 {
        // A product carries only upwards. Without the swap, the top bits of the two halves could cancel out
        // under every multiplier.
        let high = self.high.wrapping_mul(multiplier).swap_bytes();
        (high ^ self.low).wrapping_add(u64::from(Self::BITS.wrapping_sub(bits)).wrapping_mul(multiplier))
    }
}

/// One position of the table.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<A> {
    pub address: A,
    pub slot: u32,
    pub bits: u8,
    /// Not zero if a prefix whose first position is this one sits at its second.
    pub spilled: u8,
    padding: [u8; 2],
}

impl<A: Address> Entry<A> {
    const VACANT: u8 = u8::MAX;

    pub fn new(address: A, bits: u8, slot: u32) -> Self {
        Self { address, slot, bits, spilled: 0, padding: [0; 2] }
    }

    pub fn vacant() -> Self {
        Self::new(A::default(), Self::VACANT, 0)
    }

    pub fn is_vacant(&self) -> bool {
        self.bits == Self::VACANT
    }

    #[inline(always)]
    fn holds(&self, address: A, bits: u8) -> bool {
        self.address == address && self.bits == bits
    }
}

/// Maps a prefix to its two positions in a table of `2^(64 - shift)` entries.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Hasher {
    pub multiplier: u64,
    pub shift: u64,
}

#[allow(clippy::cast_possible_truncation, reason = "the shift leaves fewer than 32 bits")]
impl Hasher {
    /// Multiply-shift: as cheap as a hash gets, and it spreads runs of addresses without collisions.
    #[inline(always)]
    pub fn first<A: Address>(&self, address: A, bits: u8) -> u32 {
        self.position(address.fold(bits, self.multiplier))
    }

    /// Properly mixed: two linear hashes would repeat each other's collisions on regular sets of addresses.
    #[inline(always)]
    pub fn second<A: Address>(&self, address: A, bits: u8) -> u32 {
        let other = self.multiplier.swap_bytes() | 1;
        let word = address.fold(bits, other);
        let word = (word ^ word >> 29).wrapping_mul(other);
        self.position(word ^ word >> 32)
    }

    #[inline(always)]
    fn position(&self, word: u64) -> u32 {
        (word.wrapping_mul(self.multiplier) >> (self.shift & 63)) as u32
    }
}

/// A prefix length in use.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Length<A> {
    pub mask: A,
    pub bits: u64,
}

/// How to search one family's table. `N` is the family's number of lengths other than the host's.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Index<A, const N: usize> {
    pub hasher: Hasher,
    /// Where this table starts in the array that it shares with the other bank's.
    pub base: u32,
    pub wide_count: u32,
    /// Longest first.
    pub wide: [Length<A>; N],
}

impl<A: Address, const N: usize> Default for Index<A, N> {
    fn default() -> Self {
        Self { hasher: Hasher::default(), base: 0, wide_count: 0, wide: [Length::default(); N] }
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

/// What one read of the table can settle.
#[derive(Clone, Copy)]
pub enum Glance {
    /// The address is the host prefix with this slot.
    Host(u32),
    Nothing,
}

impl<A: Address, const N: usize> Index<A, N> {
    /// `None` if it takes a `lookup`.
    #[inline(always)]
    pub fn glance(&self, entries: &(impl Entries<A> + ?Sized), address: A) -> Option<Glance> {
        let first = entries.at(self.base.wrapping_add(self.hasher.first(address, A::BITS)))?;
        if first.holds(address, A::BITS) {
            return Some(Glance::Host(first.slot));
        }
        (u32::from(first.spilled) | self.wide_count == 0).then_some(Glance::Nothing)
    }

    /// The slot of the longest prefix that covers `address`.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "a prefix length is at most 128")]
    pub fn lookup(&self, entries: &(impl Entries<A> + ?Sized), address: A) -> Option<u32> {
        if let Some(slot) = self.find(entries, address, A::BITS) {
            return Some(slot);
        }
        for (rank, length) in (0..).zip(&self.wide) {
            if rank >= self.wide_count {
                break;
            }
            if let Some(slot) = self.find(entries, address.and(length.mask), length.bits as u8) {
                return Some(slot);
            }
        }
        None
    }

    #[inline(always)]
    fn find(&self, entries: &(impl Entries<A> + ?Sized), address: A, bits: u8) -> Option<u32> {
        let first = entries.at(self.base.wrapping_add(self.hasher.first(address, bits)))?;
        if first.holds(address, bits) {
            return Some(first.slot);
        }
        if first.spilled == 0 {
            return None;
        }
        let second = entries.at(self.base.wrapping_add(self.hasher.second(address, bits)))?;
        second.holds(address, bits).then_some(second.slot)
    }
}

/// A whole table: both families, every length.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Bank {
    pub ipv4: Index<Ipv4, 32>,
    pub ipv6: Index<Ipv6, 128>,
}

/// Two banks, one in use. A reload fills the other and then changes one bit.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Root {
    pub active: u64,
    pub banks: [Bank; 2],
}

impl Root {
    /// A packet asks once, and so sees one table throughout.
    #[inline(always)]
    pub fn bank(&self) -> &Bank {
        &self.banks[(self.active & 1) as usize]
    }
}
