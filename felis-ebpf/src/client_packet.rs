//! Which TCP or QUIC connection a packet belongs to.

use core::net::SocketAddr;

use crate::{
    frame::{Frame, field},
    ip::{ICMP, ICMPV6, IpHeader, RawAddress, TCP, UDP},
};

/// How much of a packet is enough to find its connection, here or in an ICMP error that quotes it.
pub const EXCERPT: u16 = 128;

/// How much is read of the header that follows IP's: up to TCP's window, or the start of the
/// connection ID in a QUIC long header.
const READ_LENGTH: usize = 18;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;

const LONG_HEADER: u8 = 0x80;
const QUIC_V1: u32 = 1;
const QUIC_V2: u32 = 0x6b33_43cf;

const ICMP_LENGTH: usize = 8;
const UNREACHABLE: u8 = 3;
const UNREACHABLE_V6: u8 = 1;
const TOO_BIG_V6: u8 = 2;

/// A five-tuple. For IPv6 it starts as the kernel's `bpf_sock_tuple` does.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    pub client: RawAddress,
    pub vip: RawAddress,
    /// The client's port and then the VIP's, as they are on the wire.
    pub ports: u32,
    pub is_ipv6: bool,
    pub is_udp: bool,
}

impl Flow {
    pub fn tcp(client: SocketAddr, vip: SocketAddr) -> Self {
        Self {
            client: client.ip().into(),
            vip: vip.ip().into(),
            ports: (u32::from(client.port()) << 16 | u32::from(vip.port())).to_be(),
            is_ipv6: vip.is_ipv6(),
            is_udp: false,
        }
    }

    #[inline(always)]
    pub fn vip_port(&self) -> u16 {
        u16::from_be((self.ports >> 16) as u16)
    }

    #[inline(always)]
    pub fn words(&self) -> [u64; 5] {
        let last =
            u64::from(self.ports) | u64::from(self.is_ipv6) << 32 | u64::from(self.is_udp) << 40;
        [
            self.client.front,
            self.client.back,
            self.vip.front,
            self.vip.back,
            last,
        ]
    }
}

/// What a packet does to its connection.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A SYN, or a QUIC Initial or 0-RTT packet.
    Opens,
    Continues,
    /// A FIN or an RST.
    Closes,
    /// An ICMP error about a packet that the VIP has sent.
    Error,
}

/// A TCP segment, a UDP datagram read as QUIC, or an ICMP error about either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientPacket {
    pub flow: Flow,
    /// What tells two connections of one flow apart. For TCP it is the sequence number and, in the
    /// upper half, the acknowledgment number. For QUIC it is the first four bytes of the
    /// destination connection ID, whose length a short header does not give.
    pub identity: u64,
    /// The whole packet's length, according to its header.
    pub length: u16,
    pub role: Role,
}

impl ClientPacket {
    /// Parses the packet whose IP header is at `offset`.
    #[inline(always)]
    pub fn at(frame: &(impl Frame + ?Sized), offset: usize) -> Option<Self> {
        let header = IpHeader::at(frame, offset)?;
        let payload = offset + header.header_length;
        if header.protocol == if header.is_ipv6 { ICMPV6 } else { ICMP } {
            let (flow, end) = quoted_flow(frame, &header, payload)?;
            return is_whole(&header, end - offset).then_some(Self {
                flow,
                identity: 0,
                length: header.packet_length,
                role: Role::Error,
            });
        }

        let bytes = frame.bytes::<READ_LENGTH>(payload)?;
        let (role, identity) = match header.protocol {
            TCP => read_tcp(bytes),
            UDP => read_quic(bytes),
            _ => return None,
        };
        is_whole(&header, header.header_length + READ_LENGTH).then_some(Self {
            flow: Flow {
                client: header.source,
                vip: header.destination,
                ports: u32::from_le_bytes(field::<0, _, _>(bytes)),
                is_ipv6: header.is_ipv6,
                is_udp: header.protocol == UDP,
            },
            identity,
            length: header.packet_length,
            role,
        })
    }
}

#[inline(always)]
fn read_tcp(header: &[u8; READ_LENGTH]) -> (Role, u64) {
    let role = match header[13] {
        flags if flags & SYN != 0 => Role::Opens,
        flags if flags & (FIN | RST) != 0 => Role::Closes,
        _ => Role::Continues,
    };
    let numbers = u64::from_be_bytes(field::<4, _, _>(header));
    (role, numbers.rotate_left(32))
}

/// Reads a UDP header and the QUIC packet behind it (RFC 8999). The fixed bit is not checked, since
/// peers may grease it (RFC 9287).
#[inline(always)]
fn read_quic(datagram: &[u8; READ_LENGTH]) -> (Role, u64) {
    let first = datagram[8];
    if first & LONG_HEADER == 0 {
        let id = u32::from_be_bytes(field::<9, _, _>(datagram));
        return (Role::Continues, id.into());
    }

    let version = u32::from_be_bytes(field::<9, _, _>(datagram));
    let is_handshake = matches!((version, first >> 4 & 3), (QUIC_V1, 2) | (QUIC_V2, 3));
    let role = if is_handshake {
        Role::Continues
    } else {
        Role::Opens
    };
    (role, u32::from_be_bytes(field::<14, _, _>(datagram)).into())
}

/// Whether what has been read lies within the packet, and within its excerpt.
#[inline(always)]
fn is_whole(header: &IpHeader, read: usize) -> bool {
    read <= usize::from(header.packet_length.min(EXCERPT))
}

/// The flow that an ICMP error quotes, and how far it has been read. A router hashes an error by
/// its own addresses, and so sends it to any node (RFC 7690).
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
    let is_ours = matches!(quoted.protocol, TCP | UDP)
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
        is_ipv6: header.is_ipv6,
        is_udp: quoted.protocol == UDP,
    };
    Some((flow, offset + ports.len()))
}
