//! What is wanted, what one neighbor has been told, and the difference.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use ipnet::IpNet;

use super::{
    Family, PerFamily,
    update::{self, Dialect, NextHop},
};
use crate::config::{Attributes, Name, Route};

/// The routes that the engine wants announced.
#[derive(Default)]
pub struct Rib {
    routes: BTreeMap<IpNet, Arc<Route>>,
    /// The engine or the probes are stuck, so no route is wanted.
    pub lease_expired: bool,
}

impl Rib {
    pub fn set(&mut self, prefix: IpNet, route: Option<Arc<Route>>) {
        match route {
            Some(route) => self.routes.insert(prefix, route),
            None => self.routes.remove(&prefix),
        };
    }

    pub fn prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.routes.keys().copied()
    }

    fn wanted(&self, prefix: &IpNet, neighbor: &str) -> Option<&Arc<Attributes>> {
        let route = self
            .routes
            .get(prefix)
            .filter(|route| !self.lease_expired && route.is_for(neighbor));
        route.map(|route| &route.attributes)
    }
}

/// One session's Adj-RIB-Out. It holds sets of prefixes that differ rather than a queue of changes,
/// so a slow neighbor costs bounded memory, and a change that is undone before it is sent is never
/// sent.
pub struct AdjRibOut {
    neighbor: Name,
    dialect: Dialect,
    /// `None` for a family that cannot be sent.
    next_hops: PerFamily<Option<NextHop>>,
    /// `None` for a route that the neighbor has, and must be sent again whatever its attributes.
    sent: HashMap<IpNet, Option<Arc<Attributes>>>,
    to_withdraw: BTreeSet<IpNet>,
    to_announce: BTreeSet<IpNet>,
    owes_end_of_rib: PerFamily<bool>,
    owes_refresh: PerFamily<bool>,
}

impl AdjRibOut {
    /// How many prefixes to turn into bytes at a time. It bounds both the work done in one go, and
    /// what a withdrawal can be stuck behind.
    const BATCH: usize = 2048;

    pub fn new(neighbor: Name, dialect: Dialect, families: PerFamily<bool>) -> Self {
        Self {
            neighbor,
            dialect,
            next_hops: PerFamily::default(),
            sent: HashMap::new(),
            to_withdraw: BTreeSet::new(),
            to_announce: BTreeSet::new(),
            owes_end_of_rib: families,
            owes_refresh: PerFamily::default(),
        }
    }

    pub fn count(&self) -> usize {
        self.sent.len()
    }

    pub fn set_next_hops(&mut self, next_hops: PerFamily<Option<NextHop>>, rib: &Rib) {
        let before = std::mem::replace(&mut self.next_hops, next_hops);
        for family in Family::BOTH {
            if before[family] != next_hops[family] {
                self.resend(family, rib);
            }
        }
    }

    /// A route refresh (RFC 2918). It is only noted, so that a flood of requests costs no more than
    /// one.
    pub fn ask_again(&mut self, family: Family) {
        self.owes_refresh[family] = true;
    }

    fn resend(&mut self, family: Family, rib: &Rib) {
        for (prefix, sent) in &mut self.sent {
            if Family::of(prefix) == family {
                *sent = None;
            }
        }
        for prefix in rib.prefixes().filter(|prefix| Family::of(prefix) == family) {
            self.reconsider(prefix, rib);
        }
    }

    pub fn reconsider(&mut self, prefix: IpNet, rib: &Rib) {
        let wanted = rib
            .wanted(&prefix, &self.neighbor)
            .filter(|_| self.next_hops[Family::of(&prefix)].is_some());
        self.to_withdraw.remove(&prefix);
        self.to_announce.remove(&prefix);
        match (wanted, self.sent.get(&prefix)) {
            (None, None) => {}
            (None, Some(_)) => {
                self.to_withdraw.insert(prefix);
            }
            (Some(wanted), Some(Some(sent))) if wanted == sent => {}
            (Some(_), _) => {
                self.to_announce.insert(prefix);
            }
        }
    }

    /// Writes the next batch of differences, withdrawals first.
    pub fn write(&mut self, rib: &Rib, out: &mut Vec<u8>) {
        if !self.to_withdraw.is_empty() {
            return self.write_withdrawals(out);
        }
        if self.to_announce.is_empty() {
            for family in std::mem::take(&mut self.owes_refresh).selected() {
                self.resend(family, rib);
            }
        }
        self.write_announcements(rib, out);
        if self.to_announce.is_empty() {
            for family in std::mem::take(&mut self.owes_end_of_rib).selected() {
                update::end_of_rib(family, out);
            }
        }
    }

    fn write_withdrawals(&mut self, out: &mut Vec<u8>) {
        let batch = Self::take_batch(&mut self.to_withdraw);
        for prefix in &batch {
            self.sent.remove(prefix);
        }
        for prefixes in batch.chunk_by(|a, b| Family::of(a) == Family::of(b)) {
            let family = Family::of(&prefixes[0]);
            let multiprotocol = matches!(self.next_hops[family], Some(NextHop::Ipv6 { .. }));
            update::withdraw(family, multiprotocol, prefixes, out);
        }
    }

    fn write_announcements(&mut self, rib: &Rib, out: &mut Vec<u8>) {
        /// Prefixes that can share UPDATEs.
        struct Group<'a> {
            family: Family,
            attributes: &'a Attributes,
            prefixes: Vec<IpNet>,
        }

        let mut groups = Vec::new();
        let mut positions = HashMap::new();
        for prefix in Self::take_batch(&mut self.to_announce) {
            let Some(attributes) = rib.wanted(&prefix, &self.neighbor) else {
                continue;
            };
            let family = Family::of(&prefix);
            let position = *positions.entry((family, attributes)).or_insert_with(|| {
                groups.push(Group {
                    family,
                    attributes,
                    prefixes: Vec::new(),
                });
                groups.len() - 1
            });
            groups[position].prefixes.push(prefix);
            self.sent.insert(prefix, Some(attributes.clone()));
        }

        for Group {
            family,
            attributes,
            prefixes,
        } in groups
        {
            if let Some(next_hop) = self.next_hops[family] {
                self.dialect
                    .announce(family, next_hop, attributes, &prefixes, out);
            }
        }
    }

    fn take_batch(set: &mut BTreeSet<IpNet>) -> Vec<IpNet> {
        std::iter::from_fn(|| set.pop_first())
            .take(Self::BATCH)
            .collect()
    }
}
