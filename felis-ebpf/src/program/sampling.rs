//! Handing the daemon some of the packets that are being watched.

use aya_ebpf::{
    bindings::{BPF_RB_NO_WAKEUP, xdp_md},
    helpers::generated::bpf_get_prandom_u32,
    programs::XdpContext,
};
use felis_ebpf::tap::{Lane, SNAP_LENGTH, Verdict};

use crate::{
    kernel::now,
    maps::{felis_lanes, felis_samples, root},
    whole_frame::{WholeFrame, is_multi_buffer},
};

/// Samples the packet if its slot is watched. `length` is that of the client's frame, without the
/// relay's `encap_length` bytes.
#[inline(always)]
pub fn offer(context: &XdpContext, slot: u32, verdict: Verdict, length: u64, encap_length: u16) {
    if root().tap.tick.is_set() {
        felis_sample(context.ctx, slot, verdict, length, encap_length.into());
    }
}

/// Returns whether it has taken a sample. The verifier insists on a result.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_sample(
    context: *mut xdp_md,
    slot: u32,
    verdict: Verdict,
    length: u64,
    encap_length: u32,
) -> u32 {
    sample(
        &XdpContext::new(context),
        slot,
        verdict,
        length,
        encap_length,
    )
    .is_some()
    .into()
}

#[inline(always)]
#[allow(
    clippy::cast_possible_truncation,
    reason = "lengths, and the index of an interface"
)]
fn sample(
    context: &XdpContext,
    slot: u32,
    verdict: Verdict,
    length: u64,
    encap_length: u32,
) -> Option<()> {
    let controls = &root().tap;
    if !controls.is_watched(slot) {
        return None;
    }
    // SAFETY: the lane is this CPU's own.
    let lane = unsafe { &mut *felis_lanes.get_ptr_mut(Lane::number(slot, verdict))? };
    // SAFETY: it takes nothing.
    let random = unsafe { bpf_get_prandom_u32() };
    if !lane.takes(controls.tick.get(), controls.quota.get(), random) {
        return None;
    }

    let mut entry = felis_samples.get(0)?.reserve(0)?;
    // SAFETY: the ring starts as zeros, and any bytes make a `Sample`.
    let sample = unsafe { entry.assume_init_mut() };
    sample.at = now();
    sample.stands_for = core::mem::take(&mut lane.seen);
    sample.slot = slot;
    sample.interface = context.ingress_ifindex() as u32;
    sample.verdict = verdict as u32;
    sample.length = length as u32;
    sample.encap_length = encap_length;

    sample.captured = capture(&WholeFrame::of(context), &mut sample.bytes) as u32;
    // The daemon polls, which spares the packet's CPU an interrupt.
    entry.submit(BPF_RB_NO_WAKEUP.into());
    Some(())
}

/// Copies the start of the frame, and returns how long that is.
#[inline(always)]
fn capture(frame: &WholeFrame, to: &mut [u8; SNAP_LENGTH]) -> usize {
    let length = frame.length().min(SNAP_LENGTH);
    if is_multi_buffer() {
        // SAFETY: there is room for `SNAP_LENGTH` bytes.
        let is_copied = length > 1 && unsafe { frame.copy(0, to.as_mut_ptr(), length) };
        return if is_copied { length } else { 0 };
    }
    for (offset, place) in to.iter_mut().enumerate() {
        let Some(byte) = frame.first.read(offset) else {
            break;
        };
        *place = byte;
    }
    length
}
