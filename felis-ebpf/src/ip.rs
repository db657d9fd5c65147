//! IP headers of either family as one type, for reading and for writing.

use core::net::IpAddr;

use crate::frame::{Frame, field};

pub const IPV4_LENGTH: usize = 20;
pub const IPV6_LENGTH: usize = 40;

pub const HOP_BY_HOP: u8 = 0;
pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const ICMPV6: u8 = 58;
pub const DESTINATION_OPTIONS: u8 = 60;

const MAX_OPTION_HEADERS: usize = 2;
/// The TTL of the packets that the filter makes.
pub const TTL: u8 = 64;

/// An address's bytes as they are on the wire. An IPv4 address is followed by zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawAddress {
    pub front: u64,
    pub back: u64,
}

impl RawAddress {
    #[inline(always)]
    pub fn from_ipv4(bytes: [u8; 4]) -> Self {
        Self {
            front: u32::from_le_bytes(bytes).into(),
            back: 0,
        }
    }

    #[inline(always)]
    pub fn from_ipv6(bytes: [u8; 16]) -> Self {
        Self {
            front: u64::from_le_bytes(field::<0, _, _>(&bytes)),
            back: u64::from_le_bytes(field::<8, _, _>(&bytes)),
        }
    }

    #[inline(always)]
    pub fn and(self, mask: Self) -> Self {
        Self {
            front: self.front & mask.front,
            back: self.back & mask.back,
        }
    }

    #[inline(always)]
    #[allow(
        clippy::cast_possible_truncation,
        reason = "each half is meant to lose the other"
    )]
    pub fn words(self) -> [u32; 4] {
        let Self { front, back } = self;
        [
            front as u32,
            (front >> 32) as u32,
            back as u32,
            (back >> 32) as u32,
        ]
    }
}

impl From<IpAddr> for RawAddress {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::from_ipv4(address.octets()),
            IpAddr::V6(address) => Self::from_ipv6(address.octets()),
        }
    }
}

#[inline(always)]
pub const fn fixed_length(is_ipv6: bool) -> usize {
    if is_ipv6 { IPV6_LENGTH } else { IPV4_LENGTH }
}

#[derive(Clone, Copy)]
pub struct IpHeader {
    pub is_ipv6: bool,
    pub source: RawAddress,
    pub destination: RawAddress,
    /// `FRAGMENT` for any part of a fragmented packet.
    pub protocol: u8,
    /// The header's length, with its options.
    pub header_length: usize,
    pub packet_length: u16,
}

impl IpHeader {
    #[inline(always)]
    pub fn at(frame: &(impl Frame + ?Sized), offset: usize) -> Option<Self> {
        let bytes = frame.bytes::<IPV4_LENGTH>(offset)?;
        match bytes[0] {
            0x45..=0x4f => Some(Self::of_ipv4(bytes)),
            0x60..=0x6f => Self::ipv6_at(frame, offset),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn of_ipv4(bytes: &[u8; IPV4_LENGTH]) -> Self {
        let is_fragment = u16::from_be_bytes(field::<6, _, _>(bytes)) & 0x3fff != 0;
        Self {
            is_ipv6: false,
            source: RawAddress::from_ipv4(field::<12, _, _>(bytes)),
            destination: RawAddress::from_ipv4(field::<16, _, _>(bytes)),
            protocol: if is_fragment { FRAGMENT } else { bytes[9] },
            header_length: usize::from(bytes[0] & 0x0f) * 4,
            packet_length: u16::from_be_bytes(field::<2, _, _>(bytes)),
        }
    }

    /// Reads the fixed header, and ignores extension headers.
    #[inline(always)]
    pub fn of_ipv6(bytes: &[u8; IPV6_LENGTH]) -> Self {
        Self {
            is_ipv6: true,
            source: RawAddress::from_ipv6(field::<8, _, _>(bytes)),
            destination: RawAddress::from_ipv6(field::<24, _, _>(bytes)),
            protocol: bytes[6],
            header_length: IPV6_LENGTH,
            packet_length: u16::from_be_bytes(field::<4, _, _>(bytes)).saturating_add(40),
        }
    }

    #[inline(always)]
    fn ipv6_at(frame: &(impl Frame + ?Sized), offset: usize) -> Option<Self> {
        let mut header = Self::of_ipv6(frame.bytes(offset)?);
        for _ in 0..MAX_OPTION_HEADERS {
            if !matches!(header.protocol, HOP_BY_HOP | DESTINATION_OPTIONS) {
                break;
            }
            let [next, length] = *frame.bytes(offset + header.header_length)?;
            header.protocol = next;
            header.header_length += (usize::from(length) + 1) * 8;
        }
        Some(header)
    }

    /// The IPv4 header's words, with no options and with DF set.
    #[inline(always)]
    pub fn to_ipv4(&self) -> [u32; 5] {
        let mut words = [
            (0x4500_0000 | u32::from(self.packet_length)).to_be(),
            0x4000_u32.to_be(),
            (u32::from(TTL) << 24 | u32::from(self.protocol) << 16).to_be(),
            self.source.words()[0],
            self.destination.words()[0],
        ];
        words[2] |= Checksum::default().with(&words).in_second_half();
        words
    }

    /// The header's first two words. The addresses follow.
    #[inline(always)]
    pub fn to_ipv6(&self) -> [u32; 2] {
        let payload = u32::from(self.packet_length.wrapping_sub(40));
        [
            0x6000_0000_u32.to_be(),
            (payload << 16 | u32::from(self.protocol) << 8 | u32::from(TTL)).to_be(),
        ]
    }
}

/// The Internet checksum (RFC 1071), over words as they lie in memory.
#[derive(Clone, Copy, Default)]
pub struct Checksum(pub u64);

impl Checksum {
    #[inline(always)]
    pub fn with(self, words: &[u32]) -> Self {
        Self(
            words
                .iter()
                .fold(self.0, |sum, word| sum + u64::from(*word)),
        )
    }

    /// The sum in 16 bits, before it is inverted.
    #[inline(always)]
    #[allow(
        clippy::cast_possible_truncation,
        reason = "it has been folded to 16 bits"
    )]
    pub fn folded(self) -> u16 {
        let mut sum = self.0;
        for _ in 0..4 {
            sum = (sum & 0xffff) + (sum >> 16);
        }
        sum as u16
    }

    /// The checksum as the third and fourth byte of a word, which is where IPv4 and ICMP have it.
    #[inline(always)]
    pub fn in_second_half(self) -> u32 {
        u32::from(!self.folded()) << 16
    }
}
