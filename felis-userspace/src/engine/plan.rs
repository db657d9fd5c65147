//! What a reload changes, and in what order.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use ipnet::IpNet;

use super::{CheckId, Drains, Effect, Engine, VipStatus};
use crate::config::{Name, Vip};

/// One step of a reload. Each is small, so that check results can be handled in between.
#[derive(Clone, Debug)]
pub enum Edit {
    Remove(Name),
    /// Lets go of the prefixes that this definition no longer has.
    Trim(Arc<Vip>),
    /// Adds or redefines.
    Put(Arc<Vip>),
}

#[derive(Debug, Default)]
pub struct Plan {
    pub added: Vec<Arc<Vip>>,
    pub removed: Vec<Arc<Vip>>,
    /// The old definition and the new.
    pub changed: Vec<(Arc<Vip>, Arc<Vip>)>,
}

impl Plan {
    pub fn between(old: &BTreeMap<Name, Arc<Vip>>, new: &BTreeMap<Name, Arc<Vip>>) -> Self {
        let mut plan = Self::default();
        for (name, vip) in new {
            match old.get(name) {
                None => plan.added.push(vip.clone()),
                Some(before) if before != vip => plan.changed.push((before.clone(), vip.clone())),
                Some(_) => {}
            }
        }
        plan.removed.extend(
            old.values()
                .filter(|vip| !new.contains_key(&vip.name))
                .cloned(),
        );
        plan
    }

    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty() && self.changed.is_empty()
    }

    /// The definitions to put after the table has changed: a prefix can earn a route only once the filter knows it.
    pub fn definitions(&self) -> impl Iterator<Item = &Arc<Vip>> {
        self.changed.iter().map(|(_, new)| new).chain(&self.added)
    }

    /// How many checks are new in this plan.
    pub fn new_checks(&self) -> usize {
        let changed = self.changed.iter().map(|(old, new)| {
            new.checks
                .iter()
                .filter(|c| !old.checks.contains(c))
                .count()
        });
        changed
            .chain(self.added.iter().map(|vip| vip.checks.len()))
            .sum()
    }

    /// The edits to make before the filter's table changes: a prefix is withdrawn while the filter still knows it,
    /// and before another VIP takes it.
    pub fn releases(&self) -> Vec<Edit> {
        let trims = self
            .changed
            .iter()
            .filter(|(old, new)| old.prefixes != new.prefixes);
        let removals = self
            .removed
            .iter()
            .map(|vip| Edit::Remove(vip.name.clone()));
        removals
            .chain(trims.map(|(_, new)| Edit::Trim(new.clone())))
            .collect()
    }

    /// What making the plan would do to the VIPs that it removes or changes, given how they are now: the prefixes
    /// that lose their route, and whether the VIP is left pending. It tries the edits on copies.
    pub fn forecast<'a>(
        &'a self,
        status: impl Fn(&Name) -> Option<VipStatus> + 'a,
        now: Instant,
    ) -> impl Iterator<Item = (Name, Vec<IpNet>, bool)> + 'a {
        let removals = self
            .removed
            .iter()
            .map(|vip| (&vip.name, Edit::Remove(vip.name.clone())));
        let edits = removals.chain(
            self.changed
                .iter()
                .map(|(_, new)| (&new.name, Edit::Put(new.clone()))),
        );
        edits.filter_map(move |(name, edit)| {
            let status = status(name)?;
            let mut engine = Engine::new(Drains {
                node: status.drain.clone(),
                ..Drains::default()
            });
            engine.last_id = CheckId(u64::MAX / 2);
            engine.vips.insert(name.clone(), status);
            engine.handle_edit(edit, now);
            let withdrawn = engine.effects.iter().filter_map(|effect| match effect {
                Effect::Route(prefix, None) => Some(*prefix),
                _ => None,
            });
            Some((
                name.clone(),
                withdrawn.collect(),
                engine.vip(name).is_some_and(|vip| vip.shadow.is_some()),
            ))
        })
    }
}
