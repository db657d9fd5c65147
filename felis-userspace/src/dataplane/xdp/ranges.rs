//! Turns prefixes, which may nest, into ranges of addresses that do not overlap.

use std::net::IpAddr;

use felis_ebpf::maps::HOLE;
use ipnet::IpNet;

/// The addresses from `start` until the next range starts.
#[derive(Debug, PartialEq)]
pub struct Range {
    pub start: IpAddr,
    pub slot: u32,
}

/// One family's ranges in order, up to two for each prefix. Each has the slot of the longest prefix
/// that covers it, and those between prefixes are holes.
pub fn ranges(mut prefixes: Vec<(IpNet, u32)>) -> Vec<Range> {
    // A prefix comes before those that lie inside it.
    prefixes.sort_unstable();
    let mut sweep = Sweep::default();
    for (prefix, slot) in prefixes {
        sweep.leave_until(|around| around.contains(&prefix));
        sweep.begin(prefix.addr(), slot);
        sweep.inside.push((prefix, slot));
    }
    sweep.leave_until(|_| false);
    sweep.ranges
}

/// A walk through the addresses, from the lowest up.
#[derive(Default)]
struct Sweep {
    ranges: Vec<Range>,
    /// The prefixes that cover the current address, longest last.
    inside: Vec<(IpNet, u32)>,
}

impl Sweep {
    fn leave_until(&mut self, stays: impl Fn(&IpNet) -> bool) {
        while let Some((left, _)) = self.inside.pop_if(|(prefix, _)| !stays(prefix)) {
            let slot = self.inside.last().map_or(HOLE, |(_, slot)| *slot);
            if let Some(next) = successor(left.broadcast()) {
                self.begin(next, slot);
            }
        }
    }

    fn begin(&mut self, start: IpAddr, slot: u32) {
        self.ranges.pop_if(|last| last.start == start);
        if self.ranges.last().is_none_or(|last| last.slot != slot) {
            self.ranges.push(Range { start, slot });
        }
    }
}

fn successor(address: IpAddr) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(address) => IpAddr::V4(address.to_bits().checked_add(1)?.into()),
        IpAddr::V6(address) => IpAddr::V6(address.to_bits().checked_add(1)?.into()),
    })
}

#[test]
fn nested_prefix_splits_range() {
    let prefixes = [
        "255.255.255.0/24",
        "198.51.100.0/24",
        "198.51.100.0/30",
        "198.51.100.16/28",
        "198.51.100.255/32",
    ];
    let prefixes = prefixes.map(|prefix| prefix.parse().unwrap());
    let expected = [
        ("198.51.100.0", 2),
        ("198.51.100.4", 1),
        ("198.51.100.16", 3),
        ("198.51.100.32", 1),
        ("198.51.100.255", 4),
        ("198.51.101.0", HOLE),
        ("255.255.255.0", 0),
    ];
    assert_eq!(
        ranges(prefixes.into_iter().zip(0..).collect()),
        expected.map(|(start, slot)| Range {
            start: start.parse().unwrap(),
            slot
        })
    );
}
