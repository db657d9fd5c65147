//! Whoever accepted a connection holds it. This is how a node tells from its flow table that it did.
//!
//! A flow is not a connection: clients reuse ports, and QUIC changes ports and connection IDs. So
//! a node that knows only the flow makes a weak claim, which stands if no node has a better one.

use crate::{
    client_packet::{ClientPacket, Role},
    flow_table::{Entry, FlowKey, FlowKeys, FlowTable, State},
};

// How long each kind of entry is kept from making room for others, in seconds.
pub const OPENING_LIFETIME: u64 = 10;
pub const CLOSING_LIFETIME: u64 = 10;
pub const UNCLAIMED_LIFETIME: u64 = 10;
pub const REMOTE_LIFETIME: u64 = 60;
pub const OPEN_LIFETIME: u64 = 120;
pub const QUIC_LIFETIME: u64 = 300;
/// Longer than any that a forged packet can get.
pub const LISTED_LIFETIME: u64 = 600;

/// QUIC closes in secret, so a connection counts as open until it has been silent for this long.
/// It is the idle timeout of browsers and of most servers.
pub const QUIC_IDLE_TIMEOUT: u64 = 30;

/// For how long after an Initial a new connection ID is presumed to be that connection's.
const QUIC_HANDSHAKE_TIME: u64 = 4;

/// How far one of TCP's two numbers may move between segments without raising doubt. A client that
/// reuses a port in TIME-WAIT starts 65,537 beyond the old connection.
const MAX_TCP_STEP: u32 = 1 << 15;

/// How sure a node is that it holds a packet's connection. Global BPF functions pass the bare
/// number, since most verifiers allow them no struct.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim(pub u32);

impl Claim {
    pub const NONE: Self = Self(0);
    /// It has the connection ID from another port, or has got the SYN long ago.
    pub const LIKELY: Self = Self(253);
    /// It is sure enough to ask nobody, though it yields to a node that is sure.
    pub const PRESUMED: Self = Self(254);
    pub const SURE: Self = Self(255);

    /// It has the flow, with another connection ID or other TCP numbers. Of several such nodes,
    /// the one that has seen the flow last has the best claim.
    #[inline(always)]
    fn possible(seconds_ago: u64) -> Self {
        let best = Self::LIKELY.0 - 1;
        Self(best - u32::try_from(seconds_ago).unwrap_or(u32::MAX).min(best - 1))
    }

    /// What the claim has become since it was made.
    #[inline(always)]
    #[must_use]
    pub fn after(self, seconds: u64) -> Self {
        if self == Self::NONE || self >= Self::LIKELY {
            return self;
        }
        Self::possible(u64::from(Self::LIKELY.0 - 1 - self.0) + seconds)
    }

    /// The claim as packets between nodes carry it: zero for `SURE`.
    #[inline(always)]
    pub fn doubt(self) -> u8 {
        !self.0.to_le_bytes()[0]
    }

    #[inline(always)]
    pub fn with_doubt(doubt: u8) -> Self {
        Self((!doubt).into())
    }
}

/// The value of a QUIC flow's entry.
#[derive(Clone, Copy)]
pub struct QuicFlow {
    pub connection_id: u64,
    pub slot: u32,
    /// When its last Initial came. Only the low bits are stored.
    opened: u64,
}

impl QuicFlow {
    const SLOT_BITS: u32 = 18;
    const TIME_MASK: u64 = (1 << (32 - Self::SLOT_BITS)) - 1;

    #[inline(always)]
    pub fn unpack(value: u64) -> Self {
        Self {
            connection_id: value & u64::from(u32::MAX),
            slot: (value >> 32) as u32 % (1 << Self::SLOT_BITS),
            opened: value >> (32 + Self::SLOT_BITS),
        }
    }

    #[inline(always)]
    pub fn pack(self) -> u64 {
        self.connection_id | u64::from(self.slot) << 32 | self.opened << (32 + Self::SLOT_BITS)
    }

    #[inline(always)]
    fn is_in_handshake(self, now: u64) -> bool {
        now.wrapping_sub(self.opened) & Self::TIME_MASK <= QUIC_HANDSHAKE_TIME
    }

    /// Whether this entry is a QUIC connection that counts as open.
    #[inline(always)]
    pub fn is_active(entry: &Entry, now: u64) -> bool {
        entry.state == State::Quic && entry.expires + QUIC_IDLE_TIMEOUT > now + QUIC_LIFETIME
    }
}

/// Whether two identities are those of one connection. A transfer moves one of TCP's numbers fast,
/// and leaves the other.
#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "each half is a number")]
pub fn is_same_connection(one: u64, other: u64) -> bool {
    let is_near = |one: u64, other: u64| {
        let step = (one as u32).wrapping_sub(other as u32);
        step.wrapping_add(MAX_TCP_STEP) <= 2 * MAX_TCP_STEP
    };
    is_near(one, other) || is_near(one >> 32, other >> 32)
}

/// This node's claim to a TCP packet. `has_socket` is asked only where the table is not enough.
#[inline(always)]
pub fn tcp_claim(
    table: &impl FlowTable,
    packet: &ClientPacket,
    keys: &FlowKeys,
    has_socket: impl FnOnce() -> bool,
) -> Claim {
    let entry = table.get(keys.tuple);
    let is_current = entry.expires > table.now();
    let is_error = packet.role == Role::Error;
    let is_same = if is_error {
        is_current
    } else {
        is_same_connection(entry.value, packet.identity)
    };
    let claim = match entry.state {
        State::Open if is_same => Claim::SURE,
        State::Closing if is_same && !is_error => Claim::SURE,
        // A SYN that was sent again may have been accepted by another node.
        State::Opening if is_same && is_current => Claim::PRESUMED,
        State::Listed if is_current => Claim::PRESUMED,
        State::Opening | State::Closing if is_same => Claim::LIKELY,
        State::Open if is_current => {
            Claim::possible((table.now() + OPEN_LIFETIME).saturating_sub(entry.expires))
        }
        _ => Claim::NONE,
    };
    if claim >= Claim::PRESUMED || !has_socket() {
        claim
    } else if entry.state == State::Absent || is_error {
        Claim::SURE
    } else {
        Claim::PRESUMED
    }
}

/// This node's claim to a QUIC packet.
#[inline(always)]
pub fn quic_claim(table: &impl FlowTable, packet: &ClientPacket, keys: &FlowKeys) -> Claim {
    let now = table.now();
    let entry = table.get(keys.tuple);
    let flow = QuicFlow::unpack(entry.value);
    let has_flow = entry.expires > now;
    let is_same_id = flow.connection_id == packet.identity;
    let is_sure = if packet.role == Role::Error {
        QuicFlow::is_active(&entry, now)
    } else {
        entry.state == State::Quic && is_same_id
    };
    if is_sure {
        return Claim::SURE;
    }

    // Several connections may share a flow, and then each is found by its ID.
    let by_id = table.get(keys.connection_id);
    if by_id.state == State::ConnectionId && by_id.value == u64::from(packet.flow.ports) {
        Claim::SURE
    } else if has_flow && flow.is_in_handshake(now) && !is_same_id {
        // The node that has answered the first Initial sees the ID change to its server's choice.
        // One that has only got a later Initial does not.
        Claim::PRESUMED
    } else if by_id.expires > now {
        Claim::LIKELY
    } else if has_flow {
        Claim::possible((now + QUIC_LIFETIME).saturating_sub(entry.expires))
    } else {
        Claim::NONE
    }
}

/// Enters a TCP segment that goes to this node's stack.
#[inline(always)]
pub fn record_tcp(table: &impl FlowTable, packet: &ClientPacket, keys: &FlowKeys) {
    let now = table.now();
    let position = table.find(keys.tuple);
    let old = table.at(position);
    let is_open = matches!(old.state, State::Open | State::Listed) && old.expires > now;
    let is_same = is_same_connection(old.value, packet.identity);
    // A forged SYN or RST must not shorten the life of a connection's entry.
    let (state, expires) = match packet.role {
        Role::Opens if !is_open => (State::Opening, now + OPENING_LIFETIME),
        Role::Closes if is_same || !is_open => (State::Closing, now + CLOSING_LIFETIME),
        Role::Continues if is_same && old.state == State::Closing => {
            (State::Closing, now + CLOSING_LIFETIME)
        }
        _ => (State::Open, old.expires.max(now + OPEN_LIFETIME)),
    };
    let value = packet.identity;
    table.set_at(
        position,
        keys.tuple,
        Entry {
            state,
            expires,
            value,
        },
    );
    if packet.role == Role::Opens {
        table.remove(keys.search);
    }
}

/// Enters a QUIC packet that goes to this node's stack.
#[inline(always)]
pub fn record_quic(table: &impl FlowTable, packet: &ClientPacket, keys: &FlowKeys, slot: u32) {
    let now = table.now();
    let old = table.get(keys.tuple);
    let known = QuicFlow::unpack(old.value);
    let has_flow = old.expires > now;
    let mut flow = QuicFlow {
        connection_id: packet.identity,
        slot,
        opened: if has_flow {
            known.opened
        } else {
            now.wrapping_sub(QUIC_HANDSHAKE_TIME + 1)
        },
    };

    let (state, expires) = if packet.role != Role::Opens {
        (State::Quic, now + QUIC_LIFETIME)
    } else if has_flow && (known.is_in_handshake(now) || known.connection_id == packet.identity) {
        return;
    } else {
        flow.opened = now;
        let state = if has_flow { old.state } else { State::Opening };
        (state, old.expires.max(now + OPENING_LIFETIME))
    };
    let entry = Entry {
        state,
        expires,
        value: flow.pack(),
    };
    if entry == old {
        return;
    }

    table.set(keys.tuple, entry);
    if packet.role != Role::Opens {
        let state = State::ConnectionId;
        let value = packet.flow.ports.into();
        table.set(
            keys.connection_id,
            Entry {
                state,
                expires,
                value,
            },
        );
    }
}

/// Enters a TCP connection that the kernel has listed, or renews its entry.
pub fn record_listed(table: &impl FlowTable, tuple: FlowKey) {
    let old = table.get(tuple);
    let state = match old.state {
        State::Absent | State::Listed => State::Listed,
        _ => State::Open,
    };
    let expires = table.now() + LISTED_LIFETIME;
    table.set(
        tuple,
        Entry {
            state,
            expires,
            ..old
        },
    );
}

/// A bit for each of up to 128 keys, from the lowest, under which this node may have a claim.
pub fn known(table: &dyn FlowTable, keys: &[FlowKey]) -> u128 {
    let now = table.now();
    let mut bits = 0;
    for (position, key) in (0..u128::BITS).zip(keys) {
        let entry = table.get(*key);
        bits |= u128::from(entry.state == State::Open || entry.expires > now) << position;
    }
    bits
}
