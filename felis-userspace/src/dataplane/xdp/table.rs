//! Lays out the cuckoo tables that the program searches.

use std::{
    mem,
    net::{IpAddr, Ipv6Addr},
};

use felis_ebpf::{
    maps::HOLE,
    table::{Address, Entry, Index, Ipv4, Ipv6, Level},
};
use ipnet::IpNet;

use super::levels::{self, SPARE_ENTRIES};

/// One family's table, ready for the kernel.
pub struct Table<A, const N: usize> {
    pub index: Index<A, N>,
    pub entries: Vec<Entry<A>>,
}

/// The most positions that a table of `prefixes` can take: a level is at least a fifth full.
pub fn most_positions(prefixes: usize) -> usize {
    5 * (prefixes + SPARE_ENTRIES)
}

/// Cuckoo hashing works up to half full; this is at most two fifths.
fn positions(prefixes: usize) -> usize {
    (prefixes * 5).div_ceil(2).next_power_of_two()
}

/// An address family, from the daemon's side.
pub trait TableAddress: Address {
    /// `None` for an address of the other family.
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

impl<A: TableAddress, const N: usize> Table<A, N> {
    /// The table of this family's prefixes among those given, for the positions from `base` on.
    /// `None` is not expected to happen.
    pub fn build(prefixes: impl Iterator<Item = (IpNet, u32)>, base: u32) -> Option<Self> {
        let levels = levels::levels(prefixes.filter(|(prefix, _)| A::of(prefix.addr()).is_some()));
        // With no prefixes, every address is masked down to one that is a hole.
        let empty = Level {
            multiplier: 0,
            shift: 0,
            base,
            mask: A::default(),
        };
        let mut index = Index {
            further: levels.len().saturating_sub(1) as u64,
            levels: [empty; N],
        };
        let mut entries = Vec::new();
        if levels.is_empty() {
            entries.push(Entry::new(A::default(), HOLE, false));
        }

        for (level, prefixes) in index.levels.iter_mut().zip(levels) {
            let mask = A::of(prefixes.keys().next()?.netmask())?;
            let keys: Vec<_> = prefixes
                .iter()
                .filter_map(|(prefix, &slot)| {
                    Some(SlottedPrefix {
                        prefix: A::of(prefix.addr())?,
                        slot,
                    })
                })
                .collect();
            let best = Placement::best(&keys, mask)?;
            *level = Level {
                base: base + u32::try_from(entries.len()).ok()?,
                ..best.level
            };
            entries.extend(best.entries(keys[0]));
        }
        Some(Self { index, entries })
    }
}

#[derive(Clone, Copy)]
struct SlottedPrefix<A> {
    prefix: A,
    slot: u32,
}

/// Where one level's prefixes sit under one multiplier.
struct Placement<A> {
    level: Level<A>,
    positions: Vec<Option<SlottedPrefix<A>>>,
    has_spilled: Vec<bool>,
    spills: usize,
}

impl<A: Address> Placement<A> {
    /// 2^64 over the golden ratio, which spreads a run of addresses as evenly as can be.
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    /// Nearly every multiplier works for any set of prefixes, so this many cannot all fail.
    const ATTEMPTS: usize = 256;
    /// How many that work to compare. Regular sets of addresses suit some multipliers much better
    /// than others.
    const CANDIDATES: usize = 4;
    const MOST_EVICTIONS: usize = 500;

    fn best(keys: &[SlottedPrefix<A>], mask: A) -> Option<Self> {
        let shift = 64 - positions(keys.len()).ilog2();
        let mut random = fastrand::Rng::with_seed(0);
        // A run of addresses often fits half the room without one collision, and then takes half as
        // much of the cache.
        let compact = Self::new(
            keys,
            Level {
                multiplier: Self::GOLDEN,
                shift: shift + 1,
                base: 0,
                mask,
            },
        );

        if let Some(compact) = compact.filter(|compact| compact.spills == 0) {
            return Some(compact);
        }
        let multipliers = std::iter::successors(Some(Self::GOLDEN), |_| Some(random.u64(..) | 1));
        let levels = multipliers.take(Self::ATTEMPTS).map(|multiplier| Level {
            multiplier,
            shift,
            base: 0,
            mask,
        });
        let mut candidates = levels
            .filter_map(|level| Self::new(keys, level))
            .take(Self::CANDIDATES);
        let first = candidates.next()?;
        if first.spills == 0 {
            Some(first)
        } else {
            candidates.chain([first]).min_by_key(|other| other.spills)
        }
    }

    fn new(keys: &[SlottedPrefix<A>], level: Level<A>) -> Option<Self> {
        let first = |key: SlottedPrefix<A>| level.first(key.prefix) as usize;
        let second = |key: SlottedPrefix<A>| level.second(key.prefix) as usize;
        let mut positions = vec![None; 1 << (64 - level.shift)];

        // Every first position that can be had is taken before anything spills.
        let displaced: Vec<_> = keys
            .iter()
            .filter_map(|key| positions[first(*key)].replace(*key))
            .collect();
        for mut key in displaced {
            let mut at = second(key);
            let mut evictions = 0..Self::MOST_EVICTIONS;
            while let Some(evicted) = positions[at].replace(key) {
                evictions.next()?;
                key = evicted;
                at = if at == first(key) {
                    second(key)
                } else {
                    first(key)
                };
            }
        }

        let mut has_spilled = vec![false; positions.len()];
        let mut spills = 0;
        for (at, key) in positions.iter().enumerate() {
            if let Some(home) = key.map(first).filter(|home| *home != at) {
                spills += usize::from(!mem::replace(&mut has_spilled[home], true));
            }
        }
        Some(Self {
            level,
            positions,
            has_spilled,
            spills,
        })
    }

    fn entries(self, filler: SlottedPrefix<A>) -> impl Iterator<Item = Entry<A>> {
        self.positions
            .into_iter()
            .zip(self.has_spilled)
            .map(move |(key, has_spilled)| {
                let SlottedPrefix { prefix, slot } = key.unwrap_or(filler);
                Entry::new(prefix, slot, has_spilled)
            })
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn finds<A: TableAddress, const N: usize>(prefixes: &[IpNet]) -> Vec<Option<u32>> {
        let table = Table::<A, N>::build(prefixes.iter().copied().zip(0..), 0).unwrap();
        assert!(table.entries.len() <= most_positions(prefixes.len()));
        let addresses = prefixes
            .iter()
            .filter_map(|prefix| A::of(prefix.broadcast()));
        addresses
            .map(|address| table.index.lookup(&table.entries[..], address))
            .collect()
    }

    #[track_caller]
    fn assert_each_finds_its_own_slot(prefixes: &[IpNet]) {
        let found = [finds::<Ipv4, 33>(prefixes), finds::<Ipv6, 129>(prefixes)].concat();
        assert!(
            found.into_iter().eq((0..).map(Some).take(prefixes.len())),
            "from {}",
            prefixes[0]
        );
    }

    #[test]
    fn the_table_builds_at_the_limit_for_any_pattern_of_addresses() {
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
    fn a_run_of_addresses_takes_two_positions_each_at_the_limit() {
        let run =
            (0..65_536).map(|n| (IpAddr::from(Ipv4Addr::from_bits(0xc612_0001 + n)).into(), n));
        assert_eq!(
            Table::<Ipv4, 33>::build(run, 0).unwrap().entries.len(),
            2 * 65_536
        );
    }

    #[test]
    fn every_length_can_be_in_use_at_once() {
        for zero in [IpAddr::from([0; 4]), IpAddr::from([0; 16])] {
            let nested = (0..).map_while(|length| IpNet::new(zero, length).ok());
            assert_each_finds_its_own_slot(&nested.collect::<Vec<_>>());
        }
    }
}
