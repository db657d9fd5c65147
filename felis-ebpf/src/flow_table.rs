//! The flow table: what a node knows of the connections that it holds, and of those that it relays.
//!
//! A key may be in any of the eight ways of two buckets. A new entry takes the place of the one that
//! expires first, so a flood of short-lived entries displaces only its own kind. Nothing is ever
//! swept out, and whoever reads an expired entry decides what it is still worth.
//!
//! There are no locks. If two CPUs fill one way at once, a later packet or the daemon enters the
//! loser again.

use core::hash::Hasher;

use siphasher::sip::SipHasher13;

use crate::{client_packet::Flow, word::Word};

pub const BUCKETS: u32 = 1 << 19;
const WAYS: u32 = 8;

/// The table is several maps, since the kernel does not yield the processor while it clears one.
pub const PAGES: u32 = 8;
pub const PAGE_BUCKETS: u32 = BUCKETS / PAGES;

/// The number of entries, and the position of one that is not there.
pub const CAPACITY: u32 = BUCKETS * WAYS;

const STATE_SHIFT: u32 = 28;
const EXPIRY_MASK: u64 = (1 << STATE_SHIFT) - 1;

/// A key of the table. It is the same on every node, so that daemons can ask each other for it.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowKey(pub u64);

/// The keys under which a packet's connection may be found.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowKeys {
    /// For a connection that is held here.
    pub tuple: FlowKey,
    /// For a QUIC connection that is held here. It leaves out the client's port, which a NAT may
    /// change.
    pub connection_id: FlowKey,
    /// For the outcome of a search.
    pub search: FlowKey,
}

impl FlowKeys {
    /// `identity` is a `ClientPacket`'s.
    #[inline(always)]
    pub fn of(flow: &Flow, identity: u64) -> Self {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        const CLIENT_PORT: u64 = 0xffff;

        let mut words = flow.words();
        let port = (words[4] & CLIENT_PORT) << 32;
        words[4] &= !CLIENT_PORT;
        let mut hasher = SipHasher13::new();
        for word in words {
            hasher.write_u64(word);
        }
        let hash = hasher.finish();

        let id = if flow.is_udp { identity } else { 0 };
        let key = |number: u64| FlowKey(hash ^ number.wrapping_mul(GOLDEN_RATIO));
        Self {
            tuple: key(port),
            connection_id: key(1 << 48 | id),
            search: key(2 << 48 | port | id),
        }
    }
}

/// What an entry says, and so what its value is.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Absent,
    /// A SYN or an Initial has gone to the stack. The value is as for `Open` or `Quic`.
    Opening,
    /// A TCP connection, with the identity of its last segment.
    Open,
    /// The same, once the client has sent a FIN or an RST.
    Closing,
    /// A TCP connection that the kernel has listed, and of which no segment has been seen.
    Listed,
    /// A flow that carries QUIC, with its `QuicFlow`.
    Quic,
    /// A QUIC connection ID, with the ports that last used it.
    ConnectionId,
    /// Another node holds the connection. The value is its number.
    Remote,
    /// A search is under way. The value has the best claim so far, and the number of its node.
    Candidate,
    /// Every node has declined the connection that has this identity.
    Unclaimed,
}

impl State {
    #[inline(always)]
    fn in_tag(tag: u64) -> Self {
        match tag >> STATE_SHIFT & 0xf {
            1 => Self::Opening,
            2 => Self::Open,
            3 => Self::Closing,
            4 => Self::Listed,
            5 => Self::Quic,
            6 => Self::ConnectionId,
            7 => Self::Remote,
            8 => Self::Candidate,
            9 => Self::Unclaimed,
            _ => Self::Absent,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub state: State,
    /// In the seconds of [`FlowTable::now`].
    pub expires: u64,
    pub value: u64,
}

impl Entry {
    pub const ABSENT: Self = Self {
        state: State::Absent,
        expires: 0,
        value: 0,
    };
}

/// The tags fill one cache line, which is all that a miss reads.
#[repr(C)]
#[derive(Default)]
pub struct Bucket {
    /// The upper half of each entry's key, its state, and its expiry.
    tags: [Word; WAYS as usize],
    values: [Word; WAYS as usize],
}

/// The table, wherever its buckets are.
pub trait FlowTable {
    fn bucket(&self, number: u32) -> Option<&Bucket>;

    /// An odd secret, without which anybody could aim at a connection's buckets.
    fn salt(&self) -> u64;

    /// The monotonic clock, in units of about a second.
    fn now(&self) -> u64;

    /// The position of the key's entry, or `CAPACITY`.
    #[inline(always)]
    fn find(&self, key: FlowKey) -> u32 {
        find(self, key).unwrap_or(CAPACITY)
    }

    /// The position for a new entry.
    #[inline(always)]
    fn victim(&self, key: FlowKey) -> u32 {
        victim(self, key).unwrap_or(CAPACITY)
    }

    #[inline(always)]
    fn get(&self, key: FlowKey) -> Entry {
        self.at(self.find(key))
    }

    #[inline(always)]
    fn at(&self, position: u32) -> Entry {
        words_at(self, position).map_or(Entry::ABSENT, |(tag, value)| {
            let tag = tag.get();
            Entry {
                state: State::in_tag(tag),
                expires: tag & EXPIRY_MASK,
                value: value.get(),
            }
        })
    }

    #[inline(always)]
    fn set(&self, key: FlowKey, entry: Entry) {
        self.set_at(self.find(key), key, entry);
    }

    /// Like `set`, for a key that `find` has just given this position.
    #[inline(always)]
    fn set_at(&self, mut position: u32, key: FlowKey, entry: Entry) {
        if position >= CAPACITY {
            position = self.victim(key);
        }
        if let Some((tag, value)) = words_at(self, position) {
            value.set(entry.value);
            tag.set(key.0 >> 32 << 32 | (entry.state as u64) << STATE_SHIFT | entry.expires);
        }
    }

    #[inline(always)]
    fn set_value_at(&self, position: u32, new: u64) {
        if let Some((_, value)) = words_at(self, position) {
            value.set(new);
        }
    }

    #[inline(always)]
    fn remove(&self, key: FlowKey) {
        if let Some((tag, _)) = words_at(self, self.find(key)) {
            tag.set(0);
        }
    }
}

#[inline(always)]
fn words_at(table: &(impl FlowTable + ?Sized), position: u32) -> Option<(&Word, &Word)> {
    let bucket = table.bucket(position / WAYS)?;
    let way = (position % WAYS) as usize;
    Some((&bucket.tags[way], &bucket.values[way]))
}

#[inline(always)]
#[allow(
    clippy::cast_possible_truncation,
    reason = "each takes some of the bits"
)]
fn bucket_numbers(table: &(impl FlowTable + ?Sized), key: FlowKey) -> [u32; 2] {
    const BITS: u32 = BUCKETS.ilog2();
    let hash = key.0.wrapping_mul(table.salt()) >> (64 - 2 * BITS);
    [(hash >> BITS) as u32, hash as u32 % BUCKETS]
}

#[inline(always)]
pub fn find(table: &(impl FlowTable + ?Sized), key: FlowKey) -> Option<u32> {
    let find_in = |number: u32| {
        let tags = &table.bucket(number)?.tags;
        let way = (0..WAYS).find(|way| (tags[*way as usize].get() ^ key.0) >> 32 == 0)?;
        Some(number * WAYS + way)
    };
    let [first, second] = bucket_numbers(table, key);
    find_in(first).or_else(|| find_in(second))
}

/// The entry that expires first. A tie goes to the lower way, which fills both buckets evenly.
#[inline(always)]
pub fn victim(table: &(impl FlowTable + ?Sized), key: FlowKey) -> Option<u32> {
    let [first, second] = bucket_numbers(table, key);
    let buckets = [table.bucket(first)?, table.bucket(second)?];
    let mut least = u64::MAX;
    for turn in 0..2 * u64::from(WAYS) {
        let tag = buckets[(turn % 2) as usize].tags[(turn / 2) as usize].get();
        least = least.min((tag & EXPIRY_MASK) << 4 | turn);
    }
    let turn = (least & 0xf) as u32;
    Some(
        if turn.is_multiple_of(2) {
            first
        } else {
            second
        } * WAYS
            + turn / 2,
    )
}
