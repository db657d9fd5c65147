//! What differs between two sets of VIPs.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use ipnet::IpNet;

use crate::config::{Check, Name, Vip, Vips};

#[derive(Debug, Default)]
pub struct Plan {
    pub added: Vec<Arc<Vip>>,
    pub removed: Vec<Arc<Vip>>,
    pub changed: Vec<Redefinition>,
    /// The prefixes that join a VIP, and whose packets have so far been another prefix's or
    /// another VIP's.
    pub(super) covered: Vec<CoveredPrefix>,
}

#[derive(Debug)]
pub(super) struct CoveredPrefix {
    pub prefix: IpNet,
    /// The longest old prefix that contains it, which may be the prefix itself.
    pub cover: IpNet,
    pub owner: Name,
}

/// One VIP, before and after.
#[derive(Debug)]
pub struct Redefinition {
    pub old: Arc<Vip>,
    pub new: Arc<Vip>,
}

impl Redefinition {
    pub fn is_rename(&self) -> bool {
        self.old.name != self.new.name
    }
}

impl Plan {
    /// The plan from `old` to `new`. A VIP that goes and one that comes with the same prefixes are
    /// one VIP, renamed. That does not hold for Services: one that is given another's address must
    /// earn its route, unless the two have shared it.
    pub fn between(old: &Vips, new: &Vips) -> Self {
        let heirs = heirs_of_shared_addresses(old, new);
        let passed_on: HashSet<_> = heirs.values().map(|vip| &vip.name).collect();
        let going = old
            .values()
            .filter(|vip| !new.contains_key(&vip.name) && !passed_on.contains(&vip.name));
        let (services, going): (Vec<_>, Vec<_>) = going.partition(|vip| vip.is_service);
        let mut going: HashMap<BTreeSet<IpNet>, &Arc<Vip>> = going
            .into_iter()
            .map(|vip| (vip.prefixes.to_set(), vip))
            .collect();

        let mut plan = Self::default();
        for vip in new.values() {
            let namesake = old
                .get(&vip.name)
                .filter(|old| !passed_on.contains(&old.name));
            let mut before = namesake.or_else(|| heirs.get(&vip.name).copied());
            if before.is_none() && !vip.is_service {
                before = going.remove(&vip.prefixes.to_set());
            }
            match before {
                None => plan.added.push(vip.clone()),
                Some(before) if before == vip => {}
                Some(before) => plan.changed.push(Redefinition {
                    old: before.clone(),
                    new: vip.clone(),
                }),
            }
        }
        plan.removed = going.into_values().chain(services).cloned().collect();
        plan.removed.sort_by(|a, b| a.name.cmp(&b.name));
        plan.covered = plan.find_covered(old);
        plan
    }

    fn find_covered(&self, old: &Vips) -> Vec<CoveredPrefix> {
        let mut joining: Vec<IpNet> = self
            .added
            .iter()
            .flat_map(|vip| vip.prefixes.to_vec())
            .collect();
        for Redefinition { old, new } in &self.changed {
            joining.extend(&new.prefixes.to_set() - &old.prefixes.to_set());
        }
        if joining.is_empty() {
            return Vec::new();
        }

        let mut owners = HashMap::new();
        for vip in old.values() {
            owners.extend(vip.prefixes.iter().map(|prefix| (*prefix, &vip.name)));
        }
        let lengths: BTreeSet<u8> = owners.keys().map(IpNet::prefix_len).collect();
        let find_cover = |prefix: IpNet| {
            lengths
                .range(..=prefix.prefix_len())
                .rev()
                .find_map(|length| {
                    let cover = IpNet::new(prefix.addr(), *length).ok()?.trunc();
                    let owner = Name::clone(owners.get(&cover)?);
                    Some(CoveredPrefix {
                        prefix,
                        cover,
                        owner,
                    })
                })
        };
        joining.into_iter().filter_map(find_cover).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty() && self.changed.is_empty()
    }

    pub fn renames(&self) -> impl Iterator<Item = &Redefinition> {
        self.changed.iter().filter(|change| change.is_rename())
    }

    /// The definitions that are new or changed.
    pub fn definitions(&self) -> impl Iterator<Item = &Arc<Vip>> {
        self.changed
            .iter()
            .map(|change| &change.new)
            .chain(&self.added)
    }

    /// The checks that do not run yet, each with its VIP.
    pub fn new_checks(&self) -> impl Iterator<Item = (&Vip, &Arc<Check>)> {
        let of_changed = self.changed.iter().flat_map(|Redefinition { old, new }| {
            let checks = new
                .checks
                .iter()
                .filter(|check| !old.checks.contains(check));
            checks.map(|check| (&**new, check))
        });
        let of_added = self
            .added
            .iter()
            .flat_map(|vip| vip.checks.iter().map(|check| (&**vip, check)));
        of_changed.chain(of_added)
    }
}

/// The new VIPs that carry on a shared address under another of its Services' names, each with the
/// VIP that has had it.
fn heirs_of_shared_addresses<'a>(old: &'a Vips, new: &'a Vips) -> HashMap<&'a Name, &'a Arc<Vip>> {
    let overlap = |a: &Vip, b: &Vip| a.prefixes.iter().any(|prefix| b.prefixes.contains(prefix));
    let when_one_leaves = old.values().flat_map(|before| {
        let sharers = before.shared_with.iter();
        sharers.filter_map(move |(_, name)| Some((before, new.get(name)?)))
    });
    let when_one_joins = new.values().flat_map(|after| {
        let sharers = after.shared_with.iter();
        sharers.filter_map(move |(_, name)| Some((old.get(name)?, after)))
    });

    let mut heirs = HashMap::new();
    let mut passed_on = HashSet::new();
    for (before, after) in when_one_leaves.chain(when_one_joins) {
        let carries_on = new
            .get(&before.name)
            .is_some_and(|same| overlap(before, same));
        if overlap(before, after)
            && !carries_on
            && !old.contains_key(&after.name)
            && !heirs.contains_key(&after.name)
            && passed_on.insert(&before.name)
        {
            heirs.insert(&after.name, before);
        }
    }
    heirs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::with_vips;

    fn vips(vips: &[(&str, &str, &str)]) -> Vips {
        let spelled = vips.iter().map(|(name, prefixes, check)| {
            format!(
                "{{ name: {name}, prefixes: [{prefixes}], check: {{ type: always, {check} }} }}"
            )
        });
        with_vips(&format!("[{}]", spelled.collect::<Vec<_>>().join(", "))).vips
    }

    #[test]
    fn only_checks_that_will_start_are_new() {
        let old = vips(&[("a", "198.51.100.1", ""), ("b", "198.51.100.2", "")]);
        let new = vips(&[("a", "198.51.100.3", ""), ("b", "198.51.100.2", "rise: 2")]);
        assert_eq!(Plan::between(&Vips::new(), &new).new_checks().count(), 2);
        assert_eq!(Plan::between(&old, &new).new_checks().count(), 1);
    }

    #[test]
    fn a_rename_needs_the_same_prefixes_in_any_order() {
        let old = vips(&[
            ("a", "198.51.100.1, 198.51.100.2", ""),
            ("b", "198.51.100.3, 198.51.100.4", ""),
        ]);
        let new = vips(&[
            ("x", "198.51.100.2, 198.51.100.1", ""),
            ("y", "198.51.100.3", ""),
        ]);
        let plan = Plan::between(&old, &new);
        let renames: Vec<_> = plan
            .renames()
            .map(|change| [&*change.old.name, &*change.new.name])
            .collect();
        assert_eq!(renames, [["a", "x"]]);
        assert_eq!(&*plan.removed[0].name, "b");
        assert_eq!(&*plan.added[0].name, "y");
    }
}
