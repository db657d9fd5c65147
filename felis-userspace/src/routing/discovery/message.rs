//! The few messages of neighbor discovery that felis sends and reads (RFC 4861, section 4). The
//! kernel fills in and checks their checksums.

use std::net::Ipv6Addr;

const ECHO_REQUEST: u8 = 128;
const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
const NEIGHBOR_SOLICITATION: u8 = 135;
const NEIGHBOR_ADVERTISEMENT: u8 = 136;

pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
pub const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);

/// A message that was received.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Message {
    RouterAdvertisement { is_gateway: bool },
    NeighborAdvertisement { target: Ipv6Addr, is_router: bool },
}

impl Message {
    /// Parses a message. `None` for any other type, and for one that is not valid (sections 6.1.2
    /// and 7.1.2).
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (message, mut options) = match bytes {
            [ROUTER_ADVERTISEMENT, 0, _, _, _, _, high, low, ..] => (
                Self::RouterAdvertisement {
                    is_gateway: [*high, *low] != [0, 0],
                },
                bytes.get(16..)?,
            ),
            [NEIGHBOR_ADVERTISEMENT, 0, _, _, flags, _, _, _, rest @ ..] => {
                let (target, options) = rest.split_first_chunk::<16>()?;
                (
                    Self::NeighborAdvertisement {
                        target: (*target).into(),
                        is_router: flags & 0x80 != 0,
                    },
                    options,
                )
            }
            _ => return None,
        };

        while !options.is_empty() {
            let length = options.get(1).filter(|length| **length > 0)?;
            options = options.get(8 * usize::from(*length)..)?;
        }
        Some(message)
    }
}

/// Our router advertisement. With a lifetime of zero and no prefix or parameter, it makes this node
/// nobody's gateway. FRR learns its unnumbered peers from nothing else.
pub fn router_advertisement(hardware_address: Option<[u8; 6]>) -> Vec<u8> {
    with_source(&[&[ROUTER_ADVERTISEMENT], &[0; 15]], hardware_address)
}

pub fn router_solicitation(hardware_address: Option<[u8; 6]>) -> Vec<u8> {
    with_source(&[&[ROUTER_SOLICITATION], &[0; 7]], hardware_address)
}

pub fn neighbor_solicitation(target: Ipv6Addr, hardware_address: Option<[u8; 6]>) -> Vec<u8> {
    with_source(
        &[&[NEIGHBOR_SOLICITATION], &[0; 7], &target.octets()],
        hardware_address,
    )
}

/// An echo request. To answer it, a router that does not advertise must show itself in the neighbor
/// table.
pub fn echo_request() -> Vec<u8> {
    with_source(&[&[ECHO_REQUEST], &[0; 7]], None)
}

/// An address's solicited-node multicast address (RFC 4291, section 2.7.1).
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | address.to_bits() & 0xff_ffff)
}

fn with_source(parts: &[&[u8]], hardware_address: Option<[u8; 6]>) -> Vec<u8> {
    let mut message = parts.concat();
    if let Some(address) = hardware_address {
        message.extend([1, 1]);
        message.extend(address);
    }
    message
}
