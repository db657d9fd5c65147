//! Adds the VIPs of Services to those of the file. A Service that breaks a rule costs only itself.

use std::{collections::HashMap, sync::Arc};

use super::{
    admission::{AdmittedServices, ResolvedService},
    history::Generation,
};
use crate::{
    config::{Annotation, Name, ServiceSpec, ServiceVips, SharingConflict, Verify},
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
        let mut admitted = AdmittedServices::new(&file.file, section, incumbents, room);

        for spec in &self.specs {
            let running = runs(spec).map(Arc::as_ref);
            let (mut made, mut error) = resolver.resolve_or_keep(spec);
            // Two annotations that are meant to be the same are edited one after the other.
            if let Some(service) = &made
                && running.is_some()
                && admitted.has_annotation_conflict(&service.spec)
            {
                let conflict = SharingConflict::Annotation;
                error = Some(format!("an older Service has its address, and {conflict}"));
                made = resolver.resolve_with(spec, None);
            }
            let (reason, keeps_previous) =
                match (made.map(|made| admitted.add(made, running)), error) {
                    (Some(Ok(())), None) => continue,
                    (Some(Ok(())), Some(error)) => (error, true),
                    (Some(Err(reason)), _) => (reason, false),
                    (None, error) => (error.unwrap_or_default(), false),
                };
            refusals.push(Refusal {
                service: spec.name.clone(),
                reason,
                keeps_previous,
                is_waiting: spec.awaits_a_secret(),
            });
        }
        let (config, services) = admitted.finish(&mut refusals);
        generation.config = Arc::new(config);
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

impl Resolver<'_> {
    /// A Service's VIP, and any error. As with a file, an edit that is wrong leaves what runs.
    fn resolve_or_keep(
        &mut self,
        spec: &Arc<ServiceSpec>,
    ) -> (Option<ResolvedService>, Option<String>) {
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
            .and_then(|old| self.resolve_with(spec, old.annotation.clone()));
        (kept, Some(error))
    }

    fn resolve_with(
        &mut self,
        spec: &ServiceSpec,
        annotation: Option<Arc<Annotation>>,
    ) -> Option<ResolvedService> {
        let spec = ServiceSpec {
            annotation,
            ..spec.clone()
        };
        self.resolve(Arc::new(spec)).ok()
    }

    fn resolve(&mut self, spec: Arc<ServiceSpec>) -> Result<ResolvedService, String> {
        // The VIP that runs for a shared address has other Services' parts too.
        let running = self.running.filter(|running| {
            self.has_same_rules
                && spec.sharing.is_none()
                && running.services.get(&spec.name) == Some(&spec)
        });
        let vip = match running.and_then(|running| running.config.vips.get(&spec.name)) {
            Some(vip) => vip.clone(),
            None => Arc::new(self.vips.resolve(&spec)?),
        };
        Ok(ResolvedService { spec, vip })
    }
}
