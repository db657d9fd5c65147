//! The routes that are wanted and those that were sent, as a successor is handed them. Which page a
//! prefix is on is part of the format.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    Family, NextHop, PerFamily, Rib,
    adj_rib_out::{AdjRibOut, SentPage},
    rib::Page,
};
use crate::config::{Additions, Attributes, Community, Name, Origin, Route, Weight};

/// Pages that refer to their routes by position, since thousands of prefixes share a few.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedPages {
    routes: Vec<SavedRoute>,
    pages: Vec<SavedPage>,
}

#[derive(Serialize, Deserialize)]
struct SavedRoute {
    attributes: SavedAttributes,
    neighbors: Option<BTreeSet<Name>>,
    #[serde(default)]
    by_neighbor: BTreeMap<Name, SavedAdditions>,
}

#[derive(Serialize, Deserialize)]
struct SavedAdditions {
    prepend: u8,
    communities: Vec<SavedCommunity>,
}

#[derive(Serialize, Deserialize)]
struct SavedAttributes {
    #[serde(default)]
    origin: Origin,
    prepend: u8,
    communities: Vec<SavedCommunity>,
    med: Option<u32>,
    local_pref: u32,
    weight: Option<Weight>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum SavedCommunity {
    Standard(u32),
    Large([u32; 3]),
}

impl SavedCommunity {
    fn of(communities: &BTreeSet<Community>) -> Vec<Self> {
        let saved = communities.iter().map(|community| match *community {
            Community::Standard(value) => Self::Standard(value),
            Community::Large(parts) => Self::Large(parts),
        });
        saved.collect()
    }

    fn restore(saved: &[Self]) -> BTreeSet<Community> {
        let communities = saved.iter().map(|community| match *community {
            Self::Standard(value) => Community::Standard(value),
            Self::Large(parts) => Community::Large(parts),
        });
        communities.collect()
    }
}

impl SavedRoute {
    fn of(
        Route {
            attributes,
            neighbors,
            by_neighbor,
        }: &Route,
    ) -> Self {
        let Attributes {
            origin,
            prepend,
            ref communities,
            med,
            local_pref,
            weight,
        } = **attributes;
        let by_neighbor = by_neighbor.iter().map(|(name, additions)| {
            let saved = SavedAdditions {
                prepend: additions.prepend,
                communities: SavedCommunity::of(&additions.communities),
            };
            (name.clone(), saved)
        });
        Self {
            attributes: SavedAttributes {
                origin,
                prepend,
                communities: SavedCommunity::of(communities),
                med,
                local_pref,
                weight,
            },
            neighbors: neighbors.clone(),
            by_neighbor: by_neighbor.collect(),
        }
    }

    fn restore(&self) -> Arc<Route> {
        let SavedAttributes {
            origin,
            prepend,
            ref communities,
            med,
            local_pref,
            weight,
        } = self.attributes;
        let by_neighbor = self.by_neighbor.iter().map(|(name, saved)| {
            let additions = Additions {
                prepend: saved.prepend,
                communities: SavedCommunity::restore(&saved.communities),
            };
            (name.clone(), additions)
        });
        Arc::new(Route {
            attributes: Arc::new(Attributes {
                origin,
                prepend,
                communities: SavedCommunity::restore(communities),
                med,
                local_pref,
                weight,
            }),
            neighbors: self.neighbors.clone(),
            by_neighbor: by_neighbor.collect(),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct SavedPage {
    version: u64,
    last_withdrawal: u64,
    prefixes: Vec<(IpNet, usize)>,
}

#[derive(Default)]
pub(super) struct PageWriter {
    pub saved: SavedPages,
    route_positions: HashMap<*const Route, usize>,
    page_positions: HashMap<*const Page, usize>,
}

impl PageWriter {
    fn add(&mut self, page: &Page) -> usize {
        let SavedPages { routes, pages } = &mut self.saved;
        let mut prefixes = Vec::with_capacity(page.routes.len());
        for (prefix, route) in &page.routes {
            let position = self
                .route_positions
                .entry(Arc::as_ptr(route))
                .or_insert_with(|| {
                    routes.push(SavedRoute::of(route));
                    routes.len() - 1
                });
            prefixes.push((*prefix, *position));
        }
        pages.push(SavedPage {
            version: page.version,
            last_withdrawal: page.last_withdrawal,
            prefixes,
        });
        pages.len() - 1
    }

    fn add_once(&mut self, page: &Arc<Page>) -> usize {
        if let Some(position) = self.page_positions.get(&Arc::as_ptr(page)) {
            return *position;
        }
        let position = self.add(page);
        self.page_positions.insert(Arc::as_ptr(page), position);
        position
    }
}

impl SavedPages {
    pub fn restore(&self) -> Result<Vec<Arc<Page>>> {
        let routes: Vec<_> = self.routes.iter().map(SavedRoute::restore).collect();
        let mut pages = Vec::new();
        for saved in &self.pages {
            let mut page = Page::default();
            page.version = saved.version;
            page.last_withdrawal = saved.last_withdrawal;
            page.routes.reserve_exact(saved.prefixes.len());
            for (prefix, position) in &saved.prefixes {
                let route = routes.get(*position).context("a route is missing")?;
                page.routes.push((*prefix, route.clone()));
            }
            pages.push(Arc::new(page));
        }
        Ok(pages)
    }
}

#[derive(Serialize, Deserialize)]
pub struct SavedRib {
    version: u64,
    last_withdrawal: u64,
    pages: SavedPages,
}

impl SavedRib {
    pub fn of(rib: &Rib) -> Self {
        let mut writer = PageWriter::default();
        for page in &rib.pages {
            writer.add(page);
        }
        Self {
            version: rib.version,
            last_withdrawal: rib.last_withdrawal,
            pages: writer.saved,
        }
    }

    pub fn restore(&self) -> Result<Rib> {
        let pages = self.pages.restore()?;
        ensure!(
            pages.len() == Rib::default().pages.len(),
            "a page of routes is missing"
        );
        // Each session needs this, and it is better worked out before they stand still.
        for page in &pages {
            page.whole();
        }
        Ok(Rib {
            pages,
            version: self.version,
            last_withdrawal: self.last_withdrawal,
        })
    }
}

/// An Adj-RIB-Out, as its difference from what is wanted. For most neighbors there is none.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedAdjRibOut {
    next_hops: PerFamily<Option<NextHop>>,
    owes_end_of_rib: PerFamily<bool>,
    owes_refresh: PerFamily<bool>,
    behind: Vec<PageBehind>,
}

#[derive(Serialize, Deserialize)]
struct PageBehind {
    number: usize,
    /// The sent page's position among the old pages. `None` if it is the wanted one.
    sent: Option<usize>,
    families: PerFamily<bool>,
    stale: PerFamily<bool>,
}

/// The pages that the sessions' states refer to.
pub(super) struct Pages<'a> {
    pub wanted: &'a Rib,
    pub old: &'a [Arc<Page>],
}

impl SavedAdjRibOut {
    pub fn of(routes: &AdjRibOut, wanted: &Rib, writer: &mut PageWriter) -> Self {
        let mut behind = Vec::new();
        for (number, sent) in routes.pages.iter().enumerate() {
            let is_wanted = Arc::ptr_eq(&sent.page, &wanted.pages[number]);
            if !is_wanted
                || sent.families != routes.sendable()
                || sent.stale != PerFamily::default()
            {
                behind.push(PageBehind {
                    number,
                    sent: (!is_wanted).then(|| writer.add_once(&sent.page)),
                    families: sent.families,
                    stale: sent.stale,
                });
            }
        }
        Self {
            next_hops: routes.next_hops,
            owes_end_of_rib: routes.owes_end_of_rib,
            owes_refresh: routes.owes_refresh,
            behind,
        }
    }

    /// Fills in an Adj-RIB-Out that has been sent nothing.
    pub fn restore(&self, routes: &mut AdjRibOut, pages: &Pages) -> Result<()> {
        routes.next_hops = self.next_hops;
        routes.owes_end_of_rib = self.owes_end_of_rib;
        routes.owes_refresh = self.owes_refresh;

        let sendable = routes.sendable();
        for (sent, wanted) in routes.pages.iter_mut().zip(&pages.wanted.pages) {
            sent.page = wanted.clone();
            sent.families = sendable;
        }
        for behind in &self.behind {
            let sent = routes
                .pages
                .get_mut(behind.number)
                .context("there is no such page")?;
            if let Some(position) = behind.sent {
                sent.page = pages
                    .old
                    .get(position)
                    .context("a page of routes is missing")?
                    .clone();
            }
            sent.families = behind.families;
            sent.stale = behind.stale;
        }

        for SentPage {
            page,
            families,
            count,
            ..
        } in &mut routes.pages
        {
            let is_held =
                |family: Family, route: &Route| families[family] && routes.names.include(route);
            for change in &page.whole().changes {
                if change
                    .new
                    .as_ref()
                    .is_some_and(|route| is_held(change.family, route))
                {
                    *count += change.count;
                }
            }
            routes.count += *count;
        }
        Ok(())
    }
}
