//! The maps of counters, and counting in them.

#![allow(
    non_upper_case_globals,
    reason = "the kernel names a map after its static"
)]

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    btf_maps::{ArrayOfMaps, PerCpuArray},
    macros::btf_map,
};
use felis_ebpf::{
    counters::{Counter, Group, Inherited},
    maps::{Counters, SLOTS},
    sources::{COUNTER_PAGES, COUNTERS_PER_PAGE},
};

use crate::maps::SIZED_AT_LOAD;

const FILTERED_PAGE: u32 = Group::Filtered.slots_per_page();

#[btf_map]
pub static felis_counters: PerCpuArray<Counters, SIZED_AT_LOAD> = PerCpuArray::new();
#[btf_map]
static felis_relayed: PerCpuArray<[u64; Group::Relayed.width()], SIZED_AT_LOAD> =
    PerCpuArray::new();
#[btf_map]
static felis_filtered: ArrayOfMaps<
    PerCpuArray<[u64; Group::Filtered.width()], { FILTERED_PAGE as usize }>,
    { (SLOTS / FILTERED_PAGE) as usize },
> = ArrayOfMaps::new();
/// The packets that each block has dropped, by its number.
#[btf_map]
static felis_blocked: ArrayOfMaps<PerCpuArray<[u64; COUNTERS_PER_PAGE], 1>, COUNTER_PAGES> =
    ArrayOfMaps::new();

/// This CPU's counters of a group. `None` if the slot has none.
#[inline(always)]
fn counters(group: Group, slot: u32) -> Option<&'static mut [u64]> {
    let first: *mut u64 = match group {
        Group::Traffic => felis_counters.get_ptr_mut(slot)?.cast(),
        Group::Relayed => felis_relayed.get_ptr_mut(slot)?.cast(),
        Group::Filtered => felis_filtered
            .get_value_ptr_mut(slot / FILTERED_PAGE, &(slot % FILTERED_PAGE))?
            .cast(),
    };
    // SAFETY: the value has that width and is this CPU's own, and a CPU runs one XDP program at a
    // time.
    Some(unsafe { core::slice::from_raw_parts_mut(first, group.width()) })
}

#[inline(always)]
pub fn increment(slot: u32, counter: Counter) {
    if let Some(counters) = counters(counter.group(), slot) {
        counters[counter.index()] += 1;
    }
}

/// Counts a packet and its bytes. The two counters must be of one group.
#[inline(always)]
pub fn count_with_bytes(slot: u32, packets: Counter, bytes: Counter, length: u64) {
    if let Some(counters) = counters(bytes.group(), slot) {
        counters[bytes.index()] += length;
        if let Some(count) = counters.get_mut(packets.index()) {
            *count += 1;
        }
    }
}

#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "there are few pages")]
pub fn count_blocked(number: u32) {
    let number = number as usize;
    if let Some(page) = felis_blocked.get_value_ptr_mut((number / COUNTERS_PER_PAGE) as u32, &0) {
        // SAFETY: as in `counters`.
        unsafe { (*page)[number % COUNTERS_PER_PAGE] += 1 };
    }
}

/// Counts a packet as passed or dropped, and returns that action.
#[inline(always)]
pub fn count(slot: u32, dropped: bool, length: u64) -> Option<u32> {
    // SAFETY: as in `counters`.
    let counters = unsafe { &mut *felis_counters.get_ptr_mut(slot)? };
    if dropped {
        counters.dropped_packets += 1;
        counters.dropped_bytes += length;
        Some(XDP_DROP)
    } else {
        counters.passed_packets += 1;
        counters.passed_bytes += length;
        Some(XDP_PASS)
    }
}

#[inline(always)]
pub fn add_inherited(inherited: &Inherited) -> Option<()> {
    let slot = inherited.slot.try_into().ok()?;
    for &group in Group::ALL {
        if inherited.group == group as u64 {
            for (counter, count) in counters(group, slot)?.iter_mut().zip(inherited.counts) {
                *counter += count;
            }
        }
    }
    Some(())
}
