//! The XDP program: counts each VIP's traffic, and drops it while the VIP is withdrawn.
//!
//! The daemon loads one of four builds of the `filter`. Only those for a node in a site have the
//! `relay`, which finds the node that holds a connection. Those called linear are given each
//! frame in one buffer: by kernels before 5.18, and for the relay in generic mode.
//!
//! The functions that are `extern "C"` are global to the verifier. It checks each once, whatever
//! its arguments, and not again for every path that leads there.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]
#![allow(
    clippy::needless_pass_by_value,
    reason = "aya fixes the signature of a program"
)]
#![allow(
    unsafe_code,
    reason = "packets and map values are raw pointers, which the verifier checks"
)]
#![allow(
    clippy::inline_always,
    reason = "a BPF call spills registers and hides packet bounds from the verifier"
)]

mod buffer;
mod checksum;
mod counters;
mod deferred;
mod filter;
mod filtering;
mod flows;
mod from_node;
mod gap_guard;
mod kernel;
mod log;
mod maps;
mod outcome;
mod relay;
mod relay_context;
mod rewrite;
mod sampling;
mod sources;
mod verdict;
mod whole_frame;

use aya_ebpf::{
    bindings::xdp_action::XDP_DROP,
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use felis_ebpf::counters::Inherited;

use crate::buffer::Buffer;

#[xdp(frags)]
pub fn felis_filter(context: XdpContext) -> u32 {
    filter::run::<false>(&context)
}

#[xdp]
pub fn felis_linear(context: XdpContext) -> u32 {
    filter::run::<false>(&context)
}

#[xdp(frags)]
pub fn felis_site(context: XdpContext) -> u32 {
    filter::run::<true>(&context)
}

#[xdp]
pub fn felis_site_linear(context: XdpContext) -> u32 {
    filter::run::<true>(&context)
}

/// Never attached: a successor runs it on a list of `Inherited`. It adds to counters that are in
/// use, which the daemon could only overwrite.
#[xdp]
pub fn felis_inherit(context: XdpContext) -> u32 {
    let list = Buffer::of(&context);
    for position in 0..Inherited::BATCH {
        let Some(inherited) = list.read(position * size_of::<Inherited>()) else {
            break;
        };
        counters::add_inherited(&inherited);
    }
    XDP_DROP
}

/// Stands in for the filter while a take-over attaches that in another mode.
#[classifier]
pub fn felis_gap_guard(context: TcContext) -> i32 {
    gap_guard::run(&context)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach an endless loop.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
