//! Sorts prefixes into as few levels as there is room for, since a packet pays for each level that
//! it tries.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use ipnet::IpNet;

/// How many entries a family may spend on spelling wide prefixes out as longer ones. This many
/// still fit in a processor's own cache.
pub const SPARE_ENTRIES: usize = 4096;

/// Prefixes of one length, and their slots.
pub type PrefixLevel = HashMap<IpNet, u32>;

/// One family's levels, longest first. A length joins the level before it if its prefixes can be
/// spelled out at that level's length (controlled prefix expansion).
pub fn levels(prefixes: impl IntoIterator<Item = (IpNet, u32)>) -> Vec<PrefixLevel> {
    let mut by_length: BTreeMap<_, PrefixLevel> = BTreeMap::new();
    for (prefix, slot) in prefixes {
        by_length
            .entry(Reverse(prefix.prefix_len()))
            .or_default()
            .insert(prefix, slot);
    }

    let mut levels = Vec::<(u8, PrefixLevel)>::new();
    let mut spare = SPARE_ENTRIES;
    for (Reverse(length), prefixes) in by_length {
        let cost = |longer: u8| {
            (1_usize.checked_shl((longer - length).into())? - 1).checked_mul(prefixes.len())
        };
        let left = levels
            .last()
            .and_then(|(longer, _)| spare.checked_sub(cost(*longer)?));
        let (Some(left), Some((longer, level))) = (left, levels.last_mut()) else {
            levels.push((length, prefixes));
            continue;
        };
        spare = left;
        for (prefix, slot) in prefixes {
            for part in prefix.subnets(*longer).into_iter().flatten() {
                // What is there already is a longer match.
                level.entry(part).or_insert(slot);
            }
        }
    }
    levels.into_iter().map(|(_, level)| level).collect()
}

#[test]
fn near_lengths_share_a_level() {
    let prefixes = [
        "198.51.100.7/32",
        "198.51.100.0/28",
        "198.51.100.0/24",
        "198.18.0.0/15",
        "198.16.0.0/13",
    ];
    let levels = levels(
        prefixes
            .map(|prefix| prefix.parse().unwrap())
            .into_iter()
            .zip(0..),
    );
    assert_eq!(
        levels.iter().map(PrefixLevel::len).collect::<Vec<_>>(),
        [256, 4]
    );

    let slot = |level: usize, prefix: &str| levels[level][&prefix.parse().unwrap()];
    assert_eq!(
        ["198.51.100.7/32", "198.51.100.8/32", "198.51.100.16/32"].map(|host| slot(0, host)),
        [0, 1, 2]
    );
    assert_eq!(
        ["198.18.0.0/15", "198.20.0.0/15"].map(|wide| slot(1, wide)),
        [3, 4]
    );
}
