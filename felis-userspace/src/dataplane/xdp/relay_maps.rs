//! The maps that are made when a VIP first keeps connections: the flow table, and the rings in which
//! the filter leaves work for the daemon.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use aya::maps::{ArrayOfMaps, Map, MapData, RingBuf};
use felis_ebpf::{
    flow_table::{Bucket, PAGE_BUCKETS, PAGES},
    maps::HOLE,
    search::Search,
    site::{OVERSIZE_RING_BYTES, SEARCH_RING_BYTES},
};
use ipnet::IpNet;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::watch,
};

use super::{
    flows::Flows,
    layout::Layout,
    on_demand::OnDemand,
    root::SharedWords,
    sys::{self, MapKind},
};
use crate::{host::descriptors::FdTransfer, sync::lock};

pub struct RelayMaps {
    root: Arc<SharedWords>,
    maps: Mutex<OuterMaps>,
    flows: Mutex<Option<Arc<Flows>>>,
    /// The maps of the flow table, once there is one.
    pages: Mutex<Vec<MapData>>,
    /// The rings, from when they are made until their reader takes them.
    rings: Mutex<Option<Rings>>,
    /// The prefixes that keep connections, with their slots.
    kept: watch::Sender<HashMap<IpNet, u32>>,
}

pub(super) struct OuterMaps {
    pub flows: ArrayOfMaps<MapData>,
    pub searches: OnDemand,
    pub oversize: OnDemand,
}

pub struct Rings {
    pub searches: SearchRing,
    pub oversize: OversizeRing,
}

impl Rings {
    /// Has this thread's runtime watch both.
    #[allow(unsafe_code, reason = "tokio must trust a descriptor to stay open")]
    pub fn register(self) -> io::Result<(AsyncFd<SearchRing>, AsyncFd<OversizeRing>)> {
        // SAFETY: each ring owns its descriptor, and nothing replaces it.
        unsafe {
            Ok((
                AsyncFd::register_with_interest(self.searches, Interest::READABLE)?,
                AsyncFd::register_with_interest(self.oversize, Interest::READABLE)?,
            ))
        }
    }
}

pub struct SearchRing(RingBuf<MapData>);

impl AsRawFd for SearchRing {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Iterator for SearchRing {
    type Item = Search;

    fn next(&mut self) -> Option<Search> {
        sys::value_in(&self.0.next()?)
    }
}

pub struct OversizeRing(RingBuf<MapData>);

impl AsRawFd for OversizeRing {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Iterator for OversizeRing {
    /// The holder's number, and the client's IP packet.
    type Item = (u64, Vec<u8>);

    fn next(&mut self) -> Option<Self::Item> {
        let record = self.0.next()?;
        let (node, packet) = record.split_first_chunk()?;
        Some((u64::from_ne_bytes(*node), packet.into()))
    }
}

impl RelayMaps {
    pub(super) fn new(root: Arc<SharedWords>, maps: OuterMaps) -> Self {
        Self {
            root,
            maps: Mutex::new(maps),
            flows: Mutex::default(),
            pages: Mutex::default(),
            rings: Mutex::default(),
            kept: watch::Sender::default(),
        }
    }

    /// Makes the maps if this layout needs them, and they are not there yet.
    pub(super) fn provide_for(&self, layout: &Layout) -> Result<()> {
        if self.flows().is_some() || !layout.slots.values().any(|slot| slot.keeps_connections) {
            return Ok(());
        }
        let maps = &mut *lock(&self.maps);
        let open_ring = |ring: &mut OnDemand, bytes| -> Result<RingBuf<MapData>> {
            let fd = ring.get_or_create(MapKind::Ring, 0, bytes)?.fd().as_fd();
            Ok(Map::RingBuf(MapData::from_fd(fd.try_clone_to_owned()?)?).try_into()?)
        };
        let rings = Rings {
            searches: SearchRing(open_ring(&mut maps.searches, SEARCH_RING_BYTES)?),
            oversize: OversizeRing(open_ring(&mut maps.oversize, OVERSIZE_RING_BYTES)?),
        };
        let create = |_| sys::create_map(MapKind::AlignedArray, size_of::<Bucket>(), PAGE_BUCKETS);
        let pages = (0..PAGES).map(create).collect::<Result<_, _>>()?;
        let flows = self.install(pages, maps)?;
        flows.set_complete(false);
        *lock(&self.flows) = Some(Arc::new(flows));
        *lock(&self.rings) = Some(rings);
        // The table must be completed even if this layout is never put into use.
        self.kept.send_modify(|_| {});
        Ok(())
    }

    /// Gives the program these maps as its flow table.
    fn install(&self, pages: Vec<MapData>, maps: &mut OuterMaps) -> Result<Flows> {
        let flows = Flows::map(&pages, self.root.clone())?;
        for (number, page) in (0..).zip(&pages) {
            maps.flows.set(number, page, 0)?;
        }
        *lock(&self.pages) = pages;
        Ok(flows)
    }

    /// Takes note of the layout that has been put into use.
    pub(super) fn set_layout(&self, layout: &Layout) {
        let slots = layout
            .slots
            .iter()
            .filter(|(_, slot)| slot.keeps_connections);
        let kept = slots.map(|(prefix, slot)| (*prefix, slot.number)).collect();
        self.kept
            .send_if_modified(|known| std::mem::replace(known, kept) != *known);
    }

    /// The prefixes that keep connections, with their slots.
    pub fn kept(&self) -> watch::Receiver<HashMap<IpNet, u32>> {
        self.kept.subscribe()
    }

    pub fn flows(&self) -> Option<Arc<Flows>> {
        lock(&self.flows).clone()
    }

    pub fn take_rings(&self) -> Option<Rings> {
        lock(&self.rings).take()
    }

    /// How many QUIC connections count as open, for each prefix that keeps them. It reads the whole
    /// table.
    pub fn count_quic(&self) -> HashMap<IpNet, u64> {
        let by_slot = self
            .flows()
            .map(|flows| flows.count_quic())
            .unwrap_or_default();
        let kept = self.kept.borrow();
        kept.iter()
            .map(|(prefix, slot)| (*prefix, by_slot.get(slot).copied().unwrap_or(0)))
            .collect()
    }

    /// The flow table's maps for a successor, in the one descriptor that the format has for them.
    pub fn flows_fd(&self) -> io::Result<Option<OwnedFd>> {
        let pages = lock(&self.pages);
        if pages.is_empty() {
            return Ok(None);
        }
        let fds: Vec<_> = pages.iter().map(|page| page.fd().as_fd()).collect();
        FdTransfer::offer(&fds)?
            .as_fd()
            .try_clone_to_owned()
            .map(Some)
    }

    /// Uses a predecessor's flow table in place of our own, so that no entry is lost or copied. Call
    /// it before this filter is on any link. `slots` are the predecessor's.
    pub fn adopt(&self, table: OwnedFd, salt: u64, slots: &[(IpNet, u32)]) -> Result<()> {
        if self.flows().is_none() {
            return Ok(());
        }
        let fds = FdTransfer::from(table)
            .claim()?
            .context("the table is gone")?;
        ensure!(fds.len() == PAGES as usize, "the table has another size");
        let pages = fds
            .into_iter()
            .map(MapData::from_fd)
            .collect::<Result<_, _>>()?;
        let flows = self.install(pages, &mut lock(&self.maps))?;
        self.root.site().salt.set(salt);
        flows.set_complete(true);

        let kept = self.kept.borrow().clone();
        let numbers = slots
            .iter()
            .filter_map(|(prefix, old)| Some((*old, *kept.get(prefix)?)));
        let numbers: HashMap<_, _> = numbers.collect();
        flows.renumber(|old| numbers.get(&old).copied().unwrap_or(HOLE));
        *lock(&self.flows) = Some(Arc::new(flows));
        Ok(())
    }
}
