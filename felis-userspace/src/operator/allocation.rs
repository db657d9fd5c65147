//! Which addresses each Service should have.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    net::IpAddr,
};

use ipnet::IpAddrRange;

use crate::{
    config::{Family, Name, PerFamily, Pool},
    source::kubernetes::Service,
};

pub struct Rules {
    pub pools: Vec<Pool>,
    pub class: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Assignment {
    /// The addresses for the Service's status.
    pub addresses: Vec<IpAddr>,
    pub problems: Vec<String>,
}

pub struct Allocation {
    /// An assignment for each Service of ours that has no write under way.
    pub assignments: BTreeMap<Name, Assignment>,
    /// How many addresses of each pool are taken, once the assignments are written.
    pub used: Vec<usize>,
}

impl Rules {
    /// Decides on every Service's addresses. `promised` has the addresses that have been written to
    /// a Service, or may have been, and that `services` does not show yet.
    pub fn allocate(
        &self,
        services: &BTreeMap<Name, Service>,
        promised: &BTreeMap<Name, Vec<IpAddr>>,
    ) -> Allocation {
        let mut owners = AddressOwners {
            pools: &self.pools,
            unseen: self.pools.iter().map(Pool::addresses).collect(),
            by_address: HashMap::new(),
        };
        for (name, addresses) in promised {
            owners.claim_all(addresses, name);
        }
        // We cannot move another's Service, so those come first. Then the oldest.
        let mut in_order: Vec<_> = services.iter().collect();
        in_order.sort_by_key(|(_, service)| (service.class == self.class, service.created));
        for (name, service) in &in_order {
            owners.claim_all(&service.addresses, name);
        }

        in_order
            .retain(|(name, service)| service.class == self.class && !promised.contains_key(*name));
        let mut cases: Vec<_> = in_order
            .into_iter()
            .map(|(name, service)| ServiceAllocation::new(name, service, &owners))
            .collect();
        // Nobody is given by chance what another has asked for.
        for case in &mut cases {
            case.grant_requests(&mut owners);
        }
        for case in &mut cases {
            case.fill_in(&mut owners);
        }

        let count = |pool: &Pool| {
            owners
                .by_address
                .keys()
                .filter(|address| pool.contains(**address))
                .count()
        };
        Allocation {
            used: self.pools.iter().map(count).collect(),
            assignments: cases
                .into_iter()
                .map(|case| case.conclude(&owners))
                .collect(),
        }
    }
}

/// Who has which address. One that a Service is leaving stays its own until it is seen to have.
struct AddressOwners<'a> {
    pools: &'a [Pool],
    /// For each pool, the addresses that have not been looked at.
    unseen: Vec<IpAddrRange>,
    by_address: HashMap<IpAddr, &'a Name>,
}

impl<'a> AddressOwners<'a> {
    /// Gives an address to a Service if it is free. Returns whether it is now that Service's.
    fn claim(&mut self, address: IpAddr, name: &'a Name) -> bool {
        *self.by_address.entry(address).or_insert(name) == name
    }

    fn claim_all(&mut self, addresses: &[IpAddr], name: &'a Name) {
        for address in addresses {
            self.claim(*address, name);
        }
    }

    fn claim_lowest_free(&mut self, family: Family, name: &'a Name) -> Option<IpAddr> {
        let pools = self.pools.iter().zip(&mut self.unseen);
        let unseen = pools.filter(|(pool, _)| pool.family() == family);
        for address in unseen.flat_map(|(_, unseen)| unseen) {
            if let Entry::Vacant(free) = self.by_address.entry(address) {
                free.insert(name);
                return Some(address);
            }
        }
        None
    }

    fn is_in_a_pool(&self, address: IpAddr) -> bool {
        self.pools.iter().any(|pool| pool.contains(address))
    }
}

/// One Service, while it is being decided on.
struct ServiceAllocation<'a> {
    name: &'a Name,
    service: &'a Service,
    addresses: PerFamily<Option<IpAddr>>,
    problems: Vec<String>,
}

impl<'a> ServiceAllocation<'a> {
    /// Starts from the addresses that the Service has, unless another has a better right to them.
    fn new(name: &'a Name, service: &'a Service, owners: &AddressOwners) -> Self {
        let is_own = |address: &IpAddr| owners.by_address.get(address) == Some(&name);
        Self {
            name,
            service,
            addresses: PerFamily::from_fn(|family| service.address(family).filter(is_own)),
            problems: Vec::from_iter(service.requested.clone().err()),
        }
    }

    fn grant_requests(&mut self, owners: &mut AddressOwners<'a>) {
        let Ok(requested) = &self.service.requested else {
            return;
        };
        for family in Family::BOTH {
            let Some(address) = requested[family] else {
                continue;
            };
            let obstacle = if !self.service.families.contains(&family) {
                "its `ipFamilies` lack that family"
            } else if !owners.is_in_a_pool(address) {
                "that is in none of the pools"
            } else if !owners.claim(address, self.name) {
                "another Service has that"
            } else {
                self.addresses[family] = Some(address);
                continue;
            };
            self.problems
                .push(format!("it asks for {address}, and {obstacle}"));
        }
    }

    fn fill_in(&mut self, owners: &mut AddressOwners<'a>) {
        let Ok(requested) = &self.service.requested else {
            return;
        };
        for &family in &self.service.families {
            if requested[family].is_some() || self.addresses[family].is_some() {
                continue;
            }
            self.addresses[family] = owners.claim_lowest_free(family, self.name);
            let has_pool = owners.pools.iter().any(|pool| pool.family() == family);
            let is_optional = self.service.prefers_dual_stack && self.service.families.len() > 1;
            let name = family.name();
            match self.addresses[family] {
                None if has_pool => self.problems.push(format!("every {name} pool is full")),
                None if !is_optional => self.problems.push(format!("no pool has {name} addresses")),
                _ => {}
            }
        }
    }

    fn conclude(mut self, owners: &AddressOwners) -> (Name, Assignment) {
        let families = self.service.families.iter();
        let addresses: Vec<_> = families
            .filter_map(|family| self.addresses[*family])
            .collect();
        for address in addresses
            .iter()
            .filter(|address| !owners.is_in_a_pool(**address))
        {
            self.problems.push(format!(
                "it keeps {address}, which is in none of the pools and so gets no route"
            ));
        }
        let assignment = Assignment {
            addresses,
            problems: self.problems,
        };
        (self.name.clone(), assignment)
    }
}
