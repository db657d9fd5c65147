//! What an edit would do, for a reload's report.

use std::{sync::Arc, time::Instant};

use ipnet::IpNet;

use super::{drain::Drains, effect::Effect, health::CheckId, machine::Engine, vip::VipStatus};
use crate::config::Vip;

/// What an edit would do to a VIP.
pub struct Forecast {
    pub withdrawn: Vec<IpNet>,
    pub is_pending: bool,
}

impl Engine {
    /// Tries a new definition, or with `None` its removal, on a copy of a VIP.
    pub fn forecast(
        mut status: VipStatus,
        new: Option<&Arc<Vip>>,
        drains: &Drains,
        now: Instant,
    ) -> Forecast {
        let mut engine = Self::new(Drains {
            node: drains.node.clone(),
            ..Drains::default()
        });
        let own_drain = drains.vips.get(&status.name).cloned();
        // Beyond the copy's own checks.
        engine.running_checks.last_id = CheckId(u64::MAX / 2);
        if let Some(new) = new {
            status.name = new.name.clone();
        }
        let name = status.name.clone();
        engine.conditions.drains.set(Some(&name), own_drain);
        let cluster = &mut engine.conditions.cluster;
        cluster.exclusion.clone_from(&status.exclusion);
        cluster.endpoint_states.extend(
            status
                .endpoint_state
                .clone()
                .map(|endpoint_state| (name.clone(), endpoint_state)),
        );
        engine.vips.insert(name.clone(), status);
        match new {
            Some(new) => engine.put(new.clone(), false, now),
            None => engine.remove(&name, now),
        }

        let withdrawn = engine.effects.iter().filter_map(|effect| match effect {
            Effect::Route(prefix, None) => Some(*prefix),
            _ => None,
        });
        Forecast {
            withdrawn: withdrawn.collect(),
            is_pending: engine.vip(&name).is_some_and(|vip| vip.shadow.is_some()),
        }
    }
}
