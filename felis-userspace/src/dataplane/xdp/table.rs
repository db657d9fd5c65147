//! Lays out the table that the program searches.

use std::net::{IpAddr, Ipv6Addr};

use felis_ebpf::{
    maps::HOLE,
    table::{Address, Entry, Index, Ipv4, Ipv6, LEVELS, Level, MARKS, MAX_STRIDE, Ranges},
};
use ipnet::IpNet;

use super::{
    levels::{self, PrefixLevel, SPARE_ENTRIES},
    placement::{Placement, SlottedPrefix},
    ranges,
};

/// One family's table, ready for the kernel.
pub struct Table<A> {
    pub index: Index<A>,
    pub entries: Vec<Entry<A>>,
}

/// The most positions that a table of `prefixes` can take: a level is at least a fifth full, and
/// ranges take at most four for each prefix.
pub fn max_positions(prefixes: usize) -> usize {
    5 * (prefixes + SPARE_ENTRIES)
}

/// An address family, from the daemon's side.
pub trait TableAddress: Address {
    /// Converts an address. `None` for one of the other family.
    fn of(address: IpAddr) -> Option<Self>;
}

impl TableAddress for Ipv4 {
    fn of(address: IpAddr) -> Option<Self> {
        match address {
            IpAddr::V4(address) => Some(Self(address.to_bits())),
            IpAddr::V6(_) => None,
        }
    }
}

impl TableAddress for Ipv6 {
    #[allow(
        clippy::cast_possible_truncation,
        reason = "each half is meant to lose the other"
    )]
    fn of(address: IpAddr) -> Option<Self> {
        let halves = |bits: u128| Self {
            high: (bits >> 64) as u64,
            low: bits as u64,
        };
        match address {
            IpAddr::V6(address) => Some(halves(Ipv6Addr::to_bits(address))),
            IpAddr::V4(_) => None,
        }
    }
}

impl<A: TableAddress> Table<A> {
    /// The table of this family's prefixes among those given, for the positions from `base` on.
    /// `None` if no multiplier works, which is not expected.
    pub fn build(prefixes: impl Iterator<Item = (IpNet, u32)>, base: u32) -> Option<Self> {
        let mut levels =
            levels::levels(prefixes.filter(|(prefix, _)| A::of(prefix.addr()).is_some()));
        // The first level stays, since it has the hosts, which get most of the packets.
        let shorter = if levels.len() > LEVELS {
            levels.drain(1..).flatten().collect()
        } else {
            Vec::new()
        };

        // With no prefixes, every address is masked down to one that is a hole.
        let empty = Level {
            base,
            ..Level::default()
        };
        let mut table = Self {
            index: Index {
                further: levels.len().saturating_sub(1).try_into().ok()?,
                has_more: levels.len() > 1 || !shorter.is_empty(),
                levels: [empty; LEVELS],
                ranges: Ranges::none(),
            },
            entries: Vec::new(),
        };
        if levels.is_empty() {
            table.entries.push(Entry::new(A::default(), HOLE, false));
        }
        for (rank, prefixes) in levels.iter().enumerate() {
            table.index.levels[rank] = table.add_level(prefixes, base)?;
        }
        if !shorter.is_empty() {
            table.index.ranges = table.add_ranges(shorter, base)?;
        }
        Some(table)
    }

    fn next_position(&self, base: u32) -> Option<u32> {
        base.checked_add(self.entries.len().try_into().ok()?)
    }

    fn add_level(&mut self, prefixes: &PrefixLevel, base: u32) -> Option<Level<A>> {
        let mask = A::of(prefixes.keys().next()?.netmask())?;
        let mut keys = Vec::new();
        for (prefix, &slot) in prefixes {
            let prefix = A::of(prefix.addr())?;
            keys.push(SlottedPrefix { prefix, slot });
        }

        let best = Placement::best(&keys, mask)?;
        let level = Level {
            base: self.next_position(base)?,
            ..best.level
        };
        self.entries.extend(best.entries(keys[0]));
        Some(level)
    }

    fn add_ranges(&mut self, prefixes: Vec<(IpNet, u32)>, base: u32) -> Option<Ranges<A>> {
        let last = prefixes.iter().map(|(prefix, _)| prefix.broadcast()).max();
        let ranges = ranges::ranges(prefixes);
        let stride = ranges.len().div_ceil(MARKS).next_power_of_two();
        let mut added = Ranges {
            base: self.next_position(base)?,
            stride: u32::try_from(stride)
                .ok()
                .filter(|stride| *stride <= MAX_STRIDE)?,
            last: A::of(last?)?,
            ..Ranges::none()
        };
        for position in 0..MARKS * stride {
            let range = ranges.get(position).or(ranges.last())?;
            let start = A::of(range.start)?;
            if position % stride == 0 {
                added.marks[position / stride] = start;
            }
            self.entries.push(Entry::new(start, range.slot, false));
        }
        Some(added)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, net::Ipv4Addr};

    use super::*;

    fn finds<A: TableAddress>(prefixes: &[IpNet]) -> Vec<Option<u32>> {
        let table = Table::<A>::build(prefixes.iter().copied().zip(0..), 0).unwrap();
        assert!(table.entries.len() <= max_positions(prefixes.len()));
        let addresses = prefixes
            .iter()
            .filter_map(|prefix| A::of(prefix.broadcast()));
        addresses
            .map(|address| table.index.lookup(&table.entries[..], address))
            .collect()
    }

    #[track_caller]
    fn assert_each_finds_its_own_slot(prefixes: &[IpNet]) {
        let found = [finds::<Ipv4>(prefixes), finds::<Ipv6>(prefixes)].concat();
        assert!(
            found.into_iter().eq((0..).map(Some).take(prefixes.len())),
            "from {}",
            prefixes[0]
        );
    }

    #[test]
    fn builds_at_the_limit() {
        let v4 = |bits: u32| IpAddr::from(Ipv4Addr::from_bits(bits));
        let v6 = |bits: u128| IpAddr::from(Ipv6Addr::from_bits(0x2001_0db8 << 96 ^ bits));
        let patterns: [&dyn Fn(u32) -> IpAddr; 8] = [
            &|n| v4(0xc612_0000 + n),
            &|n| v4(n << 16),
            &|n| v4((n >> 8) << 20 | (n & 0xff)),
            &|n| {
                v4((n ^ n >> 7)
                    .wrapping_mul(0x2c1b_3c6d)
                    .rotate_left(13)
                    .wrapping_mul(0x297a_2d39))
            },
            &|n| v6(n.into()),
            &|n| v6(u128::from(n) << 64 | 0x53),
            &|n| v6(u128::from(n >> 8) << 120 | u128::from(n & 0xff) << 56),
            &|n| v6(fastrand::Rng::with_seed(n.into()).u128(..)),
        ];

        // 6,553 and 3 are as full as a level gets.
        for (pattern, count) in patterns
            .iter()
            .flat_map(|pattern| [65_536, 6_553, 3, 1].map(|n| (pattern, n)))
        {
            assert_each_finds_its_own_slot(
                &(0..count).map(|n| pattern(n).into()).collect::<Vec<_>>(),
            );
        }
    }

    #[test]
    fn address_run_packs_densely() {
        let run =
            (0..65_536).map(|n| (IpAddr::from(Ipv4Addr::from_bits(0xc612_0001 + n)).into(), n));
        assert_eq!(
            Table::<Ipv4>::build(run, 0).unwrap().entries.len(),
            2 * 65_536
        );
    }

    #[test]
    fn longest_match_at_every_edge() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            // Few bits differ, so that prefixes nest and touch, also at both ends of the space.
            let mut prefix = || {
                let bits = (random.u32(..) & 0x8101_0183) ^ [0, u32::MAX][random.usize(..2)];
                IpNet::new_assert(Ipv4Addr::from_bits(bits).into(), random.u8(1..=32)).trunc()
            };
            let prefixes: BTreeSet<_> = (0..=seed).map(|_| prefix()).collect();
            let slotted = || prefixes.iter().copied().zip(0..);
            let table = Table::<Ipv4>::build(slotted(), 0).unwrap();

            let ends = prefixes
                .iter()
                .flat_map(|net| [net.addr(), net.broadcast()]);
            for Ipv4(end) in ends.filter_map(Ipv4::of) {
                for bits in [end.wrapping_sub(1), end, end.wrapping_add(1)] {
                    let address = IpAddr::from(Ipv4Addr::from_bits(bits));
                    let longest = slotted()
                        .filter(|(prefix, _)| prefix.contains(&address))
                        .max_by_key(|(prefix, _)| prefix.prefix_len());
                    assert_eq!(
                        table
                            .index
                            .lookup(&table.entries[..], Ipv4(bits))
                            .unwrap_or(HOLE),
                        longest.map_or(HOLE, |(_, slot)| slot),
                        "{address} with seed {seed}"
                    );
                }
            }
        }
    }

    #[test]
    fn the_most_prefixes_fit_with_many_lengths() {
        let prefixes = (0..65_536).zip((49..=128).cycle()).map(|(number, length)| {
            let start = Ipv6Addr::from_bits(0x2001_0db8 << 96 | number << 80);
            IpNet::new_assert(start.into(), length)
        });
        assert_each_finds_its_own_slot(&prefixes.collect::<Vec<_>>());
    }

    #[test]
    fn every_length_can_be_in_use_at_once() {
        for zero in [IpAddr::from([0; 4]), IpAddr::from([0; 16])] {
            let nested = (0..).map_while(|length| IpNet::new(zero, length).ok());
            assert_each_finds_its_own_slot(&nested.collect::<Vec<_>>());
        }
    }
}
