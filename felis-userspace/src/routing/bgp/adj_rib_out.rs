//! What one neighbor has been told, and what to tell it next.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    sync::Arc,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    Family, PerFamily, Rib,
    rib::{Change, Page, page_number},
    update::{self, Encoding, NextHop},
};
use crate::config::{Attributes, Community, Name, Origin, Route, Weight};

/// How far a neighbor has been brought, in versions of the [`Rib`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The version up to which every withdrawal has been written.
    pub withdrawals: u64,
    /// The version up to which everything has been written.
    pub everything: Option<u64>,
}

/// One neighbor's Adj-RIB-Out. It holds what was sent rather than a queue of changes, so a slow
/// neighbor costs bounded memory, and a change that is undone before it is sent is never sent.
#[derive(Clone)]
pub struct AdjRibOut {
    pub(super) names: NeighborNames,
    pub encoding: Encoding,
    /// Each family's next hop. `None` if the family cannot be sent.
    pub(super) next_hops: PerFamily<Option<NextHop>>,
    pub(super) pages: Vec<SentPage>,
    pub(super) count: usize,
    /// The numbers of the pages that are out of date, the most urgent last.
    to_send: Vec<usize>,
    /// The version that `to_send` was made for.
    planned_for: Option<u64>,
    pub(super) owes_end_of_rib: PerFamily<bool>,
    pub(super) owes_refresh: PerFamily<bool>,
}

/// What routes may call the neighbor.
#[derive(Clone)]
pub(super) struct NeighborNames {
    present: Name,
    /// The neighbor's name before a take-over. A definition that still governs may use it.
    pub former: Option<Name>,
}

impl NeighborNames {
    pub fn include(&self, route: &Route) -> bool {
        route.is_for(&self.present) || self.former.as_ref().is_some_and(|name| route.is_for(name))
    }

    /// What the neighbor is sent of a route. `None` if the route is not for it.
    fn attributes_of(&self, route: &Route) -> Option<Arc<Attributes>> {
        let former = self.former.as_deref();
        match former {
            Some(name) if route.by_neighbor.contains_key(name) => route.attributes_for(name),
            _ => route
                .attributes_for(&self.present)
                .or_else(|| route.attributes_for(former?)),
        }
    }
}

/// A route as a neighbor was sent it.
pub struct SentRoute {
    pub prefix: IpNet,
    pub next_hop: NextHop,
    pub origin: Origin,
    pub as_path: Vec<u32>,
    pub communities: BTreeSet<Community>,
    pub med: Option<u32>,
    pub local_pref: Option<u32>,
    pub weight: Option<Weight>,
}

#[derive(Clone)]
pub(super) struct SentPage {
    pub(super) page: Arc<Page>,
    /// The families whose routes were sent from it.
    pub(super) families: PerFamily<bool>,
    /// The families that must be sent again, changed or not.
    pub(super) stale: PerFamily<bool>,
    pub(super) count: usize,
}

impl SentPage {
    fn owes_withdrawal(&self, wanted: &Page) -> bool {
        self.count > 0 && wanted.last_withdrawal > self.page.version
    }
}

impl AdjRibOut {
    pub fn new(neighbor: Name, encoding: Encoding, families: PerFamily<bool>) -> Self {
        let pages = Rib::default().pages.into_iter().map(|page| SentPage {
            page,
            families: PerFamily::default(),
            stale: PerFamily::default(),
            count: 0,
        });
        Self {
            names: NeighborNames {
                present: neighbor,
                former: None,
            },
            encoding,
            next_hops: PerFamily::default(),
            pages: pages.collect(),
            count: 0,
            to_send: Vec::new(),
            planned_for: None,
            owes_end_of_rib: families,
            owes_refresh: PerFamily::default(),
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Every route that has been sent, in no order.
    pub fn sent(&self) -> impl Iterator<Item = SentRoute> {
        self.pages.iter().flat_map(move |sent| {
            let routes = sent.page.routes.iter();
            routes.filter_map(move |(prefix, route)| self.as_sent(sent, *prefix, route))
        })
    }

    pub fn sent_for(&self, prefix: IpNet) -> Option<SentRoute> {
        let sent = self.pages.get(page_number(prefix))?;
        let routes = &sent.page.routes;
        let position = routes
            .binary_search_by_key(&prefix, |(prefix, _)| *prefix)
            .ok()?;
        self.as_sent(sent, prefix, &routes[position].1)
    }

    /// A route as this neighbor gets it. `None` if it is not sent the route.
    fn as_sent(&self, page: &SentPage, prefix: IpNet, route: &Route) -> Option<SentRoute> {
        let family = Family::of(&prefix);
        if !page.families[family] {
            return None;
        }
        let attributes = self
            .encoding
            .additions
            .applied_to(&*self.names.attributes_of(route)?);
        Some(SentRoute {
            prefix,
            next_hop: self.next_hops[family]?,
            as_path: vec![self.encoding.asn.0; self.encoding.path_length(&attributes)],
            origin: attributes.origin,
            med: attributes.med,
            local_pref: self.encoding.is_internal.then_some(attributes.local_pref),
            communities: attributes.communities,
            weight: attributes.weight,
        })
    }

    pub fn set_next_hops(&mut self, next_hops: PerFamily<Option<NextHop>>) {
        let before = mem::replace(&mut self.next_hops, next_hops);
        for family in Family::BOTH {
            if before[family] != next_hops[family] {
                self.resend(family);
            }
        }
    }

    /// Notes a route refresh (RFC 2918). Nothing is sent yet, so that a flood of requests costs no
    /// more than one.
    pub fn ask_again(&mut self, family: Family) {
        self.owes_refresh[family] = true;
    }

    /// The families that have a next hop.
    pub(super) fn sendable(&self) -> PerFamily<bool> {
        PerFamily::from_fn(|family| self.next_hops[family].is_some())
    }

    pub(super) fn resend(&mut self, family: Family) {
        for sent in &mut self.pages {
            sent.stale[family] = true;
        }
        self.planned_for = None;
    }

    /// Whether `write` has anything left to do for this version.
    pub fn is_behind(&self, rib: &Rib) -> bool {
        self.planned_for != Some(rib.version)
            || !self.to_send.is_empty()
            || self.owes_refresh != PerFamily::default()
    }

    /// Writes the next batch of differences, the most urgent first. Returns how far that brings the
    /// neighbor.
    pub fn write(&mut self, rib: &Rib, mut progress: Progress, out: &mut Vec<u8>) -> Progress {
        if self.to_send.is_empty() {
            for family in mem::take(&mut self.owes_refresh).selected() {
                self.resend(family);
            }
        }
        if self.planned_for != Some(rib.version) {
            self.plan(rib);
        }

        let mut batch = Batch::default();
        // Withdrawals go out by themselves, so that every other neighbor has them sooner.
        let is_urgent = self.is_next_urgent(rib);
        while !batch.is_full()
            && self.is_next_urgent(rib) == is_urgent
            && let Some(number) = self.to_send.pop()
        {
            self.send_page(number, rib, &mut batch);
        }
        // Or pages that keep changing could keep an old one waiting for ever.
        if !is_urgent && !self.to_send.is_empty() {
            let oldest = self.to_send.remove(0);
            self.send_page(oldest, rib, &mut batch);
        }
        batch.encode(&self.encoding, self.next_hops, out);

        if !self.is_next_urgent(rib) {
            progress.withdrawals = rib.last_withdrawal;
        }
        if self.to_send.is_empty() {
            progress.everything = Some(rib.version);
            for family in mem::take(&mut self.owes_end_of_rib).selected() {
                update::end_of_rib(family, out);
            }
        }
        progress
    }

    /// Orders the pages to send. Withdrawals come first, and then the latest change: a VIP that
    /// fails overtakes a drain.
    fn plan(&mut self, rib: &Rib) {
        let is_out_of_date = |number: &usize| {
            let sent = &self.pages[*number];
            !Arc::ptr_eq(&sent.page, &rib.pages[*number]) || sent.stale != PerFamily::default()
        };
        self.to_send = (0..self.pages.len()).filter(is_out_of_date).collect();
        self.to_send.sort_by_key(|number| {
            let wanted = &rib.pages[*number];
            (self.pages[*number].owes_withdrawal(wanted), wanted.version)
        });
        self.planned_for = Some(rib.version);
    }

    fn is_next_urgent(&self, rib: &Rib) -> bool {
        self.to_send
            .last()
            .is_some_and(|number| self.pages[*number].owes_withdrawal(&rib.pages[*number]))
    }

    fn send_page(&mut self, number: usize, rib: &Rib, batch: &mut Batch) {
        let wanted = &rib.pages[number];
        let can_send = self.sendable();
        let sent = &mut self.pages[number];
        let starts_afresh =
            PerFamily::from_fn(|family| sent.stale[family] || !sent.families[family]);
        let attributes = |route: &Option<Arc<Route>>| self.names.attributes_of(route.as_ref()?);
        self.count -= sent.count;

        let mut count = sent.count;
        if sent.count > 0 {
            for change in &wanted.since(&sent.page).changes {
                if !sent.families[change.family] || !can_send[change.family] {
                    continue;
                }
                match (attributes(&change.old), attributes(&change.new)) {
                    (Some(_), None) => {
                        count -= change.count;
                        batch.withdraw(change);
                    }
                    (old, Some(new)) => {
                        if old.is_none() {
                            count += change.count;
                        }
                        if !starts_afresh[change.family] && old.as_ref() != Some(&new) {
                            batch.announce(change, new);
                        }
                    }
                    (None, None) => {}
                }
            }
            for family in sent.families.selected().filter(|family| !can_send[*family]) {
                for change in &sent.page.whole().changes {
                    if change.family == family && attributes(&change.new).is_some() {
                        batch.withdraw(change);
                    }
                }
            }
        }

        // A large reload changes each page many times, and must not encode all of it each time.
        let needs_whole_page =
            sent.count == 0 || sent.families != can_send || sent.stale != PerFamily::default();
        if needs_whole_page {
            count = 0;
            for change in &wanted.whole().changes {
                if !can_send[change.family] {
                    continue;
                }
                let Some(attributes) = attributes(&change.new) else {
                    continue;
                };
                count += change.count;
                if starts_afresh[change.family] || sent.count == 0 {
                    batch.announce(change, attributes);
                }
            }
        }

        self.count += count;
        *sent = SentPage {
            page: wanted.clone(),
            families: can_send,
            stale: PerFamily::default(),
            count,
        };
    }
}

/// Prefixes on their way into UPDATEs.
#[derive(Default)]
struct Batch {
    withdrawn: PerFamily<Vec<u8>>,
    announced: HashMap<(Family, Arc<Attributes>), Vec<u8>>,
    prefixes: usize,
}

impl Batch {
    /// Whether the batch is full. That bounds both the work done in one go, and what a withdrawal
    /// can be stuck behind.
    fn is_full(&self) -> bool {
        self.prefixes >= 2048 || self.announced.len() >= 64
    }

    fn withdraw(&mut self, change: &Change) {
        self.withdrawn[change.family].extend(&change.nlri);
        self.prefixes += change.count;
    }

    fn announce(&mut self, change: &Change, attributes: Arc<Attributes>) {
        self.announced
            .entry((change.family, attributes))
            .or_default()
            .extend(&change.nlri);
        self.prefixes += change.count;
    }

    fn encode(self, encoding: &Encoding, next_hops: PerFamily<Option<NextHop>>, out: &mut Vec<u8>) {
        for family in Family::BOTH {
            let multiprotocol = matches!(next_hops[family], Some(NextHop::Ipv6 { .. }));
            update::withdraw(family, multiprotocol, &self.withdrawn[family], out);
        }
        for ((family, attributes), nlri) in self.announced {
            if let Some(next_hop) = next_hops[family] {
                encoding.announce(family, next_hop, &attributes, &nlri, out);
            }
        }
    }
}
