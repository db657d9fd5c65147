//! Lays out the cuckoo table that the program searches.

use std::{cmp::Reverse, collections::BTreeSet, mem};

use felis_ebpf::table::{Address, Entry, Hasher, Index, Ipv4, Ipv6, Length};
use ipnet::IpNet;

/// One family's table, ready for the kernel.
pub struct Table<A, const N: usize> {
    pub index: Index<A, N>,
    pub entries: Vec<Entry<A>>,
}

/// How many positions a table of `prefixes` takes. Cuckoo hashing works up to half full; this is at most two fifths.
pub fn positions(prefixes: usize) -> usize {
    (prefixes * 5 / 2).next_power_of_two().max(16)
}

/// Both families' tables for prefixes and their slots. `None` is not expected to happen.
pub fn build(prefixes: impl IntoIterator<Item = (IpNet, u32)>) -> Option<(Table<Ipv4, 32>, Table<Ipv6, 128>)> {
    let (mut ipv4, mut ipv6) = (Vec::new(), Vec::new());
    for (prefix, slot) in prefixes {
        match prefix {
            IpNet::V4(prefix) => ipv4.push(Entry::new(Ipv4(prefix.addr().to_bits().into()), prefix.prefix_len(), slot)),
            IpNet::V6(prefix) => ipv6.push(Entry::new(halves(prefix.addr()), prefix.prefix_len(), slot)),
        }
    }
    Some((Table::build(&ipv4)?, Table::build(&ipv6)?))
}

#[allow(clippy::cast_possible_truncation, reason = "each half is meant to lose the other")]
fn halves(address: std::net::Ipv6Addr) -> Ipv6 {
    Ipv6 { high: (address.to_bits() >> 64) as u64, low: address.to_bits() as u64 }
}

impl<A: Address, const N: usize> Table<A, N> {
    /// Nearly every multiplier works for any set of prefixes, so this many cannot all fail.
    const ATTEMPTS: usize = 256;
    /// How many working layouts to compare. Regular sets of addresses suit some multipliers much better than others.
    const CANDIDATES: usize = 4;

    fn build(prefixes: &[Entry<A>]) -> Option<Self> {
        let size = positions(prefixes.len());
        let mut random = fastrand::Rng::with_seed(0);
        // 2^64 over the golden ratio comes first: it spreads a run of addresses as evenly as can be.
        let multipliers = std::iter::successors(Some(0x9e37_79b9_7f4a_7c15), |_| Some(random.u64(..) | 1));
        let hashers = multipliers.map(|multiplier| Hasher { multiplier, shift: (64 - size.ilog2()).into() });
        let mut best: Option<(usize, Hasher, Vec<Entry<A>>)> = None;
        let layouts = hashers.take(Self::ATTEMPTS).filter_map(|hasher| Some((hasher, place(prefixes, hasher, size)?)));
        for (hasher, entries) in layouts.take(Self::CANDIDATES) {
            let spills = entries.iter().filter(|entry| entry.spilled != 0).count();
            if best.as_ref().is_none_or(|best| spills < best.0) {
                best = Some((spills, hasher, entries));
            }
            if spills == 0 {
                break;
            }
        }
        let (_, hasher, entries) = best?;

        let mut index = Index { hasher, ..Index::default() };
        let lengths: BTreeSet<_> = prefixes.iter().filter(|p| p.bits < A::BITS).map(|p| Reverse(p.bits)).collect();
        for (length, Reverse(bits)) in index.wide.iter_mut().zip(lengths) {
            *length = Length { mask: A::mask(bits), bits: bits.into() };
            index.wide_count += 1;
        }
        Some(Self { index, entries })
    }
}

fn place<A: Address>(prefixes: &[Entry<A>], hasher: Hasher, size: usize) -> Option<Vec<Entry<A>>> {
    const MOST_EVICTIONS: usize = 500;
    let first = |entry: &Entry<A>| hasher.first(entry.address, entry.bits) as usize;
    let second = |entry: &Entry<A>| hasher.second(entry.address, entry.bits) as usize;
    let mut entries = vec![Entry::vacant(); size];

    // Every first position that can be had is taken before anything spills.
    let displaced = prefixes.iter().map(|prefix| mem::replace(&mut entries[first(prefix)], *prefix));
    let homeless: Vec<_> = displaced.filter(|entry| !entry.is_vacant()).collect();
    for mut entry in homeless {
        let mut position = second(&entry);
        for evictions in 0.. {
            mem::swap(&mut entry, &mut entries[position]);
            if entry.is_vacant() {
                break;
            } else if evictions == MOST_EVICTIONS {
                return None;
            }
            position = if position == first(&entry) { second(&entry) } else { first(&entry) };
        }
    }
    for position in 0..size {
        let home = first(&entries[position]);
        if !entries[position].is_vacant() && home != position {
            entries[home].spilled = 1;
        }
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use super::*;

    #[test]
    fn the_table_builds_at_the_limit_for_any_pattern_of_addresses() {
        let v4 = |bits: u32| IpAddr::from(Ipv4Addr::from_bits(bits));
        let v6 = |bits: u128| IpAddr::from(Ipv6Addr::from_bits(0x2001_0db8 << 96 ^ bits));
        let patterns: [&dyn Fn(u32) -> IpAddr; 8] = [
            &|n| v4(0xc612_0000 + n),
            &|n| v4(n << 16),
            &|n| v4((n >> 8) << 20 | (n & 0xff)),
            &|n| v4((n ^ n >> 7).wrapping_mul(0x2c1b_3c6d).rotate_left(13).wrapping_mul(0x297a_2d39)),
            &|n| v6(n.into()),
            &|n| v6(u128::from(n) << 64 | 0x53),
            &|n| v6(u128::from(n >> 8) << 120 | u128::from(n & 0xff) << 56),
            &|n| v6(fastrand::Rng::with_seed(n.into()).u128(..)),
        ];
        // The second count is as full as a table gets.
        for (pattern, count) in patterns.iter().flat_map(|pattern| [(pattern, 65_536), (pattern, 6_553)]) {
            let (ipv4, ipv6) = build((0..count).map(|n| (pattern(n).into(), n))).unwrap();
            for n in 0..count {
                let found = match pattern(n) {
                    IpAddr::V4(address) => ipv4.index.lookup(&ipv4.entries[..], Ipv4(address.to_bits().into())),
                    IpAddr::V6(address) => ipv6.index.lookup(&ipv6.entries[..], halves(address)),
                };
                assert_eq!(found, Some(n), "{}", pattern(n));
            }
        }
    }
}
