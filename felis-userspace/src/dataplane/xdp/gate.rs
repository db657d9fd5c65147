//! Opening and closing prefixes: the engine's part of the filter, where nothing takes long or can
//! fail.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use aya::maps::{Array, HashMap, MapData};
use felis_ebpf::maps::{Action, Char, QuicPorts, Vip};
use ipnet::IpNet;

use super::{
    layout::{ClosedSlots, Layout, Slot},
    root::SharedRoot,
    stage::Staged,
};

pub struct Gate {
    root: SharedRoot,
    labels: HashMap<MapData, u32, Vip>,
    quic_ports: Array<MapData, QuicPorts>,
    closed: ClosedSlots,
    layout: Arc<Layout>,
    /// The flags of prefixes that have no slot yet, because a switch of tables has failed and is
    /// being tried again.
    closed_without_slot: BTreeMap<IpNet, bool>,
}

impl Gate {
    pub(super) fn new(
        root: SharedRoot,
        labels: HashMap<MapData, u32, Vip>,
        quic_ports: Array<MapData, QuicPorts>,
        closed: ClosedSlots,
    ) -> Self {
        Self {
            root,
            labels,
            quic_ports,
            closed,
            layout: Arc::default(),
            closed_without_slot: BTreeMap::new(),
        }
    }

    /// Drops or passes a prefix's packets from now on: a store of one byte, and then its label.
    pub fn set(&mut self, prefix: IpNet, closed: bool) {
        let Some(slot) = self.layout.slots.get(&prefix) else {
            self.closed_without_slot.insert(prefix, closed);
            return;
        };
        if self.closed[slot.number as usize].swap(closed, Relaxed) != closed {
            self.root.set_flags(slot.number, slot.flags(closed));
            self.label(prefix);
        }
    }

    /// Puts a table that was built aside into use, for both families and on every interface at
    /// once.
    pub fn commit(&mut self, staged: &Staged) {
        // No packet can reach a new slot yet.
        for change in &staged.changes {
            let closed = &self.closed[change.slot.number as usize];
            if let Some(starts_closed) = change.starts_closed {
                closed.store(
                    *self
                        .closed_without_slot
                        .get(&change.prefix)
                        .unwrap_or(&starts_closed),
                    Relaxed,
                );
            }
            if change.slot.keeps_connections
                && let Err(error) =
                    self.quic_ports
                        .set(change.slot.number, change.slot.quic_ports, 0)
            {
                tracing::error!(prefix = %change.prefix, %error, "cannot set `quic_ports`");
            }
            self.root
                .set_flags(change.slot.number, change.slot.flags(closed.load(Relaxed)));
        }
        self.root.switch_to(staged.bank_id, &staged.bank);
        self.layout = staged.layout.clone();
        self.closed_without_slot.clear();
    }

    /// Rewrites what bpftool shows of these prefixes.
    pub fn relabel(&mut self, prefixes: &[IpNet]) {
        for prefix in prefixes {
            self.label(*prefix);
        }
    }

    /// Writes what bpftool shows of a prefix. No packet depends on it, so a failure is only logged.
    fn label(&mut self, prefix: IpNet) {
        let Some(Slot {
            number,
            vip,
            never_drop,
            ..
        }) = self.layout.slots.get(&prefix)
        else {
            return;
        };
        let action = if self.closed[*number as usize].load(Relaxed) && !never_drop {
            Action::drop
        } else {
            Action::pass
        };
        let label = Vip {
            name: padded(vip),
            prefix: padded(&prefix.to_string()),
            action,
        };
        if let Err(error) = self.labels.insert(number, label, 0) {
            tracing::warn!(%prefix, %error, "cannot update the pinned `vips` map");
        }
    }
}

/// Text as a C array. It is ASCII, or bpftool would print numbers.
fn padded<const N: usize>(text: &str) -> [Char; N] {
    let mut bytes = [0; N];
    for (to, from) in bytes[..N - 1].iter_mut().zip(text.escape_default()) {
        *to = (from as u8).cast_signed();
    }
    bytes
}
