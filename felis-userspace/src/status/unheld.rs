//! Since when no router has held a VIP's route.

use std::{collections::BTreeMap, time::Instant};

use crate::{
    clock::Moment,
    config::Name,
    engine::{PublishedVips, VipState, VipStatus},
    routing::{EstablishedSession, RecipientCounter},
};

/// Whether the VIP should have a route, and no router holds it.
pub(super) fn is_unheld(vip: &VipStatus, recipients: &mut RecipientCounter) -> bool {
    vip.state != VipState::Withdrawn && holders(vip, recipients) == Some(0)
}

/// How many neighbors hold the VIP's route. `None` if the file keeps it from them all.
pub(super) fn holders(vip: &VipStatus, recipients: &mut RecipientCounter) -> Option<usize> {
    (!vip.definition.policy.routes.are_for_nobody()).then(|| recipients.of(vip.routed()))
}

#[derive(Default)]
pub(super) struct UnheldVips {
    pub since: BTreeMap<Name, Moment>,
    /// The version of the wanted routes and the sessions that `since` is for.
    basis: Option<(u64, Vec<EstablishedSession>)>,
}

impl UnheldVips {
    /// Looks at the VIPs again, if the routes or the sessions have changed.
    pub fn update(
        &mut self,
        vips: &PublishedVips,
        routes_version: u64,
        mut recipients: RecipientCounter,
    ) {
        if self.basis.as_ref().is_some_and(|(version, sessions)| {
            *version == routes_version && *sessions == recipients.sessions
        }) {
            return;
        }
        let now = Instant::now().into();
        self.since = vips.read(|vips| {
            let unheld = vips.values().filter(|vip| is_unheld(vip, &mut recipients));
            let since = |name| self.since.get(name).copied().unwrap_or(now);
            unheld
                .map(|vip| (vip.name.clone(), since(&vip.name)))
                .collect()
        });
        self.basis = Some((routes_version, recipients.sessions));
    }

    /// For a VIP that is unheld. One that `update` has not seen so has just got its route.
    pub fn since(&self, vip: &VipStatus) -> Instant {
        self.since
            .get(&vip.name)
            .map_or(vip.since, |since| (*since).into())
    }
}
