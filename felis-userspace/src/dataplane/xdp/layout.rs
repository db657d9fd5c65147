//! Which prefix has which slot, and what must never be dropped.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::{Arc, atomic::AtomicBool},
};

use felis_ebpf::maps::{Flags, HOLE, QuicPorts, Target};
use ipnet::IpNet;

use crate::config::{Name, VipFilter};

/// Whether each slot is wanted closed. A slot that must never drop stays open all the same.
pub type ClosedSlots = Arc<[AtomicBool]>;

/// A VIP's prefix, as the filter is told of it.
#[derive(Clone, Debug)]
pub struct FilterPrefix {
    pub prefix: IpNet,
    pub vip: Name,
    /// Whether the prefix is closed, if it is new to the filter.
    pub starts_closed: bool,
    /// Whether the file shows it to be the node's own address.
    pub is_own_address: bool,
    pub keeps_connections: bool,
    pub quic_ports: QuicPorts,
    pub filter: Option<Arc<VipFilter>>,
}

impl FilterPrefix {
    /// A prefix that starts closed, and has no feature.
    pub fn plain(prefix: impl Into<IpNet>) -> Self {
        Self {
            prefix: prefix.into(),
            vip: "vip".into(),
            starts_closed: true,
            is_own_address: false,
            keeps_connections: false,
            quic_ports: QuicPorts::default(),
            filter: None,
        }
    }
}

/// The addresses that are the host's own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostAddresses {
    /// The addresses of the attached interfaces. One that is itself a VIP is treated as a VIP.
    pub interfaces: BTreeSet<IpAddr>,
    /// The local addresses of the BGP connections. One that is a VIP is counted and never dropped,
    /// or the route could not return.
    pub sessions: BTreeSet<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Slot {
    pub number: u32,
    pub vip: Name,
    /// Whether it is in `xdp.exempt`, or has a BGP session.
    pub never_drop: bool,
    pub is_exempt: bool,
    /// Whether only a block that names its VIP touches it.
    pub is_own_address: bool,
    pub keeps_connections: bool,
    pub quic_ports: QuicPorts,
    pub filter: Option<Arc<VipFilter>>,
}

impl Slot {
    pub fn filter_in_force(&self) -> Option<&VipFilter> {
        if self.never_drop {
            None
        } else {
            self.filter.as_deref()
        }
    }

    pub fn flags(&self, is_wanted_closed: bool) -> Flags {
        let is_closed = is_wanted_closed && !self.never_drop;
        Flags::new(is_closed, self.keeps_connections, self.is_own_address)
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Layout {
    pub slots: HashMap<IpNet, Slot>,
    /// Parts of VIPs' prefixes that are neither counted nor dropped.
    pub holes: BTreeSet<IpNet>,
}

impl Layout {
    /// The layout that follows this one. A prefix that stays keeps its slot, and so its counters; a
    /// new one gets the lowest that is free in both, since packets use the old layout until the
    /// last moment.
    pub fn followed_by(
        &self,
        wanted: &[FilterPrefix],
        exempt: &BTreeSet<IpNet>,
        own: &HostAddresses,
    ) -> Self {
        let taken: HashSet<u32> = self.slots.values().map(|slot| slot.number).collect();
        let mut free = (0..).filter(|number| !taken.contains(number));
        let exempt_lengths = lengths(exempt);
        let is_exempt =
            |prefix: &IpNet| covering(prefix, &exempt_lengths).any(|wider| exempt.contains(&wider));
        let is_session = |prefix| {
            crate::config::host_address(prefix).is_some_and(|host| own.sessions.contains(&host))
        };
        let slots = wanted.iter().map(|wanted| {
            let prefix = &wanted.prefix;
            let number = self
                .slots
                .get(prefix)
                .map(|slot| slot.number)
                .or_else(|| free.next())
                .unwrap_or(HOLE);
            let is_exempt = is_exempt(prefix);
            let never_drop = is_exempt || is_session(prefix);
            (
                *prefix,
                Slot {
                    number,
                    vip: wanted.vip.clone(),
                    keeps_connections: wanted.keeps_connections,
                    quic_ports: wanted.quic_ports,
                    filter: wanted.filter.clone(),
                    never_drop,
                    is_exempt,
                    is_own_address: wanted.is_own_address || never_drop,
                },
            )
        });
        let slots: HashMap<_, _> = slots.collect();

        let vip_lengths = lengths(slots.keys());
        let is_inside =
            |hole: &IpNet| covering(hole, &vip_lengths).any(|wider| slots.contains_key(&wider));
        let hosts = own
            .interfaces
            .iter()
            .chain(&own.sessions)
            .map(|address| IpNet::from(*address));
        let holes = exempt
            .iter()
            .copied()
            .chain(hosts)
            .filter(|hole| !slots.contains_key(hole) && is_inside(hole));
        Self {
            holes: holes.collect(),
            slots,
        }
    }

    /// What goes into the table, with the VIPs' filters at these positions.
    pub fn entries(
        &self,
        vip_filters: &HashMap<&VipFilter, u32>,
    ) -> impl Iterator<Item = (IpNet, u32)> {
        let slots = self.slots.iter().map(|(prefix, slot)| {
            let filter = slot
                .filter_in_force()
                .and_then(|filter| vip_filters.get(filter));
            (*prefix, Target::new(slot.number, filter.copied()).0)
        });
        slots.chain(self.holes.iter().map(|hole| (*hole, HOLE)))
    }
}

fn lengths<'a>(prefixes: impl IntoIterator<Item = &'a IpNet>) -> BTreeSet<u8> {
    prefixes.into_iter().map(IpNet::prefix_len).collect()
}

/// The prefixes of the given lengths that contain `prefix`, itself included.
fn covering(prefix: &IpNet, lengths: &BTreeSet<u8>) -> impl Iterator<Item = IpNet> {
    lengths
        .range(..=prefix.prefix_len())
        .filter_map(|length| Some(IpNet::new(prefix.addr(), *length).ok()?.trunc()))
}
