//! Adds the VIPs of Services to those of the file. A Service that breaks a rule costs only itself.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use ipnet::IpNet;

use super::history::Generation;
use crate::{
    config::{Config, Kubernetes, Name, ServiceSpec, ServiceVips, SharedVipFilters, Verify, Vip},
    status::view::Refusal,
};

/// The Services that should be VIPs, as the source last said.
#[derive(Default)]
pub struct WantedServices {
    pub specs: Vec<Arc<ServiceSpec>>,
    /// The annotations that are wrong, so that each is read once and not at every change.
    errors: HashMap<Name, (Arc<ServiceSpec>, String)>,
}

pub struct Merged {
    pub generation: Generation,
    pub refusals: Vec<Refusal>,
}

impl WantedServices {
    pub fn new(specs: Vec<Arc<ServiceSpec>>) -> Self {
        Self {
            specs,
            errors: HashMap::new(),
        }
    }

    /// Adds the Services to the file of `file`, whose own Services are ignored. A Service that does
    /// not run yet gets no prefix beyond `room`.
    pub fn merge_with(
        &mut self,
        file: &Generation,
        running: Option<&Generation>,
        room: usize,
        verify: Verify,
    ) -> Merged {
        let mut generation = file.without_services();
        let mut refusals = Vec::new();
        let Some(section) = &file.file.kubernetes else {
            return Merged {
                generation,
                refusals,
            };
        };
        let has_same_rules =
            running.is_some_and(|running| running.file.kubernetes.as_ref() == Some(section));
        let mut known_errors = std::mem::take(&mut self.errors);
        if !has_same_rules {
            known_errors.clear();
        }
        let mut resolver = Resolver {
            vips: ServiceVips::new(section, verify),
            running,
            has_same_rules,
            known_errors,
            errors: &mut self.errors,
        };

        let runs =
            |spec: &ServiceSpec| running.and_then(|running| running.services.get(&spec.name));
        // Kubernetes tells age only to the second, and within one the incumbent is the older.
        self.specs.sort_by_cached_key(|spec| {
            let has_them = runs(spec).is_some_and(|old| old.addresses == spec.addresses);
            (spec.created, !has_them, spec.name.clone())
        });
        let incumbents = self.specs.iter().filter_map(|spec| runs(spec));
        let in_use = incumbents.map(|old| old.addresses.len()).sum::<usize>();
        let mut set = MergedVips::new(&file.file, room.saturating_sub(in_use));

        let mut services = BTreeMap::new();
        for spec in &self.specs {
            let mut refuse = |reason, is_running| {
                refusals.push(Refusal {
                    service: spec.name.clone(),
                    reason,
                    keeps_previous: is_running,
                    is_waiting: spec.awaits_a_secret(),
                });
            };
            let (made, error) = resolver.resolve_or_keep(spec);
            let held = runs(spec).map_or(0, |old| old.addresses.len());
            let added = made.map(|(used, vip)| set.add(section, vip, held).map(|()| used));
            match (added, error) {
                (Some(Ok(used)), error) => {
                    services.insert(spec.name.clone(), used);
                    if let Some(error) = error {
                        refuse(error, true);
                    }
                }
                (Some(Err(reason)), _) => refuse(reason, false),
                (None, error) => refuse(error.unwrap_or_default(), false),
            }
        }
        generation.config = Arc::new(set.config);
        generation.services = Arc::new(services);
        Merged {
            generation,
            refusals,
        }
    }
}

struct Resolver<'a> {
    vips: ServiceVips<'a>,
    running: Option<&'a Generation>,
    has_same_rules: bool,
    known_errors: HashMap<Name, (Arc<ServiceSpec>, String)>,
    errors: &'a mut HashMap<Name, (Arc<ServiceSpec>, String)>,
}

/// A VIP, and the spec that it was made from.
type Resolved = (Arc<ServiceSpec>, Arc<Vip>);

impl Resolver<'_> {
    /// A Service's VIP, and any error. As with a file, an edit that is wrong leaves what runs.
    fn resolve_or_keep(&mut self, spec: &Arc<ServiceSpec>) -> (Option<Resolved>, Option<String>) {
        let error = match self.known_errors.remove(&spec.name) {
            Some((wrong, error)) if wrong == *spec => error,
            _ => match self.resolve(spec.clone()) {
                Ok(resolved) => return (Some(resolved), None),
                Err(error) => error,
            },
        };
        self.errors
            .insert(spec.name.clone(), (spec.clone(), error.clone()));

        let old = self
            .running
            .and_then(|running| running.services.get(&spec.name));
        let kept = old
            .filter(|old| old.created == spec.created)
            .and_then(|old| {
                let spec = ServiceSpec {
                    annotation: old.annotation.clone(),
                    ..ServiceSpec::clone(spec)
                };
                self.resolve(Arc::new(spec)).ok()
            });
        (kept, Some(error))
    }

    fn resolve(&mut self, spec: Arc<ServiceSpec>) -> Result<Resolved, String> {
        let running = self.running.filter(|running| {
            self.has_same_rules && running.services.get(&spec.name) == Some(&spec)
        });
        let vip = match running.and_then(|running| running.config.vips.get(&spec.name)) {
            Some(vip) => vip.clone(),
            None => Arc::new(self.vips.resolve(&spec)?),
        };
        Ok((spec, vip))
    }
}

/// The rules that hold across all VIPs.
struct MergedVips {
    config: Config,
    owners: HashMap<IpNet, Name>,
    vip_filters: SharedVipFilters,
    /// How many prefixes may yet come, beside those of the Services that run.
    room: usize,
}

impl MergedVips {
    fn new(file: &Config, room: usize) -> Self {
        let mut owners = HashMap::new();
        let mut vip_filters = SharedVipFilters::default();
        for vip in file.vips.values() {
            if let Some(filter) = &vip.filter {
                // The file was held to the same limits.
                vip_filters.share(filter.clone()).ok();
            }
            owners.extend(
                vip.prefixes
                    .iter()
                    .map(|prefix| (*prefix, vip.name.clone())),
            );
        }
        Self {
            config: file.clone(),
            room: room.saturating_sub(owners.len()),
            owners,
            vip_filters,
        }
    }

    /// Adds a Service's VIP, or says why not. `held` is how many prefixes it has now.
    fn add(&mut self, section: &Kubernetes, vip: Arc<Vip>, held: usize) -> Result<(), String> {
        if self.config.vips.contains_key(&vip.name) {
            return Err("a VIP in the node's file has this name".into());
        }
        for prefix in vip.prefixes.iter() {
            let address = prefix.addr();
            if !section.is_in_a_pool(address) {
                return Err(format!("{address} is in none of the pools"));
            }
            // The other Service's name is not for another namespace to read.
            match self
                .owners
                .get(prefix)
                .and_then(|owner| self.config.vips.get(owner))
            {
                Some(owner) if owner.is_service => {
                    return Err(format!("an older Service has {address}"));
                }
                Some(_) => return Err(format!("a VIP in the node's file has {address}")),
                None => {}
            }
        }
        let room = self
            .room
            .checked_sub(vip.prefixes.len().saturating_sub(held))
            .ok_or("the node has no room for more prefixes; see xdp.max_prefixes")?;
        if let Some(filter) = &vip.filter {
            self.vip_filters.share(filter.clone())?;
        }

        self.room = room;
        self.owners.extend(
            vip.prefixes
                .iter()
                .map(|prefix| (*prefix, vip.name.clone())),
        );
        self.config.vips.insert(vip.name.clone(), vip);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::tests::{service, with_kubernetes},
        reconcile::Plan,
    };

    fn merge(specs: Vec<ServiceSpec>, running: Option<&Merged>, room: usize) -> Merged {
        let vips = "[{ name: dns, prefix: 198.51.100.1, check: { type: always } }]";
        let file = Generation::of_file(Arc::new(with_kubernetes("", vips)), None);
        let mut wanted = WantedServices::new(specs.into_iter().map(Arc::new).collect());
        let running = running.map(|running| &running.generation);
        wanted.merge_with(&file, running, room, &mut |_| Ok(()))
    }

    fn refusals(merged: &Merged) -> Vec<String> {
        merged.refusals.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn service_takes_no_owned_prefix() {
        let mut younger = service("shop/a", "198.51.100.2", None);
        younger.created = jiff::Timestamp::MAX;
        let specs = vec![
            younger,
            service("shop/b", "198.51.100.2", None),
            service("shop/c", "198.51.100.1", None),
            service("shop/d", "192.0.2.2", None),
        ];
        let merged = merge(specs, None, 100);
        assert_eq!(
            refusals(&merged),
            [
                "shop/c is not announced: a VIP in the node's file has 198.51.100.1",
                "shop/d is not announced: 192.0.2.2 is in none of the pools",
                "shop/a is not announced: an older Service has 198.51.100.2",
            ]
        );
        let names = merged.generation.config.vips.keys().map(|name| &**name);
        assert_eq!(names.collect::<Vec<_>>(), ["dns", "shop/b"]);
    }

    #[test]
    fn running_service_keeps_its_address() {
        let incumbent = service("shop/z", "198.51.100.2", None);
        let running = merge(vec![incumbent.clone()], None, 2);
        for (address, complaint) in [("198.51.100.2", "older"), ("198.51.100.3", "no room")] {
            let specs = vec![service("shop/a", address, None), incumbent.clone()];
            let refusals = refusals(&merge(specs, Some(&running), 2));
            assert!(
                matches!(&refusals[..], [only] if only.starts_with("shop/a") && only.contains(complaint))
            );
        }
    }

    #[test]
    fn a_wrong_edit_keeps_the_old_checks() {
        let good = service(
            "shop/a",
            "198.51.100.2",
            Some("check: { type: tcp, tcp: { port: 1 } }"),
        );
        let running = merge(vec![good], None, 100);
        let wrong = service("shop/a", "198.51.100.2", Some("check: 7: 7"));

        let merged = merge(vec![wrong], Some(&running), 100);
        assert!(merged.refusals[0].keeps_previous);
        let check = &merged.generation.config.vips["shop/a"].checks[0];
        assert_eq!(&*check.name, "tcp");
    }

    #[test]
    fn moved_address_is_no_rename() {
        let [old, new] = ["shop/a", "shop/b"].map(|name| {
            merge(vec![service(name, "198.51.100.2", None)], None, 100)
                .generation
                .config
        });
        let plan = Plan::between(&old.vips, &new.vips);
        assert_eq!(
            [plan.added.len(), plan.removed.len(), plan.changed.len()],
            [1, 1, 0]
        );
    }
}
