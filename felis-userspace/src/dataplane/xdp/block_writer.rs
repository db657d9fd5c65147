//! Putting the blocks into the kernel: all of them at once, in a table that is built aside.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use anyhow::{Context, Result};
use felis_ebpf::{
    counters::Group,
    sources::{BlockTable, Key, Scope, SourceIndex},
};
use ipnet::IpNet;

use super::{
    barrier::RcuBarrier,
    layout::Layout,
    meter::Meter,
    root::{BankId, SharedRoot},
    source_pages::SourcePages,
    source_table::SourceTable,
};
use crate::sync::lock;

/// The blocks of one VIP, or those for all.
pub struct BlockScope<'a> {
    /// The VIP's prefixes. `None` is every prefix that is not the node's own address.
    pub destinations: Option<&'a [IpNet]>,
    /// The sources in order, each with the number of its counter.
    pub sources: Vec<(IpNet, u32)>,
}

impl BlockScope<'_> {
    fn covers(&self, host: IpAddr) -> bool {
        let mut covering = std::iter::successors(Some(IpNet::from(host)), IpNet::supernet);
        covering.any(|prefix| {
            self.sources
                .binary_search_by_key(&prefix, |(source, _)| *source)
                .is_ok()
        })
    }
}

pub struct BlockTableWriter {
    root: SharedRoot,
    tables: [SourcePages; 2],
    idle: BankId,
    barrier: RcuBarrier,
    meter: Arc<Meter>,
    /// The layout that the table in use was made for.
    layout: Arc<Layout>,
}

impl BlockTableWriter {
    pub(super) fn new(
        root: SharedRoot,
        tables: [SourcePages; 2],
        barrier: RcuBarrier,
        meter: Arc<Meter>,
    ) -> Self {
        Self {
            root,
            tables,
            idle: BankId::Lower,
            barrier,
            meter,
            layout: Arc::default(),
        }
    }

    pub fn meter(&self) -> &Arc<Meter> {
        &self.meter
    }

    /// Whether the VIPs' prefixes have changed since the last `apply`.
    pub fn is_outdated(&self) -> bool {
        !Arc::ptr_eq(&self.layout, &self.meter.layout())
    }

    /// Makes these the only blocks. None touches the `spared` sources. After an error, the old ones
    /// are still in force.
    pub fn apply(&mut self, scopes: Vec<BlockScope>, spared: &BTreeSet<IpAddr>) -> Result<()> {
        let layout = self.meter.layout();
        let table = self.fill(scopes, spared, &layout)?;
        self.root.switch_blocks(self.idle, table.as_ref());
        self.idle = self.idle.other();
        self.layout = layout;
        // Without the wait, a packet could meet the next table half written, and be misjudged.
        if let Err(error) = self.barrier.wait() {
            tracing::warn!("{error:#}");
        }
        Ok(())
    }

    /// Fills the idle table. `None` if there is no block.
    fn fill(
        &mut self,
        scopes: Vec<BlockScope>,
        spared: &BTreeSet<IpAddr>,
        layout: &Layout,
    ) -> Result<Option<BlockTable>> {
        let sources = scopes.iter().flat_map(|scope| &scope.sources);
        let Some(last_number) = sources.map(|(_, number)| *number).max() else {
            return Ok(None);
        };
        self.provide_counters(last_number, layout)
            .context("cannot make the blocks' counters")?;

        let is_covered = |host: &IpAddr| scopes.iter().any(|scope| scope.covers(*host));
        let spared: Vec<_> = spared.iter().copied().filter(is_covered).collect();
        let mut scoped_slots = Vec::new();
        let mut tables = Vec::new();
        for (
            number,
            BlockScope {
                destinations,
                mut sources,
            },
        ) in (1..).zip(scopes)
        {
            let slots = destinations
                .into_iter()
                .flatten()
                .filter_map(|prefix| layout.slots.get(prefix));
            scoped_slots.extend(
                slots
                    .filter(|slot| !slot.is_exempt)
                    .map(|slot| (slot.number, number)),
            );
            // A value of zero is no match.
            for (_, value) in &mut sources {
                *value += 1;
            }
            tables.push((
                destinations.map_or(Scope::ALL_VIPS, |_| Scope(number)),
                sources,
            ));
        }
        let other_keys = |index: &SourceIndex| -> Vec<(Key, u32)> {
            let slots = scoped_slots
                .iter()
                .map(|&(slot, scope)| (index.key_of_slot(slot), scope));
            let spared = spared
                .iter()
                .map(|&host| (index.key_of_spared(host.into(), host.is_ipv6()), 1));
            slots.chain(spared).collect()
        };
        let table = SourceTable::build(&tables, other_keys)?;
        let index = self.tables[self.idle as usize].write(&table);
        Ok(Some(BlockTable {
            index: index.context("cannot make the table of blocks")?,
            has_vip_scopes: !scoped_slots.is_empty(),
            has_spared: !spared.is_empty(),
        }))
    }

    fn provide_counters(&self, last_number: u32, layout: &Layout) -> Result<()> {
        lock(&self.meter.blocked).provide_for(last_number)?;
        let last_slot = layout.slots.values().map(|slot| slot.number).max();
        let page = Group::Filtered.slots_per_page() as usize;
        for slot in (0..=last_slot.unwrap_or(0)).step_by(page) {
            self.meter.provide_for(Group::Filtered, slot)?;
        }
        Ok(())
    }
}
