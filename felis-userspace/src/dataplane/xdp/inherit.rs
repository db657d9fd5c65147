//! Adding what a predecessor's filter has counted to this one's counters.

use std::{
    collections::BTreeMap,
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::MapData,
    programs::{TestRun, TestRunOptions, Xdp},
};
use felis_ebpf::{
    counters::{Group, Inherited},
    maps::SLOTS,
};
use ipnet::IpNet;

use super::{
    barrier::RcuBarrier,
    counters::{CounterMaps, PageId},
    meter::Meter,
};
use crate::sync::lock;

pub struct CounterImporter {
    /// The object, with the program `PROGRAM` loaded.
    pub(super) object: Arc<Mutex<Ebpf>>,
    pub(super) barrier: RcuBarrier,
}

impl CounterImporter {
    pub(super) const PROGRAM: &str = "felis_inherit";

    /// Adds the old counters to the new. Call it once the old program is on no link any more.
    /// `slots` are the predecessor's.
    pub fn import(
        mut self,
        pages: BTreeMap<PageId, OwnedFd>,
        slots: &[(IpNet, u32)],
        meter: &Meter,
    ) -> Result<()> {
        // The last packets may still be in the old program.
        self.barrier.wait()?;

        let mut maps = CounterMaps::default();
        for (id, descriptor) in pages {
            maps.add_page(id, MapData::from_fd(descriptor)?)?;
        }
        let last_slot = slots.iter().map(|(_, slot)| (*slot).min(SLOTS - 1)).max();
        let by_slot = maps.read(|_| last_slot)?;

        let layout = meter.layout();
        let mut records = Vec::new();
        for (prefix, old_slot) in slots {
            let Some((slot, counts)) = layout
                .slots
                .get(prefix)
                .zip(by_slot.get(*old_slot as usize))
            else {
                continue;
            };
            for &group in Group::ALL {
                let mut values = [0; Group::MAX_WIDTH];
                for &counter in group.counters() {
                    values[counter.index()] = counts[counter];
                }
                if values != [0; Group::MAX_WIDTH] {
                    meter.provide_for(group, slot.number)?;
                    // The fields of an `Inherited`.
                    let words = [slot.number.into(), group as u64].into_iter().chain(values);
                    records.extend(words.flat_map(u64::to_ne_bytes));
                }
            }
        }

        let object = lock(&self.object);
        let program = object.program(Self::PROGRAM);
        let program: &Xdp = program
            .context("the object lacks its program")?
            .try_into()?;
        for batch in records.chunks(Inherited::BATCH * size_of::<Inherited>()) {
            program.test_run(TestRunOptions {
                data_in: Some(batch),
                ..TestRunOptions::default()
            })?;
        }
        Ok(())
    }
}
