//! Reading the counters.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Result;
use felis_ebpf::{counters::Group, maps::Counters};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    block_counters::BlockCounters,
    counters::{self, CounterMaps, Counts, PageId},
    layout::{ClosedSlots, Layout, Slot},
    root::SharedWords,
};
use crate::{clock::Moment, sync::lock};

pub struct Meter {
    /// The counters' maps. They are locked throughout a reading, so that no slot is cleared for
    /// another prefix meanwhile.
    pub(super) maps: Mutex<CounterMaps>,
    pub blocked: Mutex<BlockCounters>,
    closed: ClosedSlots,
    layout: Mutex<Arc<Layout>>,
    root: SharedWords,
}

/// The frames that may be IP, and whose destination the filter could not find.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct UnreadableFrames {
    pub count: u64,
    /// When the last one came, in nanoseconds on the monotonic clock.
    last_at: u64,
}

impl UnreadableFrames {
    pub fn has_come_within(self, span: Duration) -> bool {
        let age = Moment::from(Instant::now())
            .nanoseconds()
            .saturating_sub(self.last_at);
        self.count > 0 && Duration::from_nanos(age) < span
    }
}

/// Every prefix's counters at one moment, summed over the CPUs.
#[derive(Default)]
pub struct TrafficReading {
    layout: Arc<Layout>,
    by_slot: Vec<Counts>,
    closed: ClosedSlots,
}

impl Meter {
    pub(super) fn new(
        maps: CounterMaps,
        blocked: BlockCounters,
        closed: ClosedSlots,
        root: SharedWords,
    ) -> Self {
        Self {
            maps: Mutex::new(maps),
            blocked: Mutex::new(blocked),
            root,
            closed,
            layout: Mutex::default(),
        }
    }

    pub(super) fn set_layout(&self, layout: Arc<Layout>) {
        *lock(&self.layout) = layout;
    }

    pub(super) fn layout(&self) -> Arc<Layout> {
        lock(&self.layout).clone()
    }

    pub(super) fn provide_for(&self, group: Group, slot: u32) -> Result<()> {
        lock(&self.maps).provide_for(group, slot)
    }

    /// The prefixes whose slots `is_wanted` picks.
    fn prefixes_where(&self, is_wanted: impl Fn(&Slot) -> bool) -> BTreeSet<IpNet> {
        let layout = self.layout();
        let wanted = layout.slots.iter().filter(|(_, slot)| is_wanted(slot));
        wanted.map(|(prefix, _)| *prefix).collect()
    }

    /// The prefixes that the blocks for all VIPs leave alone.
    pub fn own_addresses(&self) -> BTreeSet<IpNet> {
        self.prefixes_where(|slot| slot.is_own_address)
    }

    /// The prefixes whose `filter` has no effect.
    pub fn unfiltered_prefixes(&self) -> BTreeSet<IpNet> {
        self.prefixes_where(|slot| slot.never_drop)
    }

    /// The prefixes that every block leaves alone.
    pub fn exempt_prefixes(&self) -> BTreeSet<IpNet> {
        self.prefixes_where(|slot| slot.is_exempt)
    }

    pub fn read(&self) -> Result<TrafficReading> {
        let maps = lock(&self.maps);
        let layout = self.layout();
        let by_slot = maps.read(|group| {
            let slots = layout.slots.values();
            let counted = slots.filter(|slot| group != Group::Relayed || slot.keeps_connections);
            counted.map(|slot| slot.number).max()
        })?;
        Ok(TrafficReading {
            layout,
            by_slot,
            closed: self.closed.clone(),
        })
    }

    pub fn unreadable(&self) -> UnreadableFrames {
        let unreadable = self.root.unreadable();
        UnreadableFrames {
            count: unreadable.frames.get(),
            last_at: unreadable.last_at.get(),
        }
    }

    /// Adds a predecessor's count.
    pub fn inherit_unreadable(&self, inherited: UnreadableFrames) {
        let unreadable = self.root.unreadable();
        unreadable.frames.add(inherited.count);
        unreadable
            .last_at
            .set(unreadable.last_at.get().max(inherited.last_at));
    }

    pub fn keeps_connections(&self) -> bool {
        self.layout()
            .slots
            .values()
            .any(|slot| slot.keeps_connections)
    }

    pub fn slots(&self) -> Vec<(IpNet, u32)> {
        let layout = self.layout();
        let slots = layout.slots.iter();
        slots.map(|(prefix, slot)| (*prefix, slot.number)).collect()
    }

    pub fn descriptors(&self) -> io::Result<BTreeMap<PageId, OwnedFd>> {
        lock(&self.maps).descriptors()
    }
}

impl TrafficReading {
    fn slot(&self, prefix: &IpNet) -> Option<&Slot> {
        self.layout.slots.get(prefix)
    }

    /// The sum over those of the prefixes for which the group is counted. `None` if there are none.
    pub fn counts<'a>(
        &self,
        group: Group,
        prefixes: impl IntoIterator<Item = &'a IpNet>,
    ) -> Option<Counts> {
        let mut sum: Option<Counts> = None;
        for slot in prefixes.into_iter().filter_map(|prefix| self.slot(prefix)) {
            let counts = self.by_slot[slot.number as usize];
            if counters::is_counted(group, slot, &counts) {
                *sum.get_or_insert_default() += counts;
            }
        }
        sum
    }

    /// The sum of every counter over these prefixes.
    pub fn sum<'a>(&self, prefixes: impl IntoIterator<Item = &'a IpNet>) -> Counts {
        self.counts(Group::Traffic, prefixes).unwrap_or_default()
    }

    pub fn of(&self, prefix: &IpNet) -> Option<Counters> {
        self.counts(Group::Traffic, [prefix]).map(Into::into)
    }

    pub fn total<'a>(&self, prefixes: impl IntoIterator<Item = &'a IpNet>) -> Counters {
        self.sum(prefixes).into()
    }

    /// The prefixes that are counted.
    pub fn prefixes(&self) -> impl Iterator<Item = &IpNet> {
        self.layout.slots.keys()
    }

    pub fn grand_total(&self) -> Counters {
        self.total(self.prefixes())
    }

    pub fn never_drops(&self, prefix: &IpNet) -> bool {
        self.slot(prefix).is_some_and(|slot| slot.never_drop)
    }

    /// Whether the filter drops the prefix's packets at this moment.
    pub fn drops(&self, prefix: &IpNet) -> bool {
        let slot = self.slot(prefix).filter(|slot| !slot.never_drop);
        slot.and_then(|slot| self.closed.get(slot.number as usize))
            .is_some_and(|closed| closed.load(Relaxed))
    }
}
