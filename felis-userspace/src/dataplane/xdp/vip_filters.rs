//! Putting the VIPs' filters into the kernel. Their maps are made when they are first needed.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use anyhow::{Context, Result};

use felis_ebpf::{
    ip::ICMPV6,
    rate::{BUCKETS, Bucket, Rate},
    vip_filter::{MAX_VIP_FILTERS, RULES, Rule, VipFilter},
};

use super::{
    layout::{Layout, Slot},
    on_demand::OnDemand,
    root::BankId,
    sys::{self, MapKind},
};
use crate::{
    config::{self, Service},
    host::socket,
};

pub(super) struct VipFilters {
    banks: OnDemand,
    sources: OnDemand,
    salt: RandomState,
}

impl VipFilters {
    pub fn new(banks: OnDemand, sources: OnDemand) -> Self {
        Self {
            banks,
            sources,
            salt: RandomState::new(),
        }
    }

    /// Writes a layout's VIP filters to a bank that no packet reads, and returns their positions.
    pub fn fill<'a>(
        &mut self,
        layout: &'a Layout,
        bank: BankId,
    ) -> Result<HashMap<&'a config::VipFilter, u32>> {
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
            self.sources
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

    fn compile(&self, filter: &config::VipFilter, local_ports: [u32; 2]) -> VipFilter {
        let mut wanted = filter
            .allow
            .as_deref()
            .map_or(vec![Rule::EVERYTHING], rules_for);
        wanted.sort();
        let mut rules = [Rule::SPARE; RULES];
        for (place, rule) in rules.iter_mut().zip(wanted) {
            *place = rule;
        }

        // A limit that a reload leaves alone keeps its salt, and so its sources' debts.
        let rate = filter.limit.as_ref().map(|limit| {
            Rate::new(
                limit.per_second,
                limit.burst,
                self.salt.hash_one(limit),
                limit.shared_by.is_none(),
            )
        });
        VipFilter {
            rate: rate.unwrap_or_default(),
            local_ports,
            rules,
        }
    }
}

fn rules_for(services: &[Service]) -> Vec<Rule> {
    let mut rules = Vec::new();
    for service in services {
        rules.push(Rule::new(
            service.protocol,
            service.first_port,
            service.last_port,
        ));
        if service.protocol == Service::ICMP {
            rules.push(Rule::new(ICMPV6, 0, u16::MAX));
        }
    }
    rules
}
