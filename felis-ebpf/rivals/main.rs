//! The programs that the benchmark sets beside felis. None of this ships.
#![no_std]
#![no_main]
#![allow(clippy::needless_pass_by_value, reason = "aya fixes the signature of a program")]
#![allow(unsafe_code, reason = "packets and map values are raw pointers, which the verifier checks")]

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    macros::{map, xdp},
    maps::{LpmTrie, PerCpuArray, lpm_trie::Key},
    programs::XdpContext,
};

#[map]
static TRIE: LpmTrie<[u8; 4], u32> = LpmTrie::with_max_entries(1024, 1);
#[map]
static COUNTERS: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1024, 0);

/// An IPv4 header after an Ethernet one.
fn header(context: &XdpContext) -> Option<*mut [u16; 10]> {
    (context.data() + 34 <= context.data_end()).then(|| (context.data() + 14) as *mut [u16; 10])
}

#[xdp]
pub fn empty(_: XdpContext) -> u32 {
    XDP_DROP
}

/// The usual way to filter by prefix, with the counters that felis keeps.
#[xdp]
pub fn trie(context: XdpContext) -> u32 {
    let lookup = || {
        // SAFETY: `header` has checked the bounds, and the counters are this CPU's own.
        unsafe {
            let slot = TRIE.get(Key::new(32, *header(&context)?.byte_add(16).cast::<[u8; 4]>()))?;
            let [packets, bytes] = &mut *COUNTERS.get_ptr_mut(*slot)?;
            *packets += 1;
            *bytes += (context.data_end() - context.data()) as u64;
        }
        Some(XDP_DROP)
    };
    lookup().unwrap_or(XDP_PASS)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
