//! Building the next table aside: the slow part of a reload, done off the engine's thread.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, ArrayOfMaps, HashMap, MapData, PerCpuArray, PerCpuValues};
use felis_ebpf::{
    maps::{Counters, Vip},
    table::Bank,
};
use ipnet::IpNet;

use super::{FilterPrefix, HostAddresses, Layout, Meter, Sizes, root::BankId, sys, table::Table};

/// A table whose entries are in the kernel, and that no packet uses yet.
pub struct Staged {
    pub(super) bank_id: BankId,
    pub(super) bank: Bank,
    pub(super) layout: Arc<Layout>,
    pub(super) changes: Vec<SlotChange>,
}

/// A prefix that is new, or that has another VIP or exemption than before.
pub(super) struct SlotChange {
    pub prefix: IpNet,
    pub slot: u32,
    pub never_drop: bool,
    /// `None` unless it is new.
    pub starts_closed: Option<bool>,
}

impl Staged {
    /// The prefixes whose labels are to be rewritten once it is in use.
    pub fn to_relabel(&self) -> Vec<IpNet> {
        self.changes.iter().map(|change| change.prefix).collect()
    }
}

pub struct Stager {
    pub(super) maps: StagerMaps,
    pub(super) meter: Arc<Meter>,
    pub(super) sizes: Sizes,
    pub(super) exempt: BTreeSet<IpNet>,
    /// The bank that is in use, and its layout.
    pub(super) active: BankId,
    pub(super) layout: Arc<Layout>,
}

pub(super) struct StagerMaps {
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
    pub fn stage(
        &mut self,
        wanted: &[FilterPrefix],
        own: &HostAddresses,
    ) -> Result<Option<Staged>> {
        ensure!(
            wanted.len() <= self.sizes.prefixes,
            "more prefixes than xdp.max_prefixes ({})",
            self.sizes.prefixes
        );
        let layout = self.layout.followed_by(wanted, &self.exempt, own);
        (layout != *self.layout)
            .then(|| self.fill(layout, wanted))
            .transpose()
    }

    pub(super) fn fill(&mut self, layout: Layout, wanted: &[FilterPrefix]) -> Result<Staged> {
        let bank_id = self.active.other();
        let base = bank_id as u32 * self.sizes.bank;
        let tables = Table::build(layout.entries(), base).zip(Table::build(layout.entries(), base));
        let (ipv4, ipv6) = tables.context("cannot lay out the filter's table")?;
        ensure!(
            ipv4.entries.len().max(ipv6.entries.len()) <= self.sizes.bank as usize,
            "too many of this host's own addresses lie inside VIP prefixes; raise xdp.max_prefixes and restart"
        );
        sys::write_array(&self.maps.ipv4, base, &ipv4.entries)
            .context("cannot fill the IPv4 table")?;
        sys::write_array(&self.maps.ipv6, base, &ipv6.entries)
            .context("cannot fill the IPv6 table")?;

        let changes = wanted.iter().filter_map(
            |&FilterPrefix {
                 prefix,
                 starts_closed,
                 ..
             }| {
                let old = self.layout.slots.get(&prefix);
                let new = layout.slots.get(&prefix)?;
                let starts_closed = old.is_none().then_some(starts_closed);
                (old != Some(new)).then_some(SlotChange {
                    prefix,
                    slot: new.number,
                    never_drop: new.never_drop,
                    starts_closed,
                })
            },
        );
        let changes: Vec<_> = changes.collect();
        let zeros = vec![Counters::default(); aya::util::nr_cpus().map_err(|(_, error)| error)?];
        for new in changes
            .iter()
            .filter(|change| change.starts_closed.is_some())
        {
            let zeros = PerCpuValues::try_from(zeros.clone())?;
            self.maps
                .counters
                .set(new.slot, zeros, 0)
                .context("cannot clear a prefix's counters")?;
        }
        Ok(Staged {
            bank_id,
            bank: Bank {
                ipv4: ipv4.index,
                ipv6: ipv6.index,
            },
            layout: Arc::new(layout),
            changes,
        })
    }

    /// After the gate has committed `staged`: waits until no packet uses the old table, so that its bank and its
    /// slots can be used again.
    pub fn retire(&mut self, staged: &Staged) -> Result<()> {
        let old = std::mem::replace(&mut self.layout, staged.layout.clone());
        self.active = staged.bank_id;
        self.meter.follow(self.layout.clone());
        for (_, slot) in old
            .slots
            .iter()
            .filter(|(prefix, _)| !self.layout.slots.contains_key(prefix))
        {
            // It has none if it could not be labelled.
            self.maps.labels.remove(&slot.number).ok();
        }
        self.maps
            .barrier
            .set(0, &self.maps.token, 0)
            .context("cannot wait for packets to leave the old table")
    }
}
