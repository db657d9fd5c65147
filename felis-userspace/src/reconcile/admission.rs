//! The rules that hold between the Services and the file's VIPs, and among the Services: who has
//! which address, and what the filter has room for.
//!
//! An address belongs to one VIP. Of the Services that share it, that is the VIP of the oldest with
//! a `felis/vip`, or else of the oldest.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;

use crate::{
    config::{
        Config, Family, Kubernetes, Name, Prefixes, ProtocolPorts, ServiceSpec, SharedVipFilters,
        SharingConflict, Vip, VipFilter,
    },
    status::view::Refusal,
};

/// A Service, and the VIP that it would be by itself.
pub struct ResolvedService {
    pub spec: Arc<ServiceSpec>,
    pub vip: Arc<Vip>,
}

pub struct AdmittedServices<'a> {
    file: &'a Config,
    section: &'a Kubernetes,
    file_prefixes: HashSet<IpNet>,
    /// The Services so far, oldest first.
    services: Vec<ResolvedService>,
    /// Who has each address, by position in `services`.
    holders: HashMap<IpAddr, Vec<usize>>,
    /// The addresses that run, and whose Services are yet to come.
    reserved: HashSet<IpAddr>,
    /// How many prefixes may come beside those.
    room: usize,
}

impl<'a> AdmittedServices<'a> {
    /// `room` is for all prefixes. The `incumbents` keep their part of it.
    pub fn new<'s>(
        file: &'a Config,
        section: &'a Kubernetes,
        incumbents: impl Iterator<Item = &'s Arc<ServiceSpec>>,
        room: usize,
    ) -> Self {
        let file_prefixes: HashSet<_> = file.prefixes().collect();
        let reserved: HashSet<_> = incumbents.flat_map(|old| &old.addresses).copied().collect();
        Self {
            file,
            section,
            room: room.saturating_sub(file_prefixes.len() + reserved.len()),
            file_prefixes,
            services: Vec::new(),
            holders: HashMap::new(),
            reserved,
        }
    }

    /// Adds the oldest Service that is left, or says why not. `running` is what runs of it.
    pub fn add(
        &mut self,
        service: ResolvedService,
        running: Option<&ServiceSpec>,
    ) -> Result<(), String> {
        let spec = service.spec.clone();
        if self.file.vips.contains_key(&spec.name) {
            return Err("a VIP in the node's file has this name".into());
        }
        for &address in &spec.addresses {
            if self.file_prefixes.contains(&address.into()) {
                return Err(format!("a VIP in the node's file has {address}"));
            }
            // The other Service's name is not for another namespace to read.
            match self.conflict_at(address, &spec) {
                None => {}
                Some(SharingConflict::Key) if spec.sharing.is_none() => {
                    return Err(format!("an older Service has {address}"));
                }
                Some(conflict) => {
                    return Err(format!("an older Service has {address}, and {conflict}"));
                }
            }
        }

        let own = running.iter().flat_map(|old| &old.addresses);
        self.room += own.filter(|old| self.reserved.remove(old)).count();
        let is_new = |address: &&IpAddr| !self.holders.contains_key(address);
        self.room = (self.room)
            .checked_sub(spec.addresses.iter().filter(is_new).count())
            .ok_or("the node has no room for more prefixes; see xdp.max_prefixes")?;

        for address in &spec.addresses {
            let holders = self.holders.entry(*address).or_default();
            holders.push(self.services.len());
        }
        self.services.push(service);
        Ok(())
    }

    /// Whether a Service could share an address, if only it had no `felis/vip`.
    pub fn has_annotation_conflict(&self, spec: &ServiceSpec) -> bool {
        let conflicts = |address: &IpAddr| {
            self.conflict_at(*address, spec) == Some(SharingConflict::Annotation)
        };
        spec.addresses.iter().any(conflicts)
    }

    fn holders_of(&self, address: IpAddr) -> impl Iterator<Item = &ResolvedService> {
        let positions = self.holders.get(&address).into_iter().flatten();
        positions.map(|position| &self.services[*position])
    }

    /// The worst conflict with those that have an address.
    fn conflict_at(&self, address: IpAddr, spec: &ServiceSpec) -> Option<SharingConflict> {
        let holders = self
            .holders_of(address)
            .map(|holder| holder.spec.sharing_terms());
        spec.sharing_terms()
            .conflict_with_any(holders, self.section.shares_across_namespaces)
    }

    /// The file with the Services' VIPs, and the Services that those are made from.
    pub fn finish(self, refusals: &mut Vec<Refusal>) -> (Config, BTreeMap<Name, Arc<ServiceSpec>>) {
        let mut config = self.file.clone();
        let mut filters = SharedVipFilters::default();
        for filter in config.vips.values().filter_map(|vip| vip.filter.clone()) {
            // The file was held to the same limits.
            filters.share(filter).ok();
        }
        let specs = self.services.iter().map(|service| service.spec.clone());
        let mut specs: BTreeMap<_, _> = specs.map(|spec| (spec.name.clone(), spec)).collect();

        let mut vips: Vec<_> = (self.services.iter())
            .filter_map(|service| self.vip_of(service))
            .collect();
        // An implicit filter can be done without, since a discard route also ends a loop.
        let is_implicit = |vip: &Vip| vip.filter.as_ref().is_some_and(|filter| filter.is_implicit);
        vips.sort_by_key(|vip| is_implicit(vip));
        for mut vip in vips {
            match vip.filter.clone().map(|filter| filters.share(filter)) {
                Some(Err(_)) if is_implicit(&vip) => Arc::make_mut(&mut vip).filter = None,
                Some(Err(limit)) => {
                    for service in vip.sharers().into_iter().chain([&vip.name]) {
                        specs.remove(service);
                        refusals.push(Refusal {
                            service: service.clone(),
                            reason: limit.into(),
                            keeps_previous: false,
                            is_waiting: false,
                        });
                    }
                    continue;
                }
                Some(Ok(shared)) if let Some(new) = Arc::get_mut(&mut vip) => {
                    new.filter = Some(shared);
                }
                Some(Ok(_)) | None => {}
            }
            config.vips.insert(vip.name.clone(), vip);
        }
        (config, specs)
    }

    /// The VIP of the addresses that belong to a Service, open on the ports of all who have them.
    /// `None` if all its addresses belong to others' VIPs.
    fn vip_of(&self, service: &ResolvedService) -> Option<Arc<Vip>> {
        let is_it = |other: &ResolvedService| other.spec.name == service.spec.name;
        if service.spec.sharing.is_none() && service.allow().is_some() {
            return Some(service.vip.clone());
        }
        let mut vip = Vip::clone(&service.vip);
        let mut prefixes = Vec::new();
        let mut allow = service.open_ports().to_vec();
        for &address in &service.spec.addresses {
            let holders = || self.holders_of(address);
            // Not by who came first, or a successor and the other nodes might choose another.
            let owner = holders().min_by_key(|holder| {
                let spec = &holder.spec;
                (spec.annotation.is_none(), spec.created, &spec.name)
            });
            if !owner.is_some_and(is_it) {
                continue;
            }
            prefixes.push(address.into());
            for other in holders().filter(|holder| !is_it(holder)) {
                let family = Family::of_address(address);
                vip.shared_with.push((family, other.spec.name.clone()));
                allow.extend(other.open_ports());
            }
        }
        if prefixes.is_empty() {
            return None;
        }
        vip.shared_with.sort();
        vip.prefixes = Prefixes(prefixes.into());
        if !allow.is_empty() {
            vip.filter = Some(Arc::new(VipFilter::allowing(vip.filter.as_deref(), allow)));
        }
        Some(Arc::new(vip))
    }
}

impl ResolvedService {
    fn allow(&self) -> Option<&[ProtocolPorts]> {
        self.vip.filter.as_ref()?.allow.as_deref()
    }

    /// Its `filter.allow`, or else its ports. The node would send a packet to any other back to the
    /// router.
    fn open_ports(&self) -> &[ProtocolPorts] {
        self.allow().unwrap_or(&self.spec.ports)
    }
}
