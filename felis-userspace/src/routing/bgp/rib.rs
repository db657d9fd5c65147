//! The routes that are wanted.
//!
//! A [`Rib`] is a fixed number of pages, and a change makes a new version of one page. A session
//! remembers which version of each it has sent. So sessions that have been told the same share
//! their memory, and the [`Delta`] between two versions is worked out once for all of them.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use ipnet::IpNet;

use super::{Family, update};
use crate::{config::Route, sync::lock};

/// At the limit on prefixes, a page has about as many routes as there are pages.
const PAGES: usize = 256;

/// The wanted routes. A clone is a snapshot, and costs the same however many routes there are.
#[derive(Clone)]
pub struct Rib {
    pub(super) pages: Vec<Arc<Page>>,
    /// The version, which grows with every change.
    pub version: u64,
    /// The version that last took a route away.
    pub last_withdrawal: u64,
}

impl Default for Rib {
    fn default() -> Self {
        let empty = Arc::<Page>::default();
        Self {
            pages: vec![empty; PAGES],
            version: 0,
            last_withdrawal: 0,
        }
    }
}

impl Rib {
    /// Gives each prefix that route or, with `None`, none.
    pub fn apply(&mut self, changes: impl IntoIterator<Item = (IpNet, Option<Arc<Route>>)>) {
        self.version += 1;
        for (prefix, route) in changes {
            let slot = &mut self.pages[page_number(prefix)];
            if slot.version != self.version {
                *slot = Arc::new(slot.successor(self.version));
            }
            let page = Arc::get_mut(slot).expect("nobody has seen this version yet");

            match (
                page.routes
                    .binary_search_by_key(&prefix, |(prefix, _)| *prefix),
                route,
            ) {
                (Ok(at), Some(route)) => page.routes[at].1 = route,
                (Err(at), Some(route)) => page.routes.insert(at, (prefix, route)),
                (Ok(at), None) => {
                    page.routes.remove(at);
                    page.last_withdrawal = self.version;
                    self.last_withdrawal = self.version;
                }
                (Err(_), None) => {}
            }
        }
    }
}

/// A prefix's page. Multiplying by the golden ratio spreads any regular set of addresses evenly.
pub(super) fn page_number(prefix: IpNet) -> usize {
    const GOLDEN: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
    let bits = match prefix.addr() {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    let number = bits.unbounded_shr((prefix.max_prefix_len() - prefix.prefix_len()).into());
    let mixed = (number ^ number >> 64).wrapping_mul(GOLDEN);
    mixed.to_be_bytes()[0].into()
}

/// One version of one page. It never changes once that version has been seen.
#[derive(Default)]
pub(super) struct Page {
    pub version: u64,
    pub last_withdrawal: u64,
    /// The routes, in order of prefix.
    pub routes: Vec<(IpNet, Arc<Route>)>,
    /// The last few deltas that were asked for, the latest last.
    deltas: Mutex<Vec<Arc<Delta>>>,
}

/// What differs between two versions of a page, whichever the neighbor.
pub(super) struct Delta {
    from_version: u64,
    pub changes: Vec<Change>,
}

/// Prefixes that go from one route to another.
pub(super) struct Change {
    pub family: Family,
    pub old: Option<Arc<Route>>,
    pub new: Option<Arc<Route>>,
    pub count: usize,
    /// The prefixes, as an UPDATE carries them.
    pub nlri: Vec<u8>,
}

impl Page {
    const DELTAS_KEPT: usize = 3;

    fn successor(&self, version: u64) -> Self {
        let mut routes = Vec::with_capacity(self.routes.len() + 1);
        routes.extend_from_slice(&self.routes);
        Self {
            version,
            last_withdrawal: self.last_withdrawal,
            routes,
            deltas: Mutex::default(),
        }
    }

    /// All its routes, as changes from nothing.
    pub fn whole(&self) -> Arc<Delta> {
        self.since(&Self::default())
    }

    pub fn since(&self, old: &Self) -> Arc<Delta> {
        let mut deltas = lock(&self.deltas);
        if let Some(known) = deltas
            .iter()
            .find(|delta| delta.from_version == old.version)
        {
            return known.clone();
        }

        let delta = Arc::new(Delta::between(old, self));
        // The empty page is of every number, so the version alone does not say which is meant.
        if self.version > 0 {
            if deltas.len() == Self::DELTAS_KEPT {
                deltas.remove(0);
            }
            deltas.push(delta.clone());
        }
        delta
    }
}

impl Delta {
    fn between(old: &Page, new: &Page) -> Self {
        let mut changes = Vec::new();
        let mut positions = HashMap::new();
        let mut note = |prefix: &IpNet, old: Option<&Arc<Route>>, new: Option<&Arc<Route>>| {
            // Equal routes are nearly always one allocation, and each session compares the rest.
            let family = Family::of(prefix);
            let key = (family, old.map(Arc::as_ptr), new.map(Arc::as_ptr));
            if key.1 == key.2 {
                return;
            }

            let position = *positions.entry(key).or_insert_with(|| {
                changes.push(Change {
                    family,
                    old: old.cloned(),
                    new: new.cloned(),
                    count: 0,
                    nlri: Vec::new(),
                });
                changes.len() - 1
            });
            changes[position].count += 1;
            update::encode_prefix(prefix, &mut changes[position].nlri);
        };

        let mut olds = old.routes.iter().peekable();
        for (prefix, route) in &new.routes {
            while let Some((gone, was)) = olds.next_if(|(earlier, _)| earlier < prefix) {
                note(gone, Some(was), None);
            }
            let was = olds.next_if(|(same, _)| same == prefix);
            note(prefix, was.map(|(_, was)| was), Some(route));
        }
        for (gone, was) in olds {
            note(gone, Some(was), None);
        }

        changes.shrink_to_fit();
        Self {
            from_version: old.version,
            changes,
        }
    }
}
