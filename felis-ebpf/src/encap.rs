//! Version 1 of the packets between the nodes' filters. `docs/formats.md` describes it, and every
//! later release must speak it.

use core::hash::Hasher;

use siphasher::sip::SipHasher24;

use crate::{
    frame::field,
    ip::{self, RawAddress},
};

pub const VERSION: u8 = 1;
/// What an echo says of its sender. From 1 on, a node knows QUIC, weak claims, fragments and lookups.
pub const REVISION: u8 = 1;
pub const UDP_LENGTH: usize = 8;

/// What encapsulation adds to a packet, between nodes of this family.
#[inline(always)]
pub const fn overhead(is_ipv6: bool) -> usize {
    ip::fixed_length(is_ipv6) + UDP_LENGTH + EncapHeader::LENGTH
}

/// The type of a packet between filters.
///
/// Only the node that first got a client's packet chooses where it goes. Any other takes it or sends it
/// back, so the nodes need not agree on who is in the site.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bounces between two filters, and so proves the path that clients' packets would take.
    Echo = 1,
    /// Asks whether the receiver holds the connection.
    Offer = 2,
    /// Its detail is the claim's doubt.
    Claim = 3,
    Decline = 4,
    /// Carries a packet to the node that has claimed its connection. With a detail of 1, a weak
    /// claim is enough.
    Deliver = 5,
    /// Answers a delivery that is not taken. Its detail is a weak claim's doubt, or zero for none.
    Return = 6,
    /// Delivers an IP fragment of a packet that is too big, behind that packet's excerpt.
    Fragment = 7,
}

/// The header that follows UDP's. A client's packet or an `Echo` follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EncapHeader {
    /// The version, the kind, the hops and the detail, as a little-endian number.
    pub head: u32,
    pub tag: u64,
}

/// What a tag authenticates, beside the `EncapHeader` itself.
#[derive(Clone, Copy)]
pub struct TagInput {
    pub sender: RawAddress,
    pub receiver: RawAddress,
    /// A `Flow`'s words, or an `Echo`'s.
    pub words: [u64; 5],
}

impl EncapHeader {
    pub const LENGTH: usize = 12;

    #[inline(always)]
    pub fn parse(bytes: &[u8; Self::LENGTH]) -> Self {
        Self {
            head: u32::from_le_bytes(field::<0, _, _>(bytes)),
            tag: u64::from_le_bytes(field::<4, _, _>(bytes)),
        }
    }

    #[inline(always)]
    pub fn unsigned(kind: Kind, hops: u8, detail: u8) -> Self {
        Self {
            head: u32::from_le_bytes([VERSION, kind as u8, hops, detail]),
            tag: 0,
        }
    }

    #[inline(always)]
    pub fn signed_with(self, [front, back]: [u64; 2], tag_input: &TagInput) -> Self {
        Self {
            tag: tag(front, back, self.head, tag_input),
            ..self
        }
    }

    /// It is long, and is called for each key, so it is not inlined.
    #[inline(never)]
    pub fn is_signed_with(&self, key: &[u64; 2], tag_input: &TagInput) -> bool {
        self.signed_with(*key, tag_input).tag == self.tag
    }

    /// The packet's kind. `None` for a version or a kind that is not for the filter.
    #[inline(always)]
    pub fn kind(&self) -> Option<Kind> {
        match self.head.to_le_bytes() {
            [VERSION, 1, ..] => Some(Kind::Echo),
            [VERSION, 2, ..] => Some(Kind::Offer),
            [VERSION, 3, ..] => Some(Kind::Claim),
            [VERSION, 4, ..] => Some(Kind::Decline),
            [VERSION, 5, ..] => Some(Kind::Deliver),
            [VERSION, 6, ..] => Some(Kind::Return),
            [VERSION, 7, ..] => Some(Kind::Fragment),
            _ => None,
        }
    }

    /// How often the packet has been sent before.
    #[inline(always)]
    pub fn hops(&self) -> u8 {
        self.head.to_le_bytes()[2]
    }

    /// A number whose meaning depends on the kind.
    #[inline(always)]
    pub fn detail(&self) -> u8 {
        self.head.to_le_bytes()[3]
    }
}

/// Computes the `SipHash` tag.
#[inline(always)]
fn tag(key_front: u64, key_back: u64, head: u32, tag_input: &TagInput) -> u64 {
    let TagInput {
        sender,
        receiver,
        words,
    } = tag_input;
    let mut hasher = SipHasher24::new_with_keys(key_front, key_back);
    hasher.write_u64(head.into());
    hasher.write_u64(sender.front);
    hasher.write_u64(sender.back);
    hasher.write_u64(receiver.front);
    hasher.write_u64(receiver.back);
    for word in words {
        hasher.write_u64(*word);
    }
    hasher.finish()
}

/// The payload of an echo. Padding may follow, to try the path's MTU. Each node gets its own
/// clock's reading back, so an echo that is replayed proves nothing.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Echo {
    /// Nanoseconds on the sender's monotonic clock.
    pub sent_at: u64,
    /// The `sent_at` of the echo that this answers.
    pub answers: u64,
}

impl Echo {
    pub const LENGTH: usize = 16;
    /// The hop at which an echo ends. A daemon sends the first, and by this one both filters have
    /// sent an echo and had it answered.
    pub const LAST_HOP: u8 = 3;
    /// How many uplinks a daemon can tell apart.
    pub const UPLINKS: usize = 8;

    #[inline(always)]
    pub fn parse(bytes: &[u8; Self::LENGTH]) -> Self {
        Self {
            sent_at: u64::from_le_bytes(field::<0, _, _>(bytes)),
            answers: u64::from_le_bytes(field::<8, _, _>(bytes)),
        }
    }

    /// A daemon's `sent_at` for an echo that it sends by the uplink of this number.
    #[inline(always)]
    pub fn stamp(now: u64, uplink: usize) -> u64 {
        now - now % Self::UPLINKS as u64 + uplink as u64
    }

    /// The number of the uplink by which the echo that this answers has left a daemon.
    #[inline(always)]
    pub fn uplink(&self) -> usize {
        usize::from(self.answers.to_le_bytes()[0]) % Self::UPLINKS
    }

    /// The words that the tag covers. `length` is that of the whole IP packet.
    #[inline(always)]
    pub fn words(&self, length: u16) -> [u64; 5] {
        [self.sent_at, self.answers, length.into(), 0, 0]
    }
}
