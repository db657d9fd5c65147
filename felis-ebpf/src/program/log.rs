//! The program's debug lines, which the daemon puts into words.

use aya_ebpf::{Global, bindings::BPF_RB_NO_WAKEUP};
use felis_ebpf::maps::LoggedDrop;

use crate::{counters::felis_counters, maps::felis_log};

/// Whether to log. It is fixed at load time, so the verifier deletes the code when it is off.
#[unsafe(no_mangle)]
static FELIS_DEBUG: Global<u8> = Global::new(0);

#[inline(always)]
pub fn dropped(slot: u32) {
    if FELIS_DEBUG.load() != 0
        && let Some(counters) = felis_counters.get(slot)
    {
        // Powers of two only, or a flood of packets would be a flood of lines.
        let number = counters.dropped_packets + 1;
        if number.is_power_of_two() {
            let line = LoggedDrop {
                slot: slot.into(),
                number,
            };
            felis_log.output(line, BPF_RB_NO_WAKEUP.into()).ok();
        }
    }
}
