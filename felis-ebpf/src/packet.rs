//! Reads as little of a frame as it takes to find its destination.

use crate::{
    frame::{Frame, field},
    ip::{
        DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ICMP, ICMPV6, IPV4_LENGTH, IPV6_LENGTH,
        RawAddress,
    },
    table::{Ipv4, Ipv6},
};

pub const ETHERNET_LENGTH: usize = 14;
pub const VLAN_LENGTH: usize = 4;
/// Linux takes off any number of tags for VLAN 0, so more than two can reach a service.
pub const MAX_VLAN_TAGS: usize = 8;
const MAX_EXTENSION_HEADERS: usize = 3;

// These are in network byte order, so that no packet pays for a byte swap.
pub const ETHER_IPV4: u16 = 0x0800_u16.to_be();
pub const ETHER_IPV6: u16 = 0x86dd_u16.to_be();
const ETHER_802_1Q: u16 = 0x8100_u16.to_be();
const ETHER_802_1AD: u16 = 0x88a8_u16.to_be();

const ECHO_REPLY: u8 = 0;
const ECHO_REPLY_V6: u8 = 129;
/// Router solicitation to redirect (RFC 4861, section 4).
const NEIGHBOR_DISCOVERY: core::ops::RangeInclusive<u8> = 133..=137;

/// An IP packet whose fixed header is whole.
pub enum Packet<'a> {
    Ipv4(Ipv4Packet<'a>),
    Ipv6(Ipv6Packet<'a>),
}

impl Packet<'_> {
    #[inline(always)]
    pub fn raw_destination(&self) -> RawAddress {
        match self {
            Self::Ipv4(packet) => RawAddress::from_ipv4(field::<16, _, _>(packet.header)),
            Self::Ipv6(packet) => RawAddress::from_ipv6(field::<24, _, _>(packet.header)),
        }
    }
}

/// Why a frame has no `Packet`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParseError {
    /// It is seen to be something else than IP, such as ARP.
    OtherProtocol,
    /// It is cut short, or its IP version is not the one that its type says.
    Malformed,
    TooManyTags,
}

#[inline(always)]
pub const fn link_length(tags: usize) -> usize {
    ETHERNET_LENGTH + tags * VLAN_LENGTH
}

/// Where the Ethernet header ends, with up to `MAX_VLAN_TAGS` tags.
#[inline(always)]
pub fn end_of_link_header(frame: &(impl Frame + ?Sized)) -> usize {
    let is_tag = |offset| {
        matches!(
            ether_type(frame, offset),
            Some(ETHER_802_1Q | ETHER_802_1AD)
        )
    };
    let mut offset = ETHERNET_LENGTH;
    while offset < link_length(MAX_VLAN_TAGS) && is_tag(offset) {
        offset += VLAN_LENGTH;
    }
    offset
}

/// Finds the IP header at the end of the Ethernet header.
#[inline(always)]
pub fn parse(frame: &(impl Frame + ?Sized), offset: usize) -> Result<Packet<'_>, ParseError> {
    match ether_type(frame, offset) {
        Some(ETHER_IPV4) => match frame.bytes::<IPV4_LENGTH>(offset) {
            Some(header @ [0x45..=0x4f, ..]) => Ok(Packet::Ipv4(Ipv4Packet { header, offset })),
            _ => Err(ParseError::Malformed),
        },
        Some(ETHER_IPV6) => match frame.bytes::<IPV6_LENGTH>(offset) {
            Some(header @ [0x60..=0x6f, ..]) => Ok(Packet::Ipv6(Ipv6Packet { header, offset })),
            _ => Err(ParseError::Malformed),
        },
        Some(ETHER_802_1Q | ETHER_802_1AD) => Err(ParseError::TooManyTags),
        Some(_) => Err(ParseError::OtherProtocol),
        None => Err(ParseError::Malformed),
    }
}

/// The type of what starts at `offset`.
#[inline(always)]
fn ether_type(frame: &(impl Frame + ?Sized), offset: usize) -> Option<u16> {
    frame
        .bytes(offset.wrapping_sub(2))
        .map(|bytes| u16::from_ne_bytes(*bytes))
}

/// What the filter asks of either family.
pub trait IpPacket {
    type Address;

    fn destination(&self) -> Self::Address;

    /// The frame's length according to the IP header.
    fn claimed_length(&self) -> usize;

    /// Whether the host needs this packet even at a withdrawn address: neighbor discovery, or an
    /// echo reply. One that is cut short before it can tell is spared too.
    fn is_spared(&self, frame: &(impl Frame + ?Sized)) -> bool;
}

pub struct Ipv4Packet<'a> {
    header: &'a [u8; IPV4_LENGTH],
    offset: usize,
}

impl IpPacket for Ipv4Packet<'_> {
    type Address = Ipv4;

    #[inline(always)]
    fn destination(&self) -> Ipv4 {
        Ipv4(u32::from_be_bytes(field::<16, _, _>(self.header)))
    }

    #[inline(always)]
    fn claimed_length(&self) -> usize {
        self.offset + usize::from(u16::from_be_bytes(field::<2, _, _>(self.header)))
    }

    #[inline(always)]
    fn is_spared(&self, frame: &(impl Frame + ?Sized)) -> bool {
        if self.header[9] != ICMP {
            return false;
        }
        // Only the first fragment has an ICMP header.
        let fragment_offset = u16::from_be_bytes(field::<6, _, _>(self.header)) & 0x1fff;
        let icmp = self.offset + usize::from(self.header[0] & 0x0f) * 4;
        fragment_offset == 0
            && frame
                .bytes::<2>(icmp)
                .is_none_or(|[kind, _]| *kind == ECHO_REPLY)
    }
}

#[inline(always)]
fn leads_to_icmpv6(next_header: u8) -> bool {
    matches!(
        next_header,
        ICMPV6 | HOP_BY_HOP | DESTINATION_OPTIONS | FRAGMENT
    )
}

pub struct Ipv6Packet<'a> {
    header: &'a [u8; IPV6_LENGTH],
    offset: usize,
}

impl IpPacket for Ipv6Packet<'_> {
    type Address = Ipv6;

    #[inline(always)]
    fn destination(&self) -> Ipv6 {
        Ipv6 {
            high: u64::from_be_bytes(field::<24, _, _>(self.header)),
            low: u64::from_be_bytes(field::<32, _, _>(self.header)),
        }
    }

    #[inline(always)]
    fn claimed_length(&self) -> usize {
        self.offset + IPV6_LENGTH + usize::from(u16::from_be_bytes(field::<4, _, _>(self.header)))
    }

    #[inline(always)]
    fn is_spared(&self, frame: &(impl Frame + ?Sized)) -> bool {
        let mut next = self.header[6];
        let mut offset = self.offset + IPV6_LENGTH;
        for _ in 0..=MAX_EXTENSION_HEADERS {
            if !leads_to_icmpv6(next) {
                return false;
            }
            let Some(start) = frame.bytes::<4>(offset) else {
                return true;
            };
            offset += match next {
                ICMPV6 => {
                    return start[0] == ECHO_REPLY_V6 || NEIGHBOR_DISCOVERY.contains(&start[0]);
                }
                FRAGMENT if u16::from_be_bytes(field::<2, _, _>(start)) >> 3 != 0 => return false,
                FRAGMENT => 8,
                _ => (usize::from(start[1]) + 1) * 8,
            };
            next = start[0];
        }
        false
    }
}
