//! How many packets each block has dropped, by the block's number.

use std::collections::BTreeSet;

use anyhow::Result;
use aya::maps::{ArrayOfMaps, Map, MapData, PerCpuArray};
use felis_ebpf::sources::COUNTERS_PER_PAGE;

use super::sys::{self, MapKind};

type Counts = [u64; COUNTERS_PER_PAGE];

struct Page {
    map: PerCpuArray<MapData, Counts>,
    /// What to take from the kernel's counts, since one alone cannot be written.
    baselines: Vec<u64>,
}

impl Page {
    fn read(&self) -> Result<Vec<u64>> {
        let mut sums: Vec<_> = self.baselines.iter().map(|n| n.wrapping_neg()).collect();
        for of_cpu in self.map.get(&0, 0)?.iter() {
            for (sum, count) in sums.iter_mut().zip(of_cpu) {
                *sum = sum.wrapping_add(*count);
            }
        }
        Ok(sums)
    }
}

pub struct BlockCounters {
    directory: ArrayOfMaps<MapData>,
    pages: Vec<Page>,
}

impl BlockCounters {
    pub(super) fn new(directory: ArrayOfMaps<MapData>) -> Self {
        Self {
            directory,
            pages: Vec::new(),
        }
    }

    /// Makes the counters up to this number, if they are not there yet.
    pub(super) fn provide_for(&mut self, number: u32) -> Result<()> {
        while self.pages.len() <= number as usize / COUNTERS_PER_PAGE {
            let map = sys::create_map(MapKind::PerCpuArray, size_of::<Counts>(), 1)?;
            self.directory.set(self.pages.len().try_into()?, &map, 0)?;
            self.pages.push(Page {
                map: Map::PerCpuArray(map).try_into()?,
                baselines: vec![0; COUNTERS_PER_PAGE],
            });
        }
        Ok(())
    }

    /// The counts by number. Those past the end are zero.
    pub fn read(&self) -> Result<Vec<u64>> {
        let pages: Result<Vec<_>> = self.pages.iter().map(Page::read).collect();
        Ok(pages?.concat())
    }

    /// Sets the counters of blocks that have ended to zero, and returns their sum.
    pub fn clear(&mut self, numbers: &BTreeSet<u32>) -> Result<u64> {
        let mut sum = 0;
        for (first, page) in (0..).step_by(COUNTERS_PER_PAGE).zip(&mut self.pages) {
            let mut numbers = numbers
                .range(first..first + u32::try_from(COUNTERS_PER_PAGE)?)
                .peekable();
            if numbers.peek().is_some() {
                let counts = page.read()?;
                for index in numbers.map(|number| (number - first) as usize) {
                    page.baselines[index] = page.baselines[index].wrapping_add(counts[index]);
                    sum += counts[index];
                }
            }
        }
        Ok(sum)
    }

    /// Adds what a predecessor has counted.
    pub fn add(&mut self, number: u32, count: u64) -> Result<()> {
        self.provide_for(number)?;
        let page = &mut self.pages[number as usize / COUNTERS_PER_PAGE];
        let baseline = &mut page.baselines[number as usize % COUNTERS_PER_PAGE];
        *baseline = baseline.wrapping_sub(count);
        Ok(())
    }
}
