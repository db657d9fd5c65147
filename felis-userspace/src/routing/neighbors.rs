//! The sessions' states as the routing thread has last published them, for other threads to read.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use tokio::sync::watch;

use super::{
    bfd,
    bgp::{self, NeighborStatus, SessionState},
    neighbor_change::LiveSession,
};
use crate::config::{Asn, Family, Name, Neighbor, PerFamily, Route};

#[derive(Clone)]
pub struct Neighbors(Arc<[NeighborFeed]>);

pub struct NeighborFeed {
    pub neighbor: Neighbor,
    pub bgp: watch::Receiver<NeighborStatus>,
    pub bfd: Option<watch::Receiver<bfd::Status>>,
}

impl NeighborFeed {
    pub fn is_established(&self) -> bool {
        self.bgp.borrow().state == SessionState::Established
    }
}

#[derive(PartialEq)]
pub struct EstablishedSession {
    pub neighbor: Name,
    /// The router's ASN and BGP identifier, which all its sessions share.
    pub router: (Asn, Ipv4Addr),
    /// The neighbor's `families`.
    pub wanted: PerFamily<bool>,
    /// Why a family's routes cannot be sent.
    pub obstacles: PerFamily<Option<&'static str>>,
}

impl EstablishedSession {
    pub fn carries(&self, family: Family) -> bool {
        self.wanted[family] && self.obstacles[family].is_none()
    }
}

/// Counts the established neighbors that are sent a route.
pub struct RecipientCounter {
    pub sessions: Vec<EstablishedSession>,
    /// The counts so far, by route and families, since thousands of VIPs share a few.
    counts: HashMap<(*const Route, [bool; 2]), usize>,
}

impl RecipientCounter {
    /// How many neighbors are sent `routed`, which is a route with the families of its prefixes.
    pub fn of(&mut self, routed: Option<(&Arc<Route>, PerFamily<bool>)>) -> usize {
        let Some((route, families)) = routed else {
            return 0;
        };
        let is_sent_it = |session: &&EstablishedSession| {
            route.is_for(&session.neighbor)
                && families.selected().any(|family| session.carries(family))
        };
        let key = (
            Arc::as_ptr(route),
            Family::BOTH.map(|family| families[family]),
        );
        let count = || self.sessions.iter().filter(is_sent_it).count();
        *self.counts.entry(key).or_insert_with(count)
    }
}

impl Neighbors {
    pub fn of(bgp: &bgp::Speaker, bfd: &bfd::Speaker) -> Self {
        let feeds = bgp.statuses().map(|(neighbor, bgp)| NeighborFeed {
            neighbor: neighbor.clone(),
            bgp,
            bfd: bfd.status(&neighbor.name),
        });
        Self(feeds.collect())
    }

    /// Every neighbor, in order of name.
    pub fn all(&self) -> &[NeighborFeed] {
        &self.0
    }

    fn established(&self) -> impl Iterator<Item = (&Neighbor, bgp::Negotiated)> {
        let feeds = self.0.iter();
        feeds.filter_map(|feed| Some((&feed.neighbor, feed.bgp.borrow().negotiated?)))
    }

    /// The address at this end of each established session.
    pub fn local_addresses(&self) -> BTreeMap<Name, IpAddr> {
        self.established()
            .map(|(neighbor, session)| (neighbor.name.clone(), session.local_address))
            .collect()
    }

    pub fn live_sessions(&self) -> BTreeMap<Name, LiveSession> {
        let sessions = self.established().map(|(neighbor, negotiated)| {
            let session = LiveSession {
                asn: negotiated.asn,
                local_address: negotiated.local_address,
                has_route_refresh: negotiated.has_route_refresh,
            };
            (neighbor.name.clone(), session)
        });
        sessions.collect()
    }

    pub fn recipients(&self) -> RecipientCounter {
        let sessions = self
            .established()
            .map(|(neighbor, negotiated)| EstablishedSession {
                neighbor: neighbor.name.clone(),
                router: (negotiated.asn, negotiated.router_id),
                wanted: neighbor.families,
                obstacles: negotiated.obstacles,
            });
        RecipientCounter {
            sessions: sessions.collect(),
            counts: HashMap::new(),
        }
    }
}
