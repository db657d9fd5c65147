//! Cutting a client's packet into IP fragments, which the holder's kernel puts together again.

use felis_ebpf::ip::{Checksum, FRAGMENT, IPV6_LENGTH, IpHeader};

const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_HEADER_LENGTH: usize = 8;

/// The fragments of an IP packet, each at most `mtu` bytes long. `None` if it is malformed.
pub fn split(packet: &[u8], mtu: usize, id: u32) -> Option<Vec<Vec<u8>>> {
    let parsed = IpHeader::at(packet, 0)?;
    let (header_length, added) = if parsed.is_ipv6 {
        (IPV6_LENGTH, FRAGMENT_HEADER_LENGTH)
    } else {
        (parsed.header_length, 0)
    };
    let (header, payload) = packet.split_at_checked(header_length)?;
    let room = mtu.checked_sub(header_length + added + 8)? / 8 * 8 + 8;

    let mut fragments = Vec::new();
    for (offset, piece) in (0..).step_by(room).zip(payload.chunks(room)) {
        let is_last = offset + piece.len() == payload.len();
        let offset = u16::try_from(offset).ok()?;
        let header = if parsed.is_ipv6 {
            ipv6_header(header, piece.len(), offset, is_last, id)
        } else {
            ipv4_header(header, piece.len(), offset, is_last, id)
        };
        fragments.push([&header?, piece].concat());
    }
    Some(fragments)
}

/// RFC 791, section 3.2.
fn ipv4_header(
    original: &[u8],
    length: usize,
    offset: u16,
    is_last: bool,
    id: u32,
) -> Option<Vec<u8>> {
    let mut header = original.to_vec();
    let length = u16::try_from(header.len() + length).ok()?;
    let flags = if is_last { 0 } else { MORE_FRAGMENTS };
    header[2..4].copy_from_slice(&length.to_be_bytes());
    header[4..6].copy_from_slice(&id.to_be_bytes()[2..]);
    header[6..8].copy_from_slice(&(flags | (offset / 8)).to_be_bytes());
    header[10..12].fill(0);

    let words: Vec<_> = header
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u32::from_ne_bytes)
        .collect();
    let checksum = !Checksum::default().with(&words).folded();
    header[10..12].copy_from_slice(&checksum.to_ne_bytes());
    Some(header)
}

/// RFC 8200, section 4.5.
fn ipv6_header(
    original: &[u8],
    length: usize,
    offset: u16,
    is_last: bool,
    id: u32,
) -> Option<Vec<u8>> {
    let mut header = original.to_vec();
    let length = u16::try_from(FRAGMENT_HEADER_LENGTH + length).ok()?;
    header[4..6].copy_from_slice(&length.to_be_bytes());
    let protocol = std::mem::replace(&mut header[6], FRAGMENT);
    header.extend([protocol, 0]);
    header.extend((offset | u16::from(!is_last)).to_be_bytes());
    header.extend(id.to_be_bytes());
    Some(header)
}
