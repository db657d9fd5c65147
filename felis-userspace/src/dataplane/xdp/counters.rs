//! The kernel's maps of counters, in the same way for every [`Group`].

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    ops::{AddAssign, Index, IndexMut},
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Result, bail};
use aya::maps::{ArrayOfMaps, Map, MapData, PerCpuArray, PerCpuValues};
use felis_ebpf::{
    counters::{Counter, Group},
    maps::Counters,
    tap::Verdict,
};

use super::{
    layout::Slot,
    sys::{self, MapKind},
};

/// A value for every counter.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts([u64; Counter::ALL.len()]);

impl Index<Counter> for Counts {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for Counts {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        for (sum, count) in self.0.iter_mut().zip(other.0) {
            *sum = sum.wrapping_add(count);
        }
    }
}

impl Counts {
    /// The packets that a `filter` or a block has dropped, for any reason.
    pub fn filtered_packets(&self) -> u64 {
        let counters = Verdict::ALL.into_iter().filter_map(Verdict::filter_counter);
        counters.map(|counter| self[counter]).sum()
    }

    /// The packets that have arrived, whatever became of them.
    pub fn all_packets(&self) -> u64 {
        self[Counter::PassedPackets]
            + self[Counter::DroppedPackets]
            + self[Counter::RelayedOut]
            + self.filtered_packets()
    }
}

impl From<Counts> for Counters {
    fn from(counts: Counts) -> Self {
        Self {
            passed_packets: counts[Counter::PassedPackets],
            passed_bytes: counts[Counter::PassedBytes],
            dropped_packets: counts[Counter::DroppedPackets],
            dropped_bytes: counts[Counter::DroppedBytes],
        }
    }
}

/// The name of a group's map in the object.
pub(super) fn map_name(group: Group) -> &'static str {
    match group {
        Group::Traffic => "felis_counters",
        Group::Relayed => "felis_relayed",
        Group::Filtered => "felis_filtered",
    }
}

/// Whether the slot has this group. One without a `filter` gains `Filtered` with the first packet
/// that a block drops, so that a block adds no series to the VIPs that it never touches.
pub(super) fn is_counted(group: Group, slot: &Slot, counts: &Counts) -> bool {
    match group {
        Group::Traffic => true,
        Group::Relayed => slot.keeps_connections,
        Group::Filtered => slot.filter.is_some() || counts[Counter::FilteredBySource] > 0,
    }
}

/// One per-CPU array: its group, and its number among that group's.
pub type PageId = (Group, u32);

#[derive(Default)]
pub(super) struct CounterMaps {
    pages: BTreeMap<PageId, Box<dyn Page>>,
    /// The map of maps of each group that is split into pages.
    directories: BTreeMap<Group, ArrayOfMaps<MapData>>,
}

impl CounterMaps {
    /// Takes a group's map from the object.
    pub fn add_group(&mut self, group: Group, map: Map) -> Result<()> {
        match map {
            Map::PerCpuArray(map) => self.add_page((group, 0), map)?,
            directory => drop(self.directories.insert(group, directory.try_into()?)),
        }
        Ok(())
    }

    pub fn add_page(&mut self, id: PageId, map: MapData) -> Result<()> {
        self.pages.insert(id, open(map)?);
        Ok(())
    }

    /// Makes the page that the slot counts in, if it is not there yet.
    pub fn provide_for(&mut self, group: Group, slot: u32) -> Result<()> {
        let number = slot / group.slots_per_page();
        if let Some(directory) = self.directories.get_mut(&group)
            && let Entry::Vacant(entry) = self.pages.entry((group, number))
        {
            let value_size = group.width() * size_of::<u64>();
            let map = sys::create_map(MapKind::PerCpuArray, value_size, group.slots_per_page())?;
            directory.set(number, &map, 0)?;
            entry.insert(open(map)?);
        }
        Ok(())
    }

    pub fn clear(&mut self, slot: u32) -> Result<()> {
        for &group in Group::ALL {
            let size = group.slots_per_page();
            if let Some(page) = self.pages.get_mut(&(group, slot / size)) {
                page.clear(slot % size)?;
            }
        }
        Ok(())
    }

    /// The counts by slot, summed over the CPUs. Each group is read as far as `last_slot` says.
    pub fn read(&self, last_slot: impl Fn(Group) -> Option<u32>) -> Result<Vec<Counts>> {
        let length = |group| last_slot(group).map_or(0, |slot| slot as usize + 1);
        let mut by_slot = vec![Counts::default(); length(Group::Traffic)];
        for (&(group, number), page) in &self.pages {
            let size = group.slots_per_page() as usize;
            let mut pages = by_slot[..length(group)].chunks_mut(size);
            if let Some(counts) = pages.nth(number as usize) {
                page.add_to(counts, group)?;
            }
        }
        Ok(by_slot)
    }

    pub fn descriptors(&self) -> io::Result<BTreeMap<PageId, OwnedFd>> {
        let pages = self.pages.iter();
        pages
            .map(|(id, page)| Ok((*id, page.data().fd().as_fd().try_clone_to_owned()?)))
            .collect()
    }
}

/// A per-CPU array of counters. A predecessor's may be narrower than its group is now.
trait Page: Send {
    fn data(&self) -> &MapData;
    fn clear(&mut self, index: u32) -> Result<()>;
    /// Adds as many elements as there are `sums`.
    fn add_to(&self, sums: &mut [Counts], group: Group) -> Result<()>;
}

fn open(map: MapData) -> Result<Box<dyn Page>> {
    let width = map.info()?.value_size() as usize / size_of::<u64>();
    let map = Map::PerCpuArray(map);
    Ok(match width {
        1 => Box::new(PageOf::<1>(map)),
        2 => Box::new(PageOf::<2>(map)),
        3 => Box::new(PageOf::<3>(map)),
        4 => Box::new(PageOf::<4>(map)),
        5 => Box::new(PageOf::<5>(map)),
        6 => Box::new(PageOf::<6>(map)),
        7 => Box::new(PageOf::<7>(map)),
        Group::MAX_WIDTH => Box::new(PageOf::<{ Group::MAX_WIDTH }>(map)),
        _ => bail!("a map has {width} counters for each slot"),
    })
}

struct PageOf<const WIDTH: usize>(Map);

impl<const WIDTH: usize> Page for PageOf<WIDTH> {
    fn data(&self) -> &MapData {
        let Map::PerCpuArray(data) = &self.0 else {
            unreachable!("`open` makes nothing else")
        };
        data
    }

    fn clear(&mut self, index: u32) -> Result<()> {
        let zeros = PerCpuValues::try_from(vec![[0_u64; WIDTH]; sys::cpus()?])?;
        Ok(PerCpuArray::try_from(&mut self.0)?.set(index, zeros, 0)?)
    }

    fn add_to(&self, sums: &mut [Counts], group: Group) -> Result<()> {
        let count = sums.len();
        let mut add = |index: usize, per_cpu: &[[u64; WIDTH]]| {
            for values in per_cpu {
                for (counter, value) in group.counters().iter().zip(values) {
                    sums[index][*counter] = sums[index][*counter].wrapping_add(*value);
                }
            }
        };
        match sys::read_per_cpu_array(self.data(), count, &mut add) {
            // Per-CPU arrays got batches only in Linux 5.13.
            Err(error) if error.raw_os_error() == Some(sys::ENOTSUPP) => {
                let array = PerCpuArray::try_from(&self.0)?;
                for (index, per_cpu) in array.iter().take(count).enumerate() {
                    add(index, &per_cpu?);
                }
                Ok(())
            }
            result => Ok(result?),
        }
    }
}
