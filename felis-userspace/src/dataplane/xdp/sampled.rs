//! A packet that the filter has sampled.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use felis_ebpf::{
    ip::RawAddress,
    packet::{self, ETHER_IPV4, ETHER_IPV6},
    tap::{Sample, Verdict},
    transport::Transport,
};

use crate::config::{Name, ProtocolPorts};

#[derive(Clone)]
pub struct SampledPacket {
    /// When it was sampled, in nanoseconds on the monotonic clock.
    pub at: u64,
    /// This packet, and those that were skipped before it.
    pub stands_for: u64,
    pub vip: Name,
    pub interface: u32,
    pub verdict: Verdict,
    /// The length of the whole frame.
    pub length: u32,
    /// The frame's start, as the client sent it.
    pub frame: Vec<u8>,
}

/// What a frame's headers say.
pub struct Headers {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The protocol, with the destination port if there is one.
    pub service: ProtocolPorts,
    pub source_port: Option<u16>,
    pub transport: Transport,
}

impl SampledPacket {
    pub(super) fn of(sample: &Sample, vip: Name) -> Option<Self> {
        let mut frame = sample.bytes.get(..sample.captured as usize)?.to_vec();
        if sample.encap_length > 0 {
            let link = packet::end_of_link_header(&frame[..]);
            let inner = link + sample.encap_length as usize;
            let ether_type = if frame.get(inner)? >> 4 == 6 {
                ETHER_IPV6
            } else {
                ETHER_IPV4
            };
            frame.splice(link - 2..inner, ether_type.to_ne_bytes());
        }
        frame.truncate(sample.length as usize);
        Some(Self {
            at: sample.at,
            stands_for: sample.stands_for,
            vip,
            interface: sample.interface,
            verdict: *Verdict::ALL.get(sample.verdict as usize)?,
            length: sample.length,
            frame,
        })
    }
}

impl Headers {
    pub fn of(frame: &[u8]) -> Option<Self> {
        let transport = Transport::at(frame, packet::end_of_link_header(frame))?;
        let address = |RawAddress { front, back }| -> IpAddr {
            let bits = (u128::from(back) << 64 | u128::from(front)).swap_bytes();
            if transport.is_ipv6 {
                Ipv6Addr::from_bits(bits).into()
            } else {
                Ipv4Addr::from_bits((bits >> 96) as u32).into()
            }
        };
        let ports = if ProtocolPorts::has_ports(transport.protocol) {
            transport.ports()
        } else {
            None
        };
        Some(Self {
            source: address(transport.source),
            destination: address(transport.destination),
            service: match ports {
                Some([_, port]) => ProtocolPorts::port(transport.protocol, port),
                None => ProtocolPorts::whole(transport.protocol),
            },
            source_port: ports.map(|[port, _]| port),
            transport,
        })
    }
}
