//! What the filter cannot do by itself, and leaves to the daemon.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::BPF_RB_AVAIL_DATA,
    helpers::generated::{bpf_ringbuf_output, bpf_ringbuf_query},
    programs::XdpContext,
};
use felis_ebpf::{search::Search, site::SEARCH_RING_BYTES};

use crate::{
    buffer::advanced,
    checksum::MAX_RELAYED_LENGTH,
    maps::{felis_copy, felis_oversize, felis_searches},
    whole_frame::{WholeFrame, is_multi_buffer},
};

/// Has the daemon ask the other nodes, for many connections in one packet.
#[inline(always)]
pub fn defer_search(search: &Search) {
    let Some(ring) = felis_searches.get(0) else {
        return;
    };
    // SAFETY: it only reads the ring.
    let used = unsafe { bpf_ringbuf_query(address_of(ring), BPF_RB_AVAIL_DATA.into()) };
    // Even a write that fails takes a lock, for which every CPU of a flood would wait.
    if used < u64::from(SEARCH_RING_BYTES / 2) {
        ring.output(search, 0).ok();
    }
}

/// Has the daemon deliver the packet at `offset` in fragments, since XDP cannot make two frames of
/// one. Returns `None` if the ring is full, or the kernel cannot copy the packet.
#[inline(always)]
pub fn defer_delivery(context: &XdpContext, offset: usize, length: usize, node: u64) -> Option<()> {
    const NUMBER: usize = size_of::<u64>();
    if !is_multi_buffer() || !(1..=MAX_RELAYED_LENGTH).contains(&length) {
        return None;
    }
    // The same length, in a form in which older verifiers see that it is not zero.
    let length = advanced(1, length - 1);
    let ring = felis_oversize.get(0)?;
    let record = felis_copy.get_ptr_mut(0)?.cast::<u8>();
    // SAFETY: the copy is this CPU's own, and has room for the longest packet and the number.
    let is_sent = unsafe {
        record.cast::<u64>().write_unaligned(node);
        WholeFrame::of(context).copy(offset, record.add(NUMBER), length)
            && bpf_ringbuf_output(address_of(ring), record.cast(), (NUMBER + length) as u64, 0) == 0
    };
    is_sent.then_some(())
}

#[inline(always)]
fn address_of<T>(map: &T) -> *mut c_void {
    core::ptr::from_ref(map).cast_mut().cast()
}
