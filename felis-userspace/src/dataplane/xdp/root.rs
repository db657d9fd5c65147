//! The program's root, in memory that the daemon shares with the kernel.
#![allow(unsafe_code, reason = "shared memory")]

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    sync::atomic::{Ordering::SeqCst, fence},
};

use aya::maps::MapData;
use felis_ebpf::{
    maps::{Flags, Root, SLOTS, Unreadable},
    site::Site,
    sources::BlockTable,
    table::Bank,
    tap::Controls,
};

use super::{
    mapping::Mapping,
    sys::{self, MapKind},
};

pub fn create() -> anyhow::Result<MapData> {
    sys::create_map(MapKind::AlignedArray, size_of::<Root>(), 1)
}

/// A copy of the object in which each load of `Root::PLACEHOLDER` loads the address of this root.
pub fn link(object: &[u8], root: &MapData) -> Vec<u8> {
    const LOAD_64_BITS: u8 = 0x18;
    /// `BPF_PSEUDO_MAP_VALUE` as the source register: the immediate is a map's descriptor and an
    /// offset into its value.
    const PSEUDO_MAP_VALUE: u8 = 2 << 4;

    // The instruction is two words, and each ends with half of the number.
    let mut object = object.to_vec();
    let (words, _) = object.as_chunks_mut::<8>();
    let placeholder = Root::PLACEHOLDER.to_le_bytes();
    let (low, high) = placeholder.split_at(4);
    let descriptor = root.fd().as_fd().as_raw_fd().to_le_bytes();
    for at in 1..words.len() {
        if let [first, second] = &mut words[at - 1..=at]
            && first[0] == LOAD_64_BITS
            && first.ends_with(low)
            && second.ends_with(high)
        {
            first[1] |= PSEUDO_MAP_VALUE;
            first[4..].copy_from_slice(&descriptor);
            second.fill(0);
        }
    }
    object
}

/// Which bank, and so which half of the arrays of entries.
#[derive(Clone, Copy)]
pub enum BankId {
    Lower = 0,
    Upper = 1,
}

impl BankId {
    pub fn other(self) -> Self {
        match self {
            Self::Lower => Self::Upper,
            Self::Upper => Self::Lower,
        }
    }
}

/// The mapped root. Packets only read its table and flags, which the `Gate` writes, and its blocks,
/// which the `BlockTableWriter` does. A write is a plain store: it cannot fail, or wait.
pub struct SharedRoot(Mapping<Root>);

impl SharedRoot {
    pub fn map(map: &MapData) -> io::Result<Self> {
        Mapping::of(map, 1).map(Self)
    }

    pub fn set_flags(&mut self, slot: u32, flags: Flags) {
        assert!(slot < SLOTS, "the filter has no such slot");
        // SAFETY: the mapping holds a whole `Root`, and the slot lies within its array.
        unsafe { (&raw mut (*self.0.start).flags[slot as usize]).write_volatile(flags) };
        fence(SeqCst);
    }

    /// Fills a bank that no packet reads, and then sends every packet there.
    pub fn switch_to(&mut self, bank_id: BankId, bank: &Bank) {
        // SAFETY: the mapping holds a whole `Root`.
        unsafe {
            (&raw mut (*self.0.start).banks[bank_id as usize]).write_volatile(*bank);
            fence(SeqCst);
            (&raw mut (*self.0.start).active).write_volatile(bank_id as u64);
        }
        fence(SeqCst);
    }

    /// Like `switch_to`, for the blocks. With no table, there are none.
    pub fn switch_blocks(&mut self, idle: BankId, table: Option<&BlockTable>) {
        const IN_USE: u64 = 2;
        // SAFETY: as above.
        unsafe {
            let blocks = &raw mut (*self.0.start).blocks;
            if let Some(table) = table {
                (&raw mut (*blocks).tables[idle as usize]).write_volatile(*table);
            }
            fence(SeqCst);
            (*blocks)
                .active
                .set(table.map_or(0, |_| IN_USE | idle as u64));
        }
        fence(SeqCst);
    }
}

/// The parts of the root that anybody may write.
pub struct SharedWords(Mapping<Root>);

impl SharedWords {
    pub fn map(map: &MapData) -> io::Result<Self> {
        Mapping::of(map, 1).map(Self)
    }

    pub fn site(&self) -> &Site {
        // SAFETY: the mapping holds a whole `Root`, and any bytes make a `Site`.
        unsafe { &(*self.0.start).site }
    }

    pub fn unreadable(&self) -> &Unreadable {
        // SAFETY: as above.
        unsafe { &(*self.0.start).unreadable }
    }

    pub fn tap(&self) -> &Controls {
        // SAFETY: as above.
        unsafe { &(*self.0.start).tap }
    }
}
