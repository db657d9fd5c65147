//! Which addresses each Service should have.
//!
//! Every operator is given a new file at once. So a mistake in it takes no Service's address: the
//! nodes refuse the route, and their upgrade stops.

use std::{collections::BTreeMap, net::IpAddr};

use super::holders::AddressHolders;
use crate::{
    config::{Family, Name, PerFamily, Pool, SharingConflict, SharingTerms},
    source::kubernetes::{AddressRequest, Service},
    text::one_line,
};

pub struct Rules {
    pub pools: Vec<Pool>,
    pub class: Option<String>,
    pub shares_across_namespaces: bool,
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
        let mut holders = AddressHolders::new(self.shares_across_namespaces);
        // We cannot move another's Service, so those come first. Then the oldest.
        let mut in_order: Vec<_> = services.iter().collect();
        in_order.sort_by_key(|(_, service)| (service.class == self.class, service.created));
        for (name, service) in &in_order {
            let mut terms = service.sharing_terms(name);
            if service.class != self.class {
                terms.sharing = None;
            }
            for &address in &service.addresses {
                // The nodes deal with the lesser conflicts, which are easily mended.
                let conflict = holders.conflict(address, terms);
                if conflict.is_none_or(|conflict| conflict >= SharingConflict::Namespace) {
                    holders.add(address, terms);
                }
            }
        }
        for (name, service) in &in_order {
            for &address in promised.get(*name).into_iter().flatten() {
                holders.add(address, service.sharing_terms(name));
            }
        }

        in_order
            .retain(|(name, service)| service.class == self.class && !promised.contains_key(*name));
        let mut cases: Vec<_> = in_order
            .into_iter()
            .map(|(name, service)| ServiceAllocation::new(name, service, &self.pools, &holders))
            .collect();
        // Nobody is given by chance what another has asked for.
        for case in &mut cases {
            case.grant_requests(&mut holders);
        }
        for case in &mut cases {
            case.fill_in(&mut holders);
        }
        Allocation {
            used: self
                .pools
                .iter()
                .map(|pool| holders.count_in(pool))
                .collect(),
            assignments: cases.into_iter().map(ServiceAllocation::conclude).collect(),
        }
    }
}

/// One Service, while it is being decided on.
struct ServiceAllocation<'a> {
    name: &'a Name,
    service: &'a Service,
    pools: &'a [Pool],
    /// What it asks for. `None` if that cannot be had, and it is then given nothing new.
    request: Option<&'a AddressRequest>,
    /// The pool that it asks for.
    pool: Option<&'a Pool>,
    addresses: PerFamily<Option<IpAddr>>,
    problems: Vec<String>,
}

impl<'a> ServiceAllocation<'a> {
    /// Starts from the addresses that the Service has, unless another has a better right to them,
    /// or they are of another pool than it asks for.
    fn new(
        name: &'a Name,
        service: &'a Service,
        pools: &'a [Pool],
        holders: &AddressHolders,
    ) -> Self {
        let request = service.requested.as_ref();
        let pool_name = request.ok().and_then(|request| request.pool.as_deref());
        let pool = pools.iter().find(|pool| Some(&*pool.name) == pool_name);
        let problem = match (pool_name.map(one_line), pool) {
            (Some(asked), None) => Some(format!("it asks for the pool {asked}, and there is none")),
            (Some(asked), Some(pool)) if !pool.namespaces.has(name) => Some(format!(
                "it asks for the pool {asked}, which is not for its namespace"
            )),
            _ => request.err().cloned(),
        };

        let stays = |address: &IpAddr| {
            let both = pool.zip(Pool::holding(pools, *address));
            holders.holds(*address, name) && both.is_none_or(|(asked, has)| asked.name == has.name)
        };
        Self {
            name,
            service,
            pools,
            request: if problem.is_some() {
                None
            } else {
                request.ok()
            },
            pool,
            addresses: PerFamily::from_fn(|family| service.address(family).filter(stays)),
            problems: Vec::from_iter(problem),
        }
    }

    fn terms(&self) -> SharingTerms<'a> {
        self.service.sharing_terms(self.name)
    }

    /// Whether an address of `family` from this pool would go with the Service's other address.
    fn pairs_with(&self, pool: &Pool, family: Family) -> bool {
        let other = match family {
            Family::Ipv4 => Family::Ipv6,
            Family::Ipv6 => Family::Ipv4,
        };
        let requested = self.request.and_then(|request| request.addresses[other]);
        let other = requested.or(self.addresses[other]);
        other
            .and_then(|address| Pool::holding(self.pools, address))
            .is_none_or(|other| other.pairs_with(pool))
    }

    fn grant_requests(&mut self, holders: &mut AddressHolders<'a>) {
        for family in Family::BOTH {
            let Some(address) = self.request.and_then(|request| request.addresses[family]) else {
                continue;
            };
            if let Some(obstacle) = self.obstacle_to(address, holders) {
                self.problems
                    .push(format!("it asks for {address}, and {obstacle}"));
            } else {
                holders.add(address, self.terms());
                self.addresses[family] = Some(address);
            }
        }
    }

    fn obstacle_to(&self, address: IpAddr, holders: &AddressHolders) -> Option<String> {
        let family = Family::of_address(address);
        let obstacle = match Pool::holding(self.pools, address) {
            _ if !self.service.families.contains(&family) => "its `ipFamilies` lack that family",
            None => "that is in none of the pools",
            Some(pool) if self.pool.is_some_and(|asked| asked.name != pool.name) => {
                "that is not in the pool that it asks for"
            }
            Some(pool) if !pool.namespaces.has(self.name) => "that pool is not for its namespace",
            Some(pool) if !self.pairs_with(pool, family) => {
                "its other address is of another pool, and one of the two has its own policy"
            }
            Some(_) => match holders.conflict(address, self.terms())? {
                _ if self.service.sharing.is_none() => "another Service has that",
                conflict => return Some(format!("another Service has that: {conflict}")),
            },
        };
        Some(obstacle.into())
    }

    fn fill_in(&mut self, holders: &mut AddressHolders<'a>) {
        let Some(request) = self.request else {
            return;
        };
        for &family in &self.service.families {
            if request.addresses[family].is_some() || self.addresses[family].is_some() {
                continue;
            }
            let pools = self.pools_for(family);
            let address = holders.shareable(&pools, family, self.terms()).or_else(|| {
                let mut pools = pools.iter();
                pools.find_map(|pool| holders.next_free(pool, family))
            });
            match address {
                Some(address) => holders.add(address, self.terms()),
                None => self.problems.extend(self.why_none(family, &pools)),
            }
            self.addresses[family] = address;
        }
    }

    fn may_use(&self, pool: &Pool) -> bool {
        match self.pool {
            Some(asked) => asked.name == pool.name,
            None => pool.auto_assign && pool.namespaces.has(self.name),
        }
    }

    /// The pools to take an address from, in order. One that would leave a dual-stack Service
    /// without its other family comes last.
    fn pools_for(&self, family: Family) -> Vec<&'a Pool> {
        let with = |family| {
            let pools = self.pools.iter();
            pools.filter(move |pool| pool.size(family) > 0 && self.may_use(pool))
        };
        let mut pools: Vec<_> = with(family)
            .filter(|pool| self.pairs_with(pool, family))
            .collect();
        if let Some(&other) = self.service.families.iter().find(|other| **other != family) {
            pools.sort_by_cached_key(|pool| !with(other).any(|other| other.pairs_with(pool)));
        }
        pools
    }

    fn why_none(&self, family: Family, pools: &[&Pool]) -> Option<String> {
        let is_optional = self.service.prefers_dual_stack && self.service.families.len() > 1;
        let is_in_any = self.pools.iter().any(|pool| pool.size(family) > 0);
        let family = family.name();
        Some(match (self.pool, pools.is_empty()) {
            (_, true) if is_optional => return None,
            (Some(pool), false) => format!("the pool {} has no free {family} address", pool.name),
            (Some(pool), true) => format!("the pool {} has no {family} addresses", pool.name),
            (None, false) => format!("every {family} pool is full"),
            (None, true) if is_in_any => {
                format!("no {family} pool is open to it; `felis/pool` asks for one by name")
            }
            (None, true) => format!("no pool has {family} addresses"),
        })
    }

    fn conclude(mut self) -> (Name, Assignment) {
        let families = self.service.families.iter();
        let addresses: Vec<_> = families
            .filter_map(|family| self.addresses[*family])
            .collect();
        for &address in &addresses {
            let place = match Pool::holding(self.pools, address) {
                None => "none of the pools",
                Some(pool) if !pool.namespaces.has(self.name) => "a pool of other namespaces",
                Some(_) => continue,
            };
            self.problems.push(format!(
                "it keeps {address}, which is in {place} and so gets no route"
            ));
        }
        let assignment = Assignment {
            addresses,
            problems: self.problems,
        };
        (self.name.clone(), assignment)
    }
}
