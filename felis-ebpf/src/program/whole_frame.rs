//! Reading a frame however the driver has cut it into buffers. mlx5 leaves the first one empty.

use aya_ebpf::{
    Global,
    helpers::generated::{bpf_xdp_get_buff_len, bpf_xdp_load_bytes},
    programs::XdpContext,
};
use felis_ebpf::{frame::Frame, packet::IpPacket};

use crate::{
    buffer::{Buffer, advanced},
    maps::{MAX_READ, felis_copy},
};

/// Whether the kernel has frames of several buffers, and the helpers for them, which came in Linux
/// 5.18. It is fixed at load time, so an older verifier never sees the calls.
#[unsafe(no_mangle)]
static FELIS_MULTI_BUFFER: Global<u8> = Global::new(0);

/// How much of a frame the relay changes in place: two VLAN tags, its own headers, an excerpt,
/// and a fragment's IP header.
const REWRITTEN_LENGTH: usize = 256;

#[inline(always)]
pub fn is_multi_buffer() -> bool {
    FELIS_MULTI_BUFFER.load() != 0
}

pub struct WholeFrame<'a> {
    context: &'a XdpContext,
    pub first: Buffer,
}

impl<'a> WholeFrame<'a> {
    #[inline(always)]
    pub fn of(context: &'a XdpContext) -> Self {
        Self {
            context,
            first: Buffer::of(context),
        }
    }

    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "BPF has 64 bits")]
    pub fn length(&self) -> usize {
        if is_multi_buffer() {
            // SAFETY: the helper only reads the context that the kernel gave us.
            unsafe { bpf_xdp_get_buff_len(self.context.ctx) as usize }
        } else {
            self.first.length()
        }
    }

    /// The same, without asking the kernel where the packet shows that there is only one buffer:
    /// it ends with the first, or that is too short for a driver to have filled it.
    #[inline(always)]
    pub fn length_of(&self, packet: &impl IpPacket) -> usize {
        let (first, claimed) = (self.first.length(), packet.claimed_length());
        if first == claimed || first > claimed && first <= 1024 {
            first
        } else {
            self.length()
        }
    }

    /// Whether the headers reach beyond the first buffer. Only that one can grow or shrink, so
    /// such a frame cannot be relayed.
    #[inline(always)]
    pub fn has_split_headers(&self) -> bool {
        self.first.length() < REWRITTEN_LENGTH && self.first.length() < self.length()
    }

    /// Copies bytes from `offset` to `to`, which must have room for them. Needs `is_multi_buffer`.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "they lie within a frame")]
    pub unsafe fn copy(&self, offset: usize, to: *mut u8, length: usize) -> bool {
        // SAFETY: the kernel checks the source, and the caller the destination.
        unsafe {
            bpf_xdp_load_bytes(self.context.ctx, offset as u32, to.cast(), length as u32) == 0
        }
    }
}

impl Frame for WholeFrame<'_> {
    #[inline(always)]
    fn bytes<const N: usize>(&self, offset: usize) -> Option<&[u8; N]> {
        const { assert!(N <= MAX_READ) };
        if let Some(bytes) = self.first.bytes(offset) {
            return Some(bytes);
        } else if !is_multi_buffer() {
            return None;
        }
        // Each byte goes to its own offset in the copy, so no read changes an earlier one's bytes.
        let place = advanced(felis_copy.get_ptr_mut(0)? as usize, offset) as *mut [u8; N];
        // SAFETY: the copy is this CPU's own, and has room at any offset.
        unsafe { self.copy(offset, place.cast(), N).then(|| &*place) }
    }
}
