//! What a packet carries, behind its options and extension headers.

use crate::{
    frame::{Frame, field},
    ip::{
        DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ICMP, ICMPV6, IPV4_LENGTH, IPV6_LENGTH, ROUTING,
        RawAddress,
    },
};

const MAX_EXTENSION_HEADERS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transport {
    pub is_ipv6: bool,
    pub source: RawAddress,
    pub destination: RawAddress,
    pub hop_limit: u8,
    pub protocol: u8,
    /// Whether this is any part of a fragmented packet.
    pub is_fragment: bool,
    pub start: Start,
    /// With `Start::Visible`: the two ports, or ICMP's type, code and checksum, as on the wire. In
    /// the enum it would be undefined otherwise, and the verifier refuses to copy such a register.
    pub bytes: [u8; 4],
}

/// The beginning of the protocol's own header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Visible,
    LaterFragment,
    /// The packet ends first, or has too many extension headers.
    Hidden,
}

impl Transport {
    /// Parses the packet whose IP header is at `offset`.
    #[inline(always)]
    pub fn at(frame: &(impl Frame + ?Sized), offset: usize) -> Option<Self> {
        Self::behind(MAX_EXTENSION_HEADERS, frame, offset)
    }

    /// Like `at`, and looks behind only so many extension headers.
    #[inline(always)]
    pub fn behind(extensions: usize, frame: &(impl Frame + ?Sized), offset: usize) -> Option<Self> {
        let header = frame.bytes::<IPV4_LENGTH>(offset)?;
        match header[0] {
            0x45..=0x4f => Some(Self::of_ipv4(frame, offset, header)),
            0x60..=0x6f => Some(Self::of_ipv6(
                frame,
                offset,
                frame.bytes(offset)?,
                extensions,
            )),
            _ => None,
        }
    }

    #[inline(always)]
    fn of_ipv4(frame: &(impl Frame + ?Sized), offset: usize, header: &[u8; IPV4_LENGTH]) -> Self {
        let end = offset + usize::from(u16::from_be_bytes(field::<2, _, _>(header)));
        let flags_and_offset = u16::from_be_bytes(field::<6, _, _>(header));
        let payload = offset + usize::from(header[0] & 0x0f) * 4;
        let (start, bytes) = match word_before(frame, payload, end) {
            _ if flags_and_offset & 0x1fff != 0 => (Start::LaterFragment, [0; 4]),
            Some(word) => (Start::Visible, *word),
            None => (Start::Hidden, [0; 4]),
        };
        Self {
            is_ipv6: false,
            source: RawAddress::from_ipv4(field::<12, _, _>(header)),
            destination: RawAddress::from_ipv4(field::<16, _, _>(header)),
            hop_limit: header[8],
            protocol: header[9],
            is_fragment: flags_and_offset & 0x3fff != 0,
            start,
            bytes,
        }
    }

    #[inline(always)]
    fn of_ipv6(
        frame: &(impl Frame + ?Sized),
        offset: usize,
        header: &[u8; IPV6_LENGTH],
        extensions: usize,
    ) -> Self {
        let mut next = offset + IPV6_LENGTH;
        let end = next + usize::from(u16::from_be_bytes(field::<4, _, _>(header)));
        let mut protocol = header[6];
        let (mut start, mut bytes) = (Start::Hidden, [0; 4]);
        let mut is_fragment = false;
        for _ in 0..=extensions {
            let Some(word) = word_before(frame, next, end) else {
                break;
            };
            match protocol {
                HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS => {
                    next += (usize::from(word[1]) + 1) * 8;
                    protocol = word[0];
                }
                FRAGMENT => {
                    let offset_and_flags = u16::from_be_bytes(field::<2, _, _>(word));
                    // With no offset and no more to come, it is a whole packet (RFC 6946).
                    is_fragment |= offset_and_flags & 0xfff9 != 0;
                    next += 8;
                    protocol = word[0];
                    if offset_and_flags >> 3 != 0 {
                        start = Start::LaterFragment;
                        break;
                    }
                }
                _ => {
                    (start, bytes) = (Start::Visible, *word);
                    break;
                }
            }
        }
        Self {
            is_ipv6: true,
            source: RawAddress::from_ipv6(field::<8, _, _>(header)),
            destination: RawAddress::from_ipv6(field::<24, _, _>(header)),
            hop_limit: header[7],
            protocol,
            is_fragment,
            start,
            bytes,
        }
    }

    /// The first four bytes of the protocol's own header.
    #[inline(always)]
    pub fn first_bytes(&self) -> Option<&[u8; 4]> {
        (self.start == Start::Visible).then_some(&self.bytes)
    }

    /// The source and the destination port, if the protocol has ports.
    #[inline(always)]
    pub fn ports(&self) -> Option<[u16; 2]> {
        let [a, b, c, d] = *self.first_bytes()?;
        Some([u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])])
    }

    #[inline(always)]
    pub fn icmp_type(&self) -> Option<u8> {
        let [kind, ..] = *self.first_bytes()?;
        (self.protocol == if self.is_ipv6 { ICMPV6 } else { ICMP }).then_some(kind)
    }

    /// Whether this is neighbor discovery, which only a host on the link can send (RFC 4861,
    /// section 6.1).
    #[inline(always)]
    pub fn is_neighbor_discovery(&self) -> bool {
        self.may_be_neighbor_discovery() && matches!(self.icmp_type(), Some(133..=137))
    }

    /// The same, as far as the fixed header tells.
    #[inline(always)]
    pub fn may_be_neighbor_discovery(&self) -> bool {
        self.is_ipv6 && self.hop_limit == 255
    }

    #[inline(always)]
    pub fn is_error_or_echo_reply(&self) -> bool {
        matches!(
            (self.is_ipv6, self.icmp_type()),
            (false, Some(0 | 3 | 11 | 12)) | (true, Some(1..=4 | 129))
        )
    }
}

/// The four bytes at `offset`, if they lie before `end`. What follows `end` is the frame's padding,
/// which must not pass for a header.
#[inline(always)]
fn word_before(frame: &(impl Frame + ?Sized), offset: usize, end: usize) -> Option<&[u8; 4]> {
    let word = frame.bytes(offset)?;
    (offset + 4 <= end).then_some(word)
}
