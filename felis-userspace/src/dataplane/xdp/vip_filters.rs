//! Putting the VIPs' filters into the kernel. Their maps are made when they are first needed.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use anyhow::{Context, Result};
use felis_ebpf::{
    ip::ICMPV6,
    rate::{BUCKETS, Bucket, Rate},
    sources::{Scope, SourceIndex},
    vip_filter::{MAX_VIP_FILTERS, PortRules, Rule, VipFilter},
};

use super::{
    layout::{Layout, Slot},
    on_demand::OnDemand,
    root::BankId,
    source_pages::SourcePages,
    source_table::SourceTable,
    sys::{self, MapKind},
};
use crate::{
    config::{self, Fragments, ProtocolPorts},
    host::socket,
};

/// Each filter's position among those of both banks.
pub(super) type Positions<'a> = HashMap<&'a config::VipFilter, u32>;

pub(super) struct VipFilters {
    banks: OnDemand,
    debts: OnDemand,
    lists: [SourcePages; 2],
    salt: RandomState,
}

impl VipFilters {
    pub fn new(banks: OnDemand, debts: OnDemand, lists: [SourcePages; 2]) -> Self {
        Self {
            banks,
            debts,
            lists,
            salt: RandomState::new(),
        }
    }

    /// Writes a layout's VIP filters to a bank that no packet reads.
    pub fn fill<'a>(&mut self, layout: &'a Layout, bank: BankId) -> Result<Positions<'a>> {
        let first = bank as u32 * MAX_VIP_FILTERS;
        let mut positions = HashMap::new();
        let mut in_order = Vec::new();
        for filter in layout.slots.values().filter_map(Slot::filter_in_force) {
            if !positions.contains_key(filter) {
                positions.insert(filter, first + u32::try_from(in_order.len())?);
                in_order.push(filter);
            }
        }
        if in_order.is_empty() {
            return Ok(positions);
        }

        if in_order.iter().any(|filter| filter.limit.is_some()) {
            self.debts
                .get_or_create(MapKind::AlignedArray, size_of::<Bucket>(), BUCKETS)?;
        }
        let local_ports =
            socket::local_ports().context("cannot read net.ipv4.ip_local_port_range")?;
        let compiled: Vec<_> = in_order
            .iter()
            .map(|filter| self.compile(filter, local_ports))
            .collect();
        let map = self.banks.get_or_create(
            MapKind::Array,
            size_of::<VipFilter>(),
            2 * MAX_VIP_FILTERS,
        )?;
        sys::write_array(map, first, &compiled)?;
        Ok(positions)
    }

    /// Writes the filters' `deny` and `trust` lists to the same bank.
    pub fn fill_lists(&mut self, positions: &Positions, bank: BankId) -> Result<SourceIndex> {
        let mut scopes = Vec::new();
        for (filter, position) in positions
            .iter()
            .filter(|(filter, _)| !filter.sources.is_empty())
        {
            let prefixes = filter
                .sources
                .merged()
                .into_iter()
                .map(|(prefix, listed)| (prefix, listed as u32));
            scopes.push((Scope(*position), prefixes.collect()));
        }
        if scopes.is_empty() {
            return Ok(SourceIndex::empty());
        }
        self.lists[bank as usize].write(&SourceTable::build(&scopes, |_| Vec::new())?)
    }

    fn compile(&self, filter: &config::VipFilter, local_ports: [u32; 2]) -> VipFilter {
        // A limit that a reload leaves alone keeps its salt, and so its sources' debts.
        let rate = filter.limit.as_ref().map(|limit| {
            Rate::new(
                limit.per_second,
                limit.burst,
                self.salt.hash_one(limit),
                limit.shared_by.is_none(),
            )
        });
        let everything = || PortRules::from_iter([Rule::EVERYTHING]);
        VipFilter {
            rate: rate.unwrap_or_default(),
            local_ports,
            has_lists: (!filter.sources.is_empty()).into(),
            drops_fragments: (filter.fragments == Fragments::Drop).into(),
            denied_source_ports: rules_for(&filter.deny_source_ports),
            allowed: filter.allow.as_deref().map_or_else(everything, rules_for),
        }
    }
}

fn rules_for(services: &[ProtocolPorts]) -> PortRules {
    let mut rules = Vec::new();
    for service in services {
        rules.push(Rule::new(
            service.protocol,
            service.first_port,
            service.last_port,
        ));
        if service.protocol == ProtocolPorts::ICMP {
            rules.push(Rule::new(ICMPV6, 0, u16::MAX));
        }
    }
    rules.into_iter().collect()
}
