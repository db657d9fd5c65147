//! Samples of packets, for whoever watches.

use crate::{counters::Counter, maps::SLOTS, word::Word};

/// How much of a frame a sample holds.
pub const SNAP_LENGTH: usize = 256;
pub const RING_BYTES: u32 = 1 << 20;

/// How many samplers each CPU has. Packets are spread over them by slot and verdict, so that a
/// flood neither hides a quiet VIP, nor the few packets that get another verdict.
pub const LANES: u32 = 64;

/// What has become of a packet.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    /// The VIP is withdrawn, and the host needs the packet all the same.
    Spared,
    RelayedIn,
    RelayedOut,
    Withdrawn,
    Port,
    Rate,
    TooBig,
    Corrupt,
    /// It is not yet known who holds the connection.
    InDoubt,
    /// By `filter.deny` or a block.
    Source,
    SourcePort,
    Fragment,
}

impl Verdict {
    pub const ALL: [Self; 13] = [
        Self::Passed,
        Self::Spared,
        Self::RelayedIn,
        Self::RelayedOut,
        Self::Withdrawn,
        Self::Port,
        Self::Rate,
        Self::TooBig,
        Self::Corrupt,
        Self::InDoubt,
        Self::Source,
        Self::SourcePort,
        Self::Fragment,
    ];

    #[inline(always)]
    pub fn is_drop(self) -> bool {
        self as u32 >= Self::Withdrawn as u32
    }

    /// The packet's counter, if a `filter` or a block has dropped it.
    #[inline(always)]
    pub fn filter_counter(self) -> Option<Counter> {
        match self {
            Self::Port => Some(Counter::FilteredByPort),
            Self::Rate => Some(Counter::FilteredByRate),
            Self::Source => Some(Counter::FilteredBySource),
            Self::SourcePort => Some(Counter::FilteredBySourcePort),
            Self::Fragment => Some(Counter::FilteredFragments),
            _ => None,
        }
    }
}

/// What to sample. The daemon writes it.
#[repr(C)]
pub struct Controls {
    /// Zero while nobody watches. It grows by one every tenth of a second.
    pub tick: Word,
    /// How many samples a lane may take in a tick.
    pub quota: Word,
    /// A bit for each slot.
    pub watched: [Word; SLOTS as usize / 64],
}

impl Controls {
    #[inline(always)]
    pub fn is_watched(&self, slot: u32) -> bool {
        let word = self.watched.get(slot as usize / 64);
        word.is_some_and(|word| word.get() >> (slot % 64) & 1 != 0)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sample {
    /// Nanoseconds on the monotonic clock.
    pub at: u64,
    /// This packet, and those that its lane has skipped since the last.
    pub stands_for: u64,
    pub slot: u32,
    pub interface: u32,
    pub verdict: u32,
    /// The length of the frame as the client sent it.
    pub length: u32,
    /// How many bytes after the Ethernet header are the relay's.
    pub encap_length: u32,
    pub captured: u32,
    pub bytes: [u8; SNAP_LENGTH],
}

#[repr(C)]
#[derive(Default)]
pub struct Lane {
    tick: u64,
    /// One packet in 2^shift is taken, at random.
    shift: u64,
    taken: u64,
    /// The packets seen since the last sample that the ring had room for.
    pub seen: u64,
}

impl Lane {
    #[inline(always)]
    pub fn number(slot: u32, verdict: Verdict) -> u32 {
        (2 * slot + u32::from(verdict.is_drop())) % LANES
    }

    /// Whether to sample this packet: every one until the quota is used, and then ever fewer.
    #[inline(always)]
    pub fn takes(&mut self, tick: u64, quota: u64, random: u32) -> bool {
        const TICKS_UNTIL_STALE: u64 = 20;
        const MAX_SHIFT: u64 = 24;

        let age = tick.wrapping_sub(self.tick);
        if age > 0 {
            if age > 1 || self.taken < quota / 2 {
                self.shift = self.shift.saturating_sub(age);
            }
            if age > TICKS_UNTIL_STALE {
                self.seen = 0;
            }
            self.tick = tick;
            self.taken = 0;
        }

        self.seen += 1;
        if u64::from(random) & ((1 << (self.shift % 64)) - 1) != 0 {
            return false;
        }
        self.taken += 1;
        if self.taken >= quota {
            self.shift = MAX_SHIFT.min(self.shift + 1);
            self.taken = quota / 2;
        }
        true
    }
}
