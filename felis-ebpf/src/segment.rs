//! Which TCP connection a packet belongs to.

use crate::{
    frame::{Frame, field},
    ip::{ICMP, ICMPV6, IpHeader, RawAddress, TCP},
};

/// How much of a packet is enough to find its connection, here or in an ICMP error that quotes it.
pub const EXCERPT: u16 = 128;

const SYN: u8 = 0x02;
const ICMP_LENGTH: usize = 8;
const UNREACHABLE: u8 = 3;
const UNREACHABLE_V6: u8 = 1;
const TOO_BIG_V6: u8 = 2;

/// A connection. For IPv6 it starts as the kernel's `bpf_sock_tuple` does.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    pub client: RawAddress,
    pub vip: RawAddress,
    /// The client's port and then the VIP's, as they are on the wire.
    pub ports: u32,
    pub is_ipv6: u32,
}

impl Flow {
    #[inline(always)]
    pub fn words(&self) -> [u64; 5] {
        let last = u64::from(self.ports) | u64::from(self.is_ipv6) << 32;
        [
            self.client.front,
            self.client.back,
            self.vip.front,
            self.vip.back,
            last,
        ]
    }
}

/// A TCP segment that opens no connection, or an ICMP error about one that a VIP has sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    pub flow: Flow,
    /// The whole packet's length, according to its header.
    pub length: u16,
    pub is_icmp: bool,
}

impl Segment {
    /// Parses the packet whose IP header is at `offset`.
    #[inline(always)]
    pub fn at(frame: &(impl Frame + ?Sized), offset: usize) -> Option<Self> {
        let header = IpHeader::at(frame, offset)?;
        if header.protocol != if header.is_ipv6 { ICMPV6 } else { ICMP } {
            return Self::of_tcp(frame, offset, &header);
        }
        let (flow, end) = quoted_flow(frame, &header, offset + header.header_length)?;
        is_whole(&header, end - offset).then_some(Self {
            flow,
            length: header.packet_length,
            is_icmp: true,
        })
    }

    /// Like `at`, for a packet whose header has been read and which is no ICMP error.
    #[inline(always)]
    pub fn of_tcp(frame: &(impl Frame + ?Sized), offset: usize, header: &IpHeader) -> Option<Self> {
        let tcp = frame.bytes::<14>(offset + header.header_length)?;
        if header.protocol != TCP || tcp[13] & SYN != 0 {
            return None;
        }
        is_whole(header, header.header_length + tcp.len()).then_some(Self {
            flow: Flow {
                client: header.source,
                vip: header.destination,
                ports: u32::from_le_bytes(field::<0, _, _>(tcp)),
                is_ipv6: header.is_ipv6.into(),
            },
            length: header.packet_length,
            is_icmp: false,
        })
    }
}

/// Whether what has been read lies within the packet, and within its excerpt.
#[inline(always)]
fn is_whole(header: &IpHeader, read: usize) -> bool {
    read <= usize::from(header.packet_length.min(EXCERPT))
}

/// The connection that an ICMP error quotes, and how far it has been read. A router hashes an error
/// by its own addresses, and so sends it to any node (RFC 7690).
#[inline(always)]
fn quoted_flow(
    frame: &(impl Frame + ?Sized),
    header: &IpHeader,
    offset: usize,
) -> Option<(Flow, usize)> {
    let is_error = matches!(
        (header.is_ipv6, frame.bytes::<ICMP_LENGTH>(offset)?[0]),
        (false, UNREACHABLE) | (true, UNREACHABLE_V6 | TOO_BIG_V6)
    );
    let quoted = IpHeader::at(frame, offset + ICMP_LENGTH)?;
    let is_ours = quoted.protocol == TCP
        && quoted.is_ipv6 == header.is_ipv6
        && quoted.source == header.destination;
    if !is_error || !is_ours {
        return None;
    }

    let offset = offset + ICMP_LENGTH + quoted.header_length;
    let ports = frame.bytes::<4>(offset)?;
    let flow = Flow {
        client: quoted.destination,
        vip: quoted.source,
        ports: u32::from_le_bytes(*ports).rotate_left(16),
        is_ipv6: header.is_ipv6.into(),
    };
    Some((flow, offset + ports.len()))
}
