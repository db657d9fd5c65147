//! Who has which address, during one allocation.

use std::{collections::HashMap, net::IpAddr};

use ipnet::IpAddrRange;

use crate::config::{AddressRange, Family, Pool, SharingConflict, SharingTerms};

/// An address that a Service is leaving stays its own until it is seen to have left.
pub struct AddressHolders<'a> {
    shares_across_namespaces: bool,
    by_address: HashMap<IpAddr, Vec<SharingTerms<'a>>>,
    /// The addresses that are held under each sharing key, the earliest first.
    by_key: HashMap<&'a str, Vec<IpAddr>>,
    /// For each pool and family, the addresses that have not been looked at.
    unseen: HashMap<(&'a str, Family), Vec<IpAddrRange>>,
}

impl<'a> AddressHolders<'a> {
    pub fn new(shares_across_namespaces: bool) -> Self {
        Self {
            shares_across_namespaces,
            by_address: HashMap::new(),
            by_key: HashMap::new(),
            unseen: HashMap::new(),
        }
    }

    pub fn holds(&self, address: IpAddr, name: &str) -> bool {
        let mut holders = self.by_address.get(&address).into_iter().flatten();
        holders.any(|holder| holder.name == name)
    }

    /// The gravest conflict with those who have an address. There is none for one of them.
    pub fn conflict(&self, address: IpAddr, service: SharingTerms) -> Option<SharingConflict> {
        if self.holds(address, service.name) {
            return None;
        }
        let holders = self.by_address.get(&address)?.iter().copied();
        service.conflict_with_any(holders, self.shares_across_namespaces)
    }

    pub fn add(&mut self, address: IpAddr, service: SharingTerms<'a>) {
        if self.holds(address, service.name) {
            return;
        }
        let holders = self.by_address.entry(address).or_default();
        if let Some(sharing) = service.sharing
            && holders.is_empty()
        {
            self.by_key.entry(&sharing.key).or_default().push(address);
        }
        holders.push(service);
    }

    /// An address of one of the pools that a Service may share with others.
    pub fn shareable(
        &self,
        pools: &[&Pool],
        family: Family,
        service: SharingTerms,
    ) -> Option<IpAddr> {
        let held = self.by_key.get(&*service.sharing?.key)?;
        held.iter().copied().find(|&address| {
            Family::of_address(address) == family
                && pools.iter().any(|pool| pool.contains(address))
                && self.conflict(address, service).is_none()
        })
    }

    /// The first free address of a pool. It is not offered again.
    pub fn next_free(&mut self, pool: &'a Pool, family: Family) -> Option<IpAddr> {
        let unseen = self.unseen.entry((&pool.name, family)).or_insert_with(|| {
            let ranges = pool.ranges.iter().filter(|range| range.family() == family);
            ranges.map(AddressRange::addresses).collect()
        });
        let mut addresses = unseen.iter_mut().flatten();
        addresses.find(|address| !self.by_address.contains_key(address))
    }

    pub fn count_in(&self, pool: &Pool) -> usize {
        let addresses = self.by_address.keys();
        addresses.filter(|address| pool.contains(**address)).count()
    }
}
