//! Lays out a table of source prefixes, for the program's binary search over their lengths.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, RandomState},
};

use anyhow::{Context, Result};
use felis_ebpf::{
    ip::RawAddress,
    sources::{Entry, Key, LENGTHS, Scope, SearchStep, SourceIndex},
};
use ipnet::IpNet;

/// One scope's prefixes in order, each with a value that is not zero.
pub(super) type ScopedPrefixes = (Scope, Vec<(IpNet, u32)>);

/// A table that is ready for the kernel, except for its `first_page`.
pub(super) struct SourceTable {
    pub index: SourceIndex,
    pub entries: Vec<Entry>,
}

impl SourceTable {
    /// How many salts to try. Nearly every one works.
    const ATTEMPTS: usize = 64;
    const MAX_EVICTIONS: usize = 500;

    /// `other_keys` gives what else the table is to hold, under a salt.
    pub fn build(
        scopes: &[ScopedPrefixes],
        other_keys: impl Fn(&SourceIndex) -> Vec<(Key, u32)>,
    ) -> Result<Self> {
        let steps = SearchTree::of(scopes);
        let random = RandomState::new();
        let attempt = |number| {
            let index = steps.index(random.hash_one(number));
            let mut keys = other_keys(&index);
            for (scope, prefixes) in scopes {
                steps.add_keys(&index, *scope, prefixes, &mut keys);
            }
            Self::place(index, &keys)
        };
        (0..Self::ATTEMPTS)
            .find_map(attempt)
            .context("cannot lay out the table of sources")
    }

    fn place(mut index: SourceIndex, keys: &[(Key, u32)]) -> Option<Self> {
        // Cuckoo hashing works up to half full.
        let size = (keys.len() * 5 / 2).next_power_of_two().max(64);
        index.position_mask = (size - 1).try_into().ok()?;
        let mut entries = vec![Entry::default(); size];
        for &(key, value) in keys {
            let (mut entry, mut position) = (Entry::new(key, value), index.position(key));
            let mut evictions = 0..Self::MAX_EVICTIONS;
            loop {
                entry = std::mem::replace(&mut entries[position], entry);
                if entry == Entry::default() {
                    break;
                }
                evictions.next()?;
                position = index.other_position(entry, position);
            }
        }
        Some(Self { index, entries })
    }
}

/// The steps of the search: a balanced tree of each family's lengths.
struct SearchTree {
    /// The netmask of each family and length that is in use, in order. A step is a position here.
    masks: Vec<IpNet>,
    first: [u8; 2],
    next: [[u8; 2]; LENGTHS],
}

impl SearchTree {
    fn of(scopes: &[ScopedPrefixes]) -> Self {
        let prefixes = scopes.iter().flat_map(|(_, prefixes)| prefixes);
        let masks: BTreeSet<_> = prefixes
            .map(|(prefix, _)| IpNet::new_assert(prefix.netmask(), prefix.prefix_len()))
            .collect();
        let mut steps = Self {
            masks: masks.into_iter().collect(),
            first: [SourceIndex::END; 2],
            next: [[SourceIndex::END; 2]; LENGTHS],
        };
        let ipv4 = steps.masks.partition_point(|mask| mask.addr().is_ipv4());
        steps.first = [steps.link(0, ipv4), steps.link(ipv4, steps.masks.len())];
        steps
    }

    /// Makes a tree of the steps from `start` to `end`, and returns its root.
    fn link(&mut self, start: usize, end: usize) -> u8 {
        if start == end {
            return SourceIndex::END;
        }
        // The longer of two, since hosts are the most numerous and then need no markers.
        let middle = start.midpoint(end);
        self.next[middle] = [self.link(start, middle), self.link(middle + 1, end)];
        middle.try_into().unwrap_or(SourceIndex::END)
    }

    fn index(&self, salt: u64) -> SourceIndex {
        let mut index = SourceIndex {
            salt,
            first: self.first,
            ..SourceIndex::empty()
        };
        for ((length, mask), next) in index.lengths.iter_mut().zip(&self.masks).zip(self.next) {
            let mask = mask.addr().into();
            *length = SearchStep { mask, next };
        }
        index
    }

    /// Adds the key of each prefix, and of each marker that leads the search to it.
    fn add_keys(
        &self,
        index: &SourceIndex,
        scope: Scope,
        prefixes: &[(IpNet, u32)],
        keys: &mut Vec<(Key, u32)>,
    ) {
        // The prefixes that cover the one in hand, longest last.
        let mut covering = Vec::<(IpNet, u32)>::new();
        // In order, the prefixes that share a marker follow each other, and any that is the marker.
        let mut last_keys = [None; LENGTHS];
        for &(prefix, value) in prefixes {
            while covering
                .pop_if(|(wide, _)| !wide.contains(&prefix))
                .is_some()
            {}
            covering.push((prefix, value));

            let address = RawAddress::from(prefix.addr());
            let mut step = self.first[usize::from(prefix.addr().is_ipv6())];
            while let Some(mask) = self.masks.get(usize::from(step)) {
                let (at, length) = (usize::from(step), mask.prefix_len());
                let is_hit = length <= prefix.prefix_len();
                if is_hit {
                    let key = index.key(scope, step, address.and(index.lengths[at].mask));
                    if last_keys[at].replace(key) != Some(key) {
                        let best = covering
                            .iter()
                            .rfind(|(wide, _)| wide.prefix_len() <= length);
                        keys.push((key, best.map_or(0, |(_, value)| *value)));
                    }
                }
                step = self.next[at][usize::from(is_hit)];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use felis_ebpf::sources::{MAX_PAGES, MAX_PREFIXES, PAGE_ENTRIES};

    use super::*;

    #[test]
    fn the_most_markers_fit() {
        let mut random = fastrand::Rng::with_seed(1);
        // With every length in use, a search for a /128 passes the most markers.
        let lengths = (0..128).chain(std::iter::repeat(128));
        let prefixes = lengths.take(MAX_PREFIXES).map(|length| {
            let address = Ipv6Addr::from_bits(random.u128(..));
            (IpNet::new_assert(address.into(), length).trunc(), 1)
        });
        let mut prefixes: Vec<_> = prefixes.collect();
        prefixes.sort_unstable();
        let slots = |index: &SourceIndex| (0..65_536).map(|n| (index.key_of_slot(n), 1)).collect();
        let table = SourceTable::build(&[(Scope(0), prefixes)], slots).unwrap();
        assert_eq!(table.entries.len(), MAX_PAGES as usize * PAGE_ENTRIES);
    }
}
