//! Version 1 of the packets between the nodes' daemons, without their signatures.

use std::net::IpAddr;

use felis_ebpf::{encap::VERSION, flow_table::FlowKey};
use ipnet::IpNet;

const QUESTION: u8 = 16;
const ANSWER: u8 = 17;
const LOOKUP: u8 = 18;
const LOOKUP_ANSWER: u8 = 19;
const REQUEST: u8 = 20;
const REPLY: u8 = 21;

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// Asks which of these prefixes the receiver serves. With none, it is a greeting.
    Question {
        nonce: u64,
        prefixes: Vec<IpNet>,
    },
    Answer {
        nonce: u64,
        served: ServedPrefixes,
    },
    /// Asks under which of these keys the receiver may hold a connection.
    Lookup {
        nonce: u64,
        keys: Vec<FlowKey>,
    },
    /// A bit for each key, from the lowest.
    LookupAnswer {
        nonce: u64,
        known: u128,
    },
    /// Asks for the reply to a request, from the chunk with the number `first`.
    Request {
        nonce: u64,
        /// The nonce of the receiver's latest greeting, which shows that this is no replay.
        greeting: u64,
        first: u16,
        /// Which of the request's `parts` the body is.
        part: u8,
        parts: u8,
        body: Vec<u8>,
    },
    /// One of the `count` chunks of a reply.
    Reply {
        nonce: u64,
        number: u16,
        count: u16,
        chunk: Vec<u8>,
    },
}

/// What a node has for the prefixes of a question: a bit for each, from the lowest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ServedPrefixes {
    /// A healthy route that is not drained.
    pub healthy: u64,
    /// A route of any priority. Only 0.2.0 leaves it out.
    pub routed: Option<u64>,
}

impl ServedPrefixes {
    pub const NONE: Self = Self {
        healthy: 0,
        routed: Some(0),
    };
}

impl Message {
    pub const MAX_PREFIXES: usize = 64;
    pub const MAX_KEYS: usize = 128;
    /// The longest part of a request or chunk of a reply, with which a packet fits IPv6's least MTU.
    pub const MAX_BODY: usize = 1100;

    /// Whether a packet is a `Message`, rather than something for the filter.
    pub(super) fn is_in(packet: &[u8]) -> bool {
        matches!(packet, [VERSION, QUESTION..=u8::MAX, ..])
    }

    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Question { nonce, prefixes } => {
                let mut bytes = [&[VERSION, QUESTION][..], &nonce.to_le_bytes()].concat();
                for prefix in prefixes {
                    bytes.push(if prefix.addr().is_ipv4() { 4 } else { 6 });
                    bytes.push(prefix.prefix_len());
                    bytes.extend(octets(prefix.addr()));
                }
                bytes
            }
            Self::Answer { nonce, served } => {
                let words = [*nonce, served.healthy].into_iter().chain(served.routed);
                [VERSION, ANSWER]
                    .into_iter()
                    .chain(words.flat_map(u64::to_le_bytes))
                    .collect()
            }
            Self::Lookup { nonce, keys } => {
                let mut bytes = [&[VERSION, LOOKUP][..], &nonce.to_le_bytes()].concat();
                for key in keys {
                    bytes.extend_from_slice(&key.0.to_le_bytes());
                }
                bytes
            }
            Self::LookupAnswer { nonce, known } => [
                &[VERSION, LOOKUP_ANSWER][..],
                &nonce.to_le_bytes(),
                &known.to_le_bytes(),
            ]
            .concat(),
            Self::Request {
                nonce,
                greeting,
                first,
                part,
                parts,
                body,
            } => [
                &[VERSION, REQUEST][..],
                &nonce.to_le_bytes(),
                &greeting.to_le_bytes(),
                &first.to_le_bytes(),
                &[*part, *parts],
                body,
            ]
            .concat(),
            Self::Reply {
                nonce,
                number,
                count,
                chunk,
            } => [
                &[VERSION, REPLY][..],
                &nonce.to_le_bytes(),
                &number.to_le_bytes(),
                &count.to_le_bytes(),
                chunk,
            ]
            .concat(),
        }
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let head = take(&mut bytes)?;
        let nonce = u64::from_le_bytes(take(&mut bytes)?);
        match head {
            [VERSION, QUESTION] => {
                let mut prefixes = Vec::new();
                while !bytes.is_empty() && prefixes.len() < Self::MAX_PREFIXES {
                    prefixes.push(take_prefix(&mut bytes)?);
                }
                bytes
                    .is_empty()
                    .then_some(Self::Question { nonce, prefixes })
            }
            [VERSION, ANSWER] => {
                let healthy = u64::from_le_bytes(take(&mut bytes)?);
                let routed = take(&mut bytes).map(u64::from_le_bytes);
                Some(Self::Answer {
                    nonce,
                    served: ServedPrefixes { healthy, routed },
                })
            }
            [VERSION, LOOKUP] => {
                let (keys, rest) = bytes.as_chunks();
                let keys: Vec<_> = keys
                    .iter()
                    .map(|key| FlowKey(u64::from_le_bytes(*key)))
                    .collect();
                (rest.is_empty() && keys.len() <= Self::MAX_KEYS)
                    .then_some(Self::Lookup { nonce, keys })
            }
            [VERSION, LOOKUP_ANSWER] => Some(Self::LookupAnswer {
                nonce,
                known: u128::from_le_bytes(take(&mut bytes)?),
            }),
            [VERSION, REQUEST] => Some(Self::Request {
                nonce,
                greeting: u64::from_le_bytes(take(&mut bytes)?),
                first: u16::from_le_bytes(take(&mut bytes)?),
                part: u8::from_le_bytes(take(&mut bytes)?),
                parts: u8::from_le_bytes(take(&mut bytes)?),
                body: bytes.into(),
            }),
            [VERSION, REPLY] => Some(Self::Reply {
                nonce,
                number: u16::from_le_bytes(take(&mut bytes)?),
                count: u16::from_le_bytes(take(&mut bytes)?),
                chunk: bytes.into(),
            }),
            _ => None,
        }
    }
}

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_prefix(bytes: &mut &[u8]) -> Option<IpNet> {
    let [family, length] = take(bytes)?;
    let address = match family {
        4 => IpAddr::from(take::<4>(bytes)?),
        6 => IpAddr::from(take::<16>(bytes)?),
        _ => return None,
    };
    IpNet::new(address, length).ok()
}
