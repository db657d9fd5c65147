//! The flow table, which the daemon reads and writes in place.
#![allow(unsafe_code, reason = "shared memory")]

use std::{collections::HashMap, io, sync::Arc};

use aya::maps::MapData;
use felis_ebpf::{
    claim::{self, QuicFlow},
    client_packet::Flow,
    flow_table::{Bucket, CAPACITY, Entry, FlowKeys, FlowTable, PAGE_BUCKETS, State},
};

use super::{mapping::Mapping, root::SharedWords};
use crate::host::connections::Connection;

pub struct Flows {
    pages: Vec<Mapping<Bucket>>,
    root: Arc<SharedWords>,
}

impl FlowTable for Flows {
    fn bucket(&self, number: u32) -> Option<&Bucket> {
        let page = self.pages.get((number / PAGE_BUCKETS) as usize)?;
        // SAFETY: a page has that many buckets, which are atomics that any bytes make.
        Some(unsafe { &*page.start.add((number % PAGE_BUCKETS) as usize) })
    }

    fn salt(&self) -> u64 {
        self.root.site().salt.get()
    }

    fn now(&self) -> u64 {
        self.root.site().seconds()
    }
}

impl Flows {
    pub(super) fn map(pages: &[MapData], root: Arc<SharedWords>) -> io::Result<Self> {
        let pages = pages
            .iter()
            .map(|page| Mapping::of(page, PAGE_BUCKETS as usize));
        Ok(Self {
            pages: pages.collect::<io::Result<_>>()?,
            root,
        })
    }

    /// Enters a connection that the kernel has listed, or renews its entry.
    pub fn record(&self, connection: &Connection) {
        let flow = Flow::tcp(connection.client, connection.server);
        claim::record_listed(self, FlowKeys::of(&flow, 0).tuple);
    }

    /// Whether the table has the connections that are older than it. Until then, this node declines
    /// nothing.
    pub fn is_complete(&self) -> bool {
        !self.root.site().is_table_incomplete.is_set()
    }

    pub fn set_complete(&self, is_complete: bool) {
        self.root
            .site()
            .is_table_incomplete
            .set((!is_complete).into());
    }

    /// The QUIC flows, each with its position.
    fn quic_entries(&self) -> impl Iterator<Item = (u32, Entry)> {
        let entries = (0..CAPACITY).map(|position| (position, self.at(position)));
        entries.filter(|(_, entry)| entry.state == State::Quic)
    }

    /// How many QUIC connections count as open, by slot.
    pub(super) fn count_quic(&self) -> HashMap<u32, u64> {
        let mut counts = HashMap::new();
        for (_, entry) in self.quic_entries() {
            if QuicFlow::is_active(&entry, self.now()) {
                *counts
                    .entry(QuicFlow::unpack(entry.value).slot)
                    .or_default() += 1;
            }
        }
        counts
    }

    /// Changes a predecessor's slot numbers into ours.
    pub(super) fn renumber(&self, new_slot: impl Fn(u32) -> u32) {
        for (position, entry) in self.quic_entries() {
            let mut flow = QuicFlow::unpack(entry.value);
            flow.slot = new_slot(flow.slot);
            self.set_value_at(position, flow.pack());
        }
    }
}
