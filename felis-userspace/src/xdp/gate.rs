//! Opening and closing prefixes: the engine's part of the filter, where nothing takes long.

use std::sync::Arc;

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, MapData};
use felis_ebpf::{
    maps::{Action, Char, Vip, drop_flag},
    table::Root,
};
use ipnet::IpNet;

use super::{Layout, Staged, layout::Slot};

pub struct Gate {
    root: Array<MapData, Root>,
    drops: Array<MapData, u64>,
    labels: HashMap<MapData, u32, Vip>,
    /// The slots that are wanted closed, and those that never are. The kernel holds the difference.
    closed: Vec<u64>,
    spared: Vec<u64>,
    layout: Arc<Layout>,
}

impl Gate {
    pub(super) fn new(
        root: Array<MapData, Root>,
        drops: Array<MapData, u64>,
        labels: HashMap<MapData, u32, Vip>,
    ) -> Self {
        let words = vec![0; drops.len() as usize];
        Self { root, drops, labels, closed: words.clone(), spared: words, layout: Arc::default() }
    }

    /// Drops or passes a prefix's packets from now on: one eight-byte write, and then its label.
    pub fn set(&mut self, prefix: IpNet, closed: bool) -> Result<()> {
        let layout = self.layout.clone();
        let Some(slot) = layout.slots.get(&prefix) else { return Ok(()) };
        let (word, bit) = drop_flag(slot.number);
        if (self.closed[word as usize] & bit != 0) != closed {
            self.closed[word as usize] ^= bit;
            self.write(word)?;
            self.label(prefix);
        }
        Ok(())
    }

    /// Puts a table that was built aside into use, for both families and on every interface at once.
    pub fn commit(&mut self, staged: &Staged) -> Result<()> {
        let before = (self.closed.clone(), std::mem::replace(&mut self.spared, staged.spared.clone()));
        // No packet can reach a new slot yet.
        for &(slot, closed) in &staged.new_slots {
            let (word, bit) = drop_flag(slot);
            self.closed[word as usize] = self.closed[word as usize] & !bit | if closed { bit } else { 0 };
        }
        for word in 0..self.drops.len() {
            let at = word as usize;
            if (before.0[at], before.1[at]) != (self.closed[at], self.spared[at]) {
                self.write(word)?;
            }
        }
        self.root.set(0, staged.root, 0).context("cannot switch the filter's table")?;
        self.layout = staged.layout.clone();
        Ok(())
    }

    /// Rewrites what bpftool shows of a prefix. It is only for show, so a failure is only logged.
    pub fn label(&mut self, prefix: IpNet) {
        let Some(Slot { number, vip, .. }) = self.layout.slots.get(&prefix) else { return };
        let (word, bit) = drop_flag(*number);
        let action = if self.dropping(word) & bit == 0 { Action::pass } else { Action::drop };
        let label = Vip { name: padded(vip), prefix: padded(&prefix.to_string()), action };
        if let Err(error) = self.labels.insert(number, label, 0) {
            tracing::warn!(%prefix, %error, "cannot update the pinned `vips` map");
        }
    }

    fn dropping(&self, word: u32) -> u64 {
        self.closed[word as usize] & !self.spared[word as usize]
    }

    fn write(&mut self, word: u32) -> Result<()> {
        self.drops.set(word, self.dropping(word), 0).context("cannot write to the filter")
    }
}

/// In ASCII, or bpftool would print numbers.
fn padded<const N: usize>(text: &str) -> [Char; N] {
    let mut bytes = [0; N];
    bytes[..N - 1]
        .iter_mut()
        .zip(text.escape_default().to_string().bytes())
        .for_each(|(to, from)| *to = from.cast_signed());
    bytes
}
