//! Building the next table aside: the slow part of a reload, done off the engine's thread.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, ArrayOfMaps, HashMap, MapData, PerCpuArray, PerCpuValues};
use felis_ebpf::{
    maps::{Counters, Vip, drop_flag},
    table::{Bank, Root},
};
use ipnet::IpNet;

use super::{Layout, Meter, Own, Sizes, Wanted, sys, table};

/// A table that is in the kernel, and that no packet uses yet.
pub struct Staged {
    pub(super) root: Root,
    pub(super) layout: Arc<Layout>,
    pub(super) new_slots: Vec<(u32, bool)>,
    pub(super) spared: Vec<u64>,
    /// The prefixes whose labels are to be rewritten once it is in use.
    pub relabel: Vec<IpNet>,
}

pub struct Stager {
    pub(super) maps: StagerMaps,
    pub(super) meter: Arc<Meter>,
    pub(super) sizes: Sizes,
    pub(super) exempt: BTreeSet<IpNet>,
    pub(super) root: Root,
    pub(super) layout: Arc<Layout>,
}

pub(super) struct StagerMaps {
    pub root: Array<MapData, Root>,
    pub ipv4: MapData,
    pub ipv6: MapData,
    pub counters: PerCpuArray<MapData, Counters>,
    pub labels: HashMap<MapData, u32, Vip>,
    pub barrier: ArrayOfMaps<MapData, Array<MapData, u32>>,
    pub token: Array<MapData, u32>,
}

impl Stager {
    pub fn max_prefixes(&self) -> usize {
        self.sizes.prefixes
    }

    /// Fills the idle bank, unless the table would be the same. Nothing that a packet or an operator sees changes.
    pub fn stage(&mut self, wanted: &[Wanted], own: &Own) -> Result<Option<Staged>> {
        ensure!(wanted.len() <= self.sizes.prefixes, "more prefixes than xdp.max_prefixes ({})", self.sizes.prefixes);
        let layout = self.layout.followed_by(wanted, &self.exempt, own);
        if layout == *self.layout {
            return Ok(None);
        }
        let (mut ipv4, mut ipv6) = table::build(layout.entries()).context("cannot lay out the filter's table")?;
        ensure!(
            ipv4.entries.len().max(ipv6.entries.len()) <= self.sizes.bank as usize,
            "too many of this host's own addresses lie inside VIP prefixes; raise xdp.max_prefixes and restart"
        );

        let idle = u32::from(self.root.active == 0);
        let base = idle * self.sizes.bank;
        (ipv4.index.base, ipv6.index.base) = (base, base);
        sys::write_array(&self.maps.ipv4, base, &ipv4.entries).context("cannot fill the IPv4 table")?;
        sys::write_array(&self.maps.ipv6, base, &ipv6.entries).context("cannot fill the IPv6 table")?;
        // The kernel copies the root byte by byte under running packets. This write leaves every byte that they read
        // as it is, and the commit will differ from it in one bit.
        let mut root = self.root;
        root.banks[idle as usize] = Bank { ipv4: ipv4.index, ipv6: ipv6.index };
        self.maps.root.set(0, root, 0).context("cannot fill the table's index")?;
        root.active = idle.into();

        let newcomers = wanted.iter().filter(|wanted| !self.layout.slots.contains_key(&wanted.prefix));
        let new_slots: Vec<_> = newcomers.map(|new| (layout.slots[&new.prefix].number, new.starts_closed)).collect();
        let zeros = vec![Counters::default(); aya::util::nr_cpus().map_err(|(_, error)| error)?];
        for (slot, _) in &new_slots {
            let zeros = PerCpuValues::try_from(zeros.clone())?;
            self.maps.counters.set(*slot, zeros, 0).context("cannot clear a prefix's counters")?;
        }

        let mut spared = vec![0; self.sizes.words() as usize];
        let departing = self.layout.slots.iter().filter(|(prefix, _)| !layout.slots.contains_key(prefix));
        for (_, slot) in departing.chain(&layout.slots).filter(|(_, slot)| slot.never_drop) {
            let (word, bit) = drop_flag(slot.number);
            spared[word as usize] |= bit;
        }
        let differing = layout.slots.iter().filter(|(prefix, slot)| self.layout.slots.get(prefix) != Some(slot));
        let relabel = differing.map(|(prefix, _)| *prefix).collect();
        Ok(Some(Staged { root, layout: Arc::new(layout), new_slots, spared, relabel }))
    }

    /// After the gate has committed `staged`: waits until no packet uses the old table, so that its bank and its
    /// slots can be used again.
    pub fn retire(&mut self, staged: &Staged) -> Result<()> {
        let old = std::mem::replace(&mut self.layout, staged.layout.clone());
        self.root = staged.root;
        self.meter.follow(self.layout.clone());
        for (_, slot) in old.slots.iter().filter(|(prefix, _)| !self.layout.slots.contains_key(prefix)) {
            // It has none if it could not be labelled.
            self.maps.labels.remove(&slot.number).ok();
        }
        self.maps.barrier.set(0, &self.maps.token, 0).context("cannot wait for packets to leave the old table")
    }
}
