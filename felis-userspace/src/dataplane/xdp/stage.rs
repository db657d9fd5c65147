//! Building the next table aside: the slow part of a reload, done off the engine's thread.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData};
use felis_ebpf::{
    counters::Group,
    maps::{SLOTS, Vip},
    table::Bank,
};
use ipnet::IpNet;

use super::{
    barrier::RcuBarrier,
    layout::{FilterPrefix, HostAddresses, Layout, Slot},
    meter::Meter,
    relay::Relay,
    root::BankId,
    sys,
    table::{self, Table},
    vip_filters::VipFilters,
};
use crate::sync::lock;

/// The maps' sizes, which are fixed when they are made.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub prefixes: usize,
    /// The number of slots. During a reload the old prefixes and the new all have one.
    pub slots: u32,
    /// The positions in each of a family's two banks.
    pub bank: u32,
}

impl Sizes {
    /// Room for the host's own addresses inside VIP prefixes, beyond what rounding up leaves.
    const HOLES: usize = 512;

    pub fn new(prefixes: usize, exempt: usize) -> Result<Self> {
        ensure!(
            2 * prefixes <= SLOTS as usize,
            "the filter cannot hold {prefixes} prefixes"
        );
        let bank = table::max_positions(prefixes + exempt + Self::HOLES);
        Ok(Self {
            prefixes,
            slots: (2 * prefixes).try_into()?,
            bank: bank.try_into()?,
        })
    }
}

/// A table whose entries are in the kernel, and that no packet uses yet.
pub struct Staged {
    pub(super) bank_id: BankId,
    pub(super) bank: Bank,
    pub(super) layout: Arc<Layout>,
    pub(super) changes: Vec<SlotChange>,
}

/// A prefix that is new, or whose slot says something else than before.
pub(super) struct SlotChange {
    pub prefix: IpNet,
    pub slot: Slot,
    /// Whether the prefix starts closed. `None` unless it is new.
    pub starts_closed: Option<bool>,
}

impl Staged {
    /// The prefixes whose labels are to be rewritten once it is in use.
    pub fn to_relabel(&self) -> Vec<IpNet> {
        self.changes.iter().map(|change| change.prefix).collect()
    }
}

pub(super) struct StagerMaps {
    pub ipv4: MapData,
    pub ipv6: MapData,

    pub vip_filters: VipFilters,
    pub labels: HashMap<MapData, u32, Vip>,
    pub barrier: RcuBarrier,
}

pub struct Stager {
    maps: StagerMaps,
    meter: Arc<Meter>,
    relay: Option<Arc<Relay>>,
    sizes: Sizes,
    exempt: BTreeSet<IpNet>,
    /// The bank that is in use, and its layout.
    active: BankId,
    layout: Arc<Layout>,
    /// Whether packets may still be reading the other bank.
    idle_bank_is_in_use: bool,
}

impl Stager {
    pub(super) fn new(
        maps: StagerMaps,
        meter: Arc<Meter>,
        relay: Option<Arc<Relay>>,
        sizes: Sizes,
        exempt: BTreeSet<IpNet>,
    ) -> Self {
        Self {
            maps,
            meter,
            relay,
            sizes,
            exempt,
            active: BankId::Lower,
            layout: Arc::default(),
            idle_bank_is_in_use: false,
        }
    }

    pub fn max_prefixes(&self) -> usize {
        self.sizes.prefixes
    }

    /// Fills the idle bank, unless the table would be the same. Nothing that a packet or an
    /// operator sees changes.
    pub fn stage(
        &mut self,
        prefixes: &[FilterPrefix],
        host: &HostAddresses,
    ) -> Result<Option<Staged>> {
        let max = self.sizes.prefixes;
        ensure!(
            prefixes.len() <= max,
            "more prefixes than xdp.max_prefixes ({max})"
        );
        self.wait_for_idle_bank()?;

        let layout = self.layout.followed_by(prefixes, &self.exempt, host);
        if layout == *self.layout {
            return Ok(None);
        }
        self.fill(layout, prefixes).map(Some)
    }

    pub(super) fn stage_empty(&mut self) -> Result<Staged> {
        self.fill(Layout::default(), &[])
    }

    fn fill(&mut self, layout: Layout, prefixes: &[FilterPrefix]) -> Result<Staged> {
        let bank_id = self.active.other();
        let base = bank_id as u32 * self.sizes.bank;
        let vip_filters = self
            .maps
            .vip_filters
            .fill(&layout, bank_id)
            .context("cannot load the VIPs' `filter` tables")?;
        let lists = self
            .maps
            .vip_filters
            .fill_lists(&vip_filters, bank_id)
            .context("cannot load `filter.deny` and `filter.trust`")?;
        let ipv4 = Table::build(layout.entries(&vip_filters), base)
            .context("cannot lay out the IPv4 table")?;
        let ipv6 = Table::build(layout.entries(&vip_filters), base)
            .context("cannot lay out the IPv6 table")?;
        ensure!(
            ipv4.entries.len().max(ipv6.entries.len()) <= self.sizes.bank as usize,
            "too many of this host's own addresses lie inside VIP prefixes; \
             raise xdp.max_prefixes and run `felis restart`"
        );
        sys::write_array(&self.maps.ipv4, base, &ipv4.entries)
            .context("cannot fill the IPv4 table")?;
        sys::write_array(&self.maps.ipv6, base, &ipv6.entries)
            .context("cannot fill the IPv6 table")?;

        let changes: Vec<_> = prefixes
            .iter()
            .filter_map(|prefix| self.change_for(prefix, &layout))
            .collect();
        self.prepare_counters(&changes)
            .context("cannot prepare a prefix's counters")?;
        if let Some(relay) = &self.relay {
            relay
                .maps
                .provide_for(&layout)
                .context("cannot make the flow table")?;
        }
        Ok(Staged {
            bank_id,
            bank: Bank {
                ipv4: ipv4.index,
                ipv6: ipv6.index,
                has_vip_filters: !vip_filters.is_empty(),
                lists,
            },
            layout: Arc::new(layout),
            changes,
        })
    }

    fn change_for(&self, wanted: &FilterPrefix, next: &Layout) -> Option<SlotChange> {
        let old = self.layout.slots.get(&wanted.prefix);
        let new = next.slots.get(&wanted.prefix)?;
        (old != Some(new)).then(|| SlotChange {
            prefix: wanted.prefix,
            slot: new.clone(),
            starts_closed: old.is_none().then_some(wanted.starts_closed),
        })
    }

    fn prepare_counters(&self, changes: &[SlotChange]) -> Result<()> {
        for change in changes {
            let slot = &change.slot;
            if change.starts_closed.is_some() {
                lock(&self.meter.maps).clear(slot.number)?;
            }
            if slot.filter.is_some() {
                self.meter.provide_for(Group::Filtered, slot.number)?;
            }
        }
        Ok(())
    }

    /// Call it after the gate has committed `staged`. It waits until no packet uses the old table,
    /// so that its bank and its slots can be used again.
    pub fn retire(&mut self, staged: &Staged) -> Result<()> {
        let old = std::mem::replace(&mut self.layout, staged.layout.clone());
        self.active = staged.bank_id;
        self.idle_bank_is_in_use = true;
        self.meter.set_layout(self.layout.clone());
        if let Some(relay) = &self.relay {
            relay.maps.set_layout(&self.layout);
        }

        for (prefix, slot) in &old.slots {
            if !self.layout.slots.contains_key(prefix) {
                // It has no label if writing that failed.
                self.maps.labels.remove(&slot.number).ok();
            }
        }
        self.wait_for_idle_bank()
    }

    fn wait_for_idle_bank(&mut self) -> Result<()> {
        if self.idle_bank_is_in_use {
            self.maps.barrier.wait()?;
            self.idle_bank_is_in_use = false;
        }
        Ok(())
    }
}
