//! What VIPs need from the host for as long as they are defined.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    path::PathBuf,
};

use super::{Effect, VipStatus};
use crate::config::{Interface, Name, Vip};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Claim {
    /// `manage_address`: keep this address there.
    Address(Interface, IpAddr),
    /// `lower_priority_file`: say whether it exists.
    File(PathBuf),
}

impl Claim {
    pub fn of(vip: &Vip) -> impl Iterator<Item = Self> {
        let on = |interface: &Interface, prefix: &ipnet::IpNet| {
            Self::Address(interface.clone(), prefix.addr())
        };
        let addresses = vip
            .managed_on
            .iter()
            .flat_map(move |interface| vip.prefixes.iter().map(move |p| on(interface, p)));
        addresses.chain(vip.policy.lower_priority_file.clone().map(Self::File))
    }

    /// A governing definition keeps its claims while another is in shadow: its checks may depend on them.
    pub(super) fn held_by(vip: &VipStatus) -> BTreeSet<Self> {
        Self::of(&vip.definition)
            .chain(
                vip.shadow
                    .iter()
                    .flat_map(|shadow| Self::of(&shadow.definition)),
            )
            .collect()
    }
}

/// Who holds each claim.
#[derive(Default)]
pub(super) struct ClaimHolders(HashMap<Claim, BTreeSet<Name>>);

impl ClaimHolders {
    pub fn holders(&self, claim: &Claim) -> Vec<Name> {
        self.0.get(claim).into_iter().flatten().cloned().collect()
    }

    pub fn exchange(
        &mut self,
        vip: &Name,
        old: &BTreeSet<Claim>,
        new: &BTreeSet<Claim>,
        effects: &mut Vec<Effect>,
    ) {
        for claim in new.difference(old) {
            let holders = self.0.entry(claim.clone()).or_default();
            if holders.is_empty() {
                effects.push(Effect::Claim(claim.clone()));
            }
            holders.insert(vip.clone());
        }
        for claim in old.difference(new) {
            if self
                .0
                .get_mut(claim)
                .is_some_and(|holders| holders.remove(vip) && holders.is_empty())
            {
                self.0.remove(claim);
                effects.push(Effect::Release(claim.clone()));
            }
        }
    }
}
