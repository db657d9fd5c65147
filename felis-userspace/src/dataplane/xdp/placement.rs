//! Places the prefixes of one level in a cuckoo hash table.

use std::mem;

use felis_ebpf::table::{Address, Entry, Level};

/// The size of a table for so many prefixes. Cuckoo hashing works up to half full; this is at most
/// two fifths.
fn positions(prefixes: usize) -> usize {
    (prefixes * 5).div_ceil(2).next_power_of_two()
}

#[derive(Clone, Copy)]
pub struct SlottedPrefix<A> {
    pub prefix: A,
    pub slot: u32,
}

/// Where one level's prefixes sit under one multiplier.
pub struct Placement<A> {
    pub level: Level<A>,
    positions: Vec<Option<SlottedPrefix<A>>>,
    has_spilled: Vec<bool>,
    spills: usize,
}

impl<A: Address> Placement<A> {
    /// 2^64 over the golden ratio, which spreads a run of addresses as evenly as can be.
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    /// How many multipliers to try. Nearly every one works for any set of prefixes, so this many
    /// cannot all fail.
    const ATTEMPTS: usize = 256;
    /// How many working multipliers to compare. Regular sets of addresses suit some multipliers
    /// much better than others.
    const CANDIDATES: usize = 4;
    const MAX_EVICTIONS: usize = 500;

    pub fn best(keys: &[SlottedPrefix<A>], mask: A) -> Option<Self> {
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
            let mut evictions = 0..Self::MAX_EVICTIONS;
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

    pub fn entries(self, filler: SlottedPrefix<A>) -> impl Iterator<Item = Entry<A>> {
        self.positions
            .into_iter()
            .zip(self.has_spilled)
            .map(move |(key, has_spilled)| {
                let SlottedPrefix { prefix, slot } = key.unwrap_or(filler);
                Entry::new(prefix, slot, has_spilled)
            })
    }
}
