//! Which VIPs hold each claim. The host hears only of the first to take one, and the last to let
//! go.

use std::collections::{BTreeSet, HashMap};

use super::{claim::Claim, effect::Effect};
use crate::config::Name;

#[derive(Default)]
pub(super) struct ClaimHolders(HashMap<Claim, BTreeSet<Name>>);

impl ClaimHolders {
    pub fn is_held(&self, claim: &Claim) -> bool {
        self.0.contains_key(claim)
    }

    pub fn holders(&self, claim: &Claim) -> Vec<Name> {
        self.0.get(claim).into_iter().flatten().cloned().collect()
    }

    pub fn take(&mut self, claim: &Claim, vip: &Name, effects: &mut Vec<Effect>) {
        let holders = self.0.entry(claim.clone()).or_default();
        if holders.is_empty() {
            effects.push(Effect::Claim(claim.clone()));
        }
        holders.insert(vip.clone());
    }

    pub fn release(&mut self, claim: &Claim, vip: &Name, effects: &mut Vec<Effect>) {
        let Some(holders) = self.0.get_mut(claim) else {
            return;
        };
        holders.remove(vip);
        if holders.is_empty() {
            self.0.remove(claim);
            effects.push(Effect::Release(claim.clone()));
        }
    }
}
