//! What scales a VIP's weight: `felis weight`, and `ramp_up`.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::config::{Name, Percent};

/// What `felis weight` has set for the node and for single VIPs. Each is below 100%.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WeightScales {
    pub node: Option<Percent>,
    pub vips: BTreeMap<Name, Percent>,
}

impl WeightScales {
    pub fn is_empty(&self) -> bool {
        self.node.is_none() && self.vips.is_empty()
    }

    /// The lower of the two that can bear on a VIP.
    pub fn on(&self, vip: &str) -> Percent {
        let both = self.node.iter().chain(self.vips.get(vip));
        both.copied().min().unwrap_or(Percent::FULL)
    }

    /// Sets a VIP's or, without one, the node's.
    pub fn set(&mut self, vip: Option<&Name>, percent: Percent) {
        let is_scaled = percent < Percent::FULL;
        match vip {
            None => self.node = is_scaled.then_some(percent),
            Some(vip) if is_scaled => drop(self.vips.insert(vip.clone(), percent)),
            Some(vip) => drop(self.vips.remove(vip)),
        }
    }

    pub(super) fn rename(&mut self, from: &str, to: &Name) {
        if let Some(percent) = self.vips.remove(from) {
            self.vips.insert(to.clone(), percent);
        }
    }
}

/// One of the equally long steps of `ramp_up`, counted from zero.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RampStep(u8);

impl RampStep {
    #[allow(clippy::cast_possible_truncation, reason = "there are a few")]
    const COUNT: u8 = Percent::RAMP.len() as u8;

    /// The step after `elapsed` of a ramp of this length. `None` once it is over.
    pub(super) fn at(elapsed: Duration, length: Duration) -> Option<Self> {
        (0..Self::COUNT)
            .map(Self)
            .find(|step| elapsed < step.end(length))
    }

    /// How long after the ramp's start this step ends.
    pub(super) fn end(self, length: Duration) -> Duration {
        length / Self::COUNT.into() * (u32::from(self.0) + 1)
    }

    pub fn percent(self) -> Percent {
        Percent::RAMP
            .get(usize::from(self.0))
            .copied()
            .unwrap_or(Percent::FULL)
    }
}
