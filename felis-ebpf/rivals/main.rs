//! The programs that the benchmark sets beside felis, and its packet generator. None of this ships.
#![no_std]
#![no_main]
#![allow(unsafe_code, reason = "packets and map values are raw pointers, which the verifier checks")]

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    helpers::generated::bpf_redirect,
    macros::{map, xdp},
    maps::{Array, LpmTrie, PerCpuArray, lpm_trie::Key},
    programs::XdpContext,
};

#[map]
static TRIE: LpmTrie<[u8; 4], u32> = LpmTrie::with_max_entries(1024, 1);
#[map]
static COUNTERS: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1024, 0);
/// The interface to send on, the number of destinations, and the next one's position.
#[map]
static GENERATOR: Array<[u32; 3]> = Array::with_max_entries(1, 0);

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

/// Sends the frame to each address from 198.18.0.1 on, in an order that no cache can follow.
#[xdp]
pub fn generate(context: XdpContext) -> u32 {
    let (Some(header), Some(state)) = (header(&context), GENERATOR.get_ptr_mut(0)) else { return XDP_DROP };
    // SAFETY: `header` has checked the bounds, and one generator runs at a time.
    let (header, [interface, count, position]) = unsafe { (&mut *header, &mut *state) };
    *position = (*position + 40_503).checked_rem(*count).unwrap_or(0);
    let [a, b, c, d] = (0xc612_0001 + *position).to_be_bytes();
    (header[5], header[8], header[9]) = (0, u16::from_ne_bytes([a, b]), u16::from_ne_bytes([c, d]));
    let sum: u32 = header.iter().copied().map(u32::from).sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    header[5] = !((sum + (sum >> 16)) & 0xffff) as u16;
    // SAFETY: it takes no pointer.
    unsafe { bpf_redirect(*interface, 0) }.try_into().unwrap_or(XDP_DROP)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
