//! Reading the counters.

use std::{
    io,
    sync::{Arc, PoisonError, RwLock, atomic::Ordering::Relaxed},
};

use aya::maps::MapData;
use felis_ebpf::maps::Counters;
use ipnet::IpNet;

use super::{
    layout::{ClosedSlots, Layout},
    sys,
};

pub struct Meter {
    counters: MapData,
    closed: ClosedSlots,
    layout: RwLock<Arc<Layout>>,
}

/// Every prefix's counters at one moment, summed over the CPUs.
#[derive(Default)]
pub struct TrafficReading {
    layout: Arc<Layout>,
    by_slot: Vec<Counters>,
    closed: ClosedSlots,
}

impl Meter {
    pub(super) fn new(counters: MapData, closed: ClosedSlots) -> Self {
        Self {
            counters,
            closed,
            layout: RwLock::default(),
        }
    }

    pub(super) fn follow(&self, layout: Arc<Layout>) {
        *self.layout.write().unwrap_or_else(PoisonError::into_inner) = layout;
    }

    pub fn read(&self) -> io::Result<TrafficReading> {
        // Held throughout, so that no slot passes to another prefix in the middle of a reading.
        let layout = self.layout.read().unwrap_or_else(PoisonError::into_inner);
        let count = layout
            .slots
            .values()
            .map(|slot| slot.number as usize + 1)
            .max()
            .unwrap_or(0);
        let mut by_slot = Vec::with_capacity(count);
        sys::read_per_cpu_array(&self.counters, count, |cpus: &[Counters]| {
            by_slot.push(sum(cpus.iter().copied()));
        })?;
        Ok(TrafficReading {
            layout: layout.clone(),
            by_slot,
            closed: self.closed.clone(),
        })
    }
}

impl TrafficReading {
    pub fn of(&self, prefix: &IpNet) -> Option<Counters> {
        self.by_slot
            .get(self.layout.slots.get(prefix)?.number as usize)
            .copied()
    }

    pub fn total<'a>(&self, prefixes: impl IntoIterator<Item = &'a IpNet>) -> Counters {
        sum(prefixes.into_iter().filter_map(|prefix| self.of(prefix)))
    }

    pub fn grand_total(&self) -> Counters {
        self.total(self.layout.slots.keys())
    }

    /// Whether the filter drops the prefix's packets at this moment.
    pub fn drops(&self, prefix: &IpNet) -> bool {
        let slot = self
            .layout
            .slots
            .get(prefix)
            .filter(|slot| !slot.never_drop);
        slot.and_then(|slot| self.closed.get(slot.number as usize))
            .is_some_and(|closed| closed.load(Relaxed))
    }
}

fn sum(counters: impl Iterator<Item = Counters>) -> Counters {
    counters.fold(Counters::default(), |a, b| Counters {
        passed_packets: a.passed_packets.wrapping_add(b.passed_packets),
        passed_bytes: a.passed_bytes.wrapping_add(b.passed_bytes),
        dropped_packets: a.dropped_packets.wrapping_add(b.dropped_packets),
        dropped_bytes: a.dropped_bytes.wrapping_add(b.dropped_bytes),
    })
}
