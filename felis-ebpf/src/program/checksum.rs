//! Verifying a relayed packet's checksum. A card may have marked the frame as good by its outer UDP
//! header, as i40e and ice do, and the stack would then take the packet inside on trust.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    frame::Frame,
    ip::{Checksum, ICMP, IpHeader, TCP, UDP},
};

use crate::{buffer::Buffer, maps::MAX_READ, whole_frame::WholeFrame};

pub const MAX_RELAYED_LENGTH: usize = 9216;
const MAX_READS: usize = MAX_RELAYED_LENGTH / MAX_READ;
const TCP_CHECKSUM: usize = 16;
const UDP_CHECKSUM: usize = 6;

/// Whether the TCP, UDP or ICMP checksum of the packet at `offset` holds. The result is a number, since
/// the verifier insists on one.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_is_intact(context: *mut xdp_md, offset: usize) -> u32 {
    is_intact(&XdpContext::new(context), offset)
        .unwrap_or(false)
        .into()
}

#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "an IP packet's length")]
fn is_intact(context: &XdpContext, offset: usize) -> Option<bool> {
    let frame = Buffer::of(context);
    let header = IpHeader::at(&frame, offset)?;
    let start = offset + header.header_length;
    let length = usize::from(header.packet_length).checked_sub(header.header_length)?;

    let mut sum = Checksum::default();
    if header.protocol != ICMP {
        let rest = [(length as u32).to_be(), u32::from(header.protocol).to_be()];
        sum = sum
            .with(&header.source.words())
            .with(&header.destination.words())
            .with(&rest);
    }
    // A sender on this very machine leaves the pseudo-header's sum there, for a card to finish.
    let is_unfinished = match header.protocol {
        TCP => frame.read::<u16>(start + TCP_CHECKSUM)? == sum.folded(),
        // Zero stands for no checksum.
        UDP => [0, sum.folded()].contains(&frame.read(start + UDP_CHECKSUM)?),
        _ => false,
    };
    if is_unfinished {
        return Some(true);
    }

    for done in (0..MAX_READS).map(|read| read * MAX_READ) {
        if done >= length {
            break;
        }
        sum.0 += felis_sum(context.ctx, start + done, length - done);
    }
    Some(sum.folded() == u16::MAX)
}

/// The sum of up to `MAX_READ` of the `length` bytes at `offset`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_sum(context: *mut xdp_md, offset: usize, length: usize) -> u64 {
    let context = &XdpContext::new(context);
    let frame = &WholeFrame::of(context);
    if length >= MAX_READ {
        return sum_of::<MAX_READ>(frame, offset);
    }
    // One read for each bit of the length. A verifier before Linux 6.8 finds no end to a loop here.
    part::<32>(frame, offset, length)
        + part::<16>(frame, offset, length)
        + part::<8>(frame, offset, length)
        + part::<4>(frame, offset, length)
        + part::<2>(frame, offset, length)
        + part::<1>(frame, offset, length)
}

/// The sum of the `N` bytes that follow the larger parts, if `length` has that bit.
#[inline(always)]
fn part<const N: usize>(frame: &WholeFrame, offset: usize, length: usize) -> u64 {
    if length & N == 0 {
        return 0;
    }
    sum_of::<N>(frame, offset + (length & !(2 * N - 1)))
}

#[inline(always)]
fn sum_of<const N: usize>(frame: &WholeFrame, offset: usize) -> u64 {
    let Some(bytes) = frame.bytes::<N>(offset) else {
        return 0;
    };
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let mut sum = u64::from(u32::from_le_bytes(last));
    for word in words {
        sum += u64::from(u32::from_le_bytes(*word));
    }
    sum
}
