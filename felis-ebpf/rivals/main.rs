//! The programs that the benchmark sets beside felis. None of this ships.
#![no_std]
#![no_main]
#![allow(
    clippy::needless_pass_by_value,
    reason = "aya fixes the signature of a program"
)]
#![allow(
    unsafe_code,
    reason = "packets and map values are raw pointers, which the verifier checks"
)]

use aya_ebpf::{
    bindings::{
        BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN,
        xdp_action::{XDP_DROP, XDP_PASS, XDP_TX},
    },
    helpers::{
        bpf_redirect,
        generated::{bpf_sk_release, bpf_skc_lookup_tcp},
    },
    macros::{map, xdp},
    maps::{Array, LpmTrie, PerCpuArray, lpm_trie::Key},
    programs::XdpContext,
};

#[map]
static TRIE: LpmTrie<[u8; 4], u32> = LpmTrie::with_max_entries(1024, 1);
#[map]
static TRIE6: LpmTrie<[u8; 16], u32> = LpmTrie::with_max_entries(1024, 1);
/// Counters as large as felis's: passed and dropped, packets and bytes.
#[map]
static COUNTERS: PerCpuArray<[u64; 4]> = PerCpuArray::with_max_entries(65_536, 0);
/// An interface's number.
#[map]
static RELAY_TO: Array<u32> = Array::with_max_entries(1, 0);

const IPV4_DESTINATION: usize = 30;
const IPV6_DESTINATION: usize = 38;

/// The frame's bytes at a fixed offset. Any bytes must make a `T`.
fn at<'a, T>(context: &XdpContext, offset: usize) -> Option<&'a mut T> {
    let start = context.data() + offset;
    // SAFETY: they lie inside the frame.
    (start + size_of::<T>() <= context.data_end()).then(|| unsafe { &mut *(start as *mut T) })
}

/// Drops a packet whose address `slot_of` gives a slot, with the counters that felis keeps.
fn drop_counted<const N: usize>(
    context: &XdpContext,
    offset: usize,
    slot_of: impl Fn([u8; N]) -> Option<u32>,
) -> Option<u32> {
    let length = context.data_end() - context.data();
    let destination = *at(context, offset)?;
    // SAFETY: the counters are this CPU's own.
    let [.., packets, bytes] = unsafe { &mut *COUNTERS.get_ptr_mut(slot_of(destination)?)? };
    *packets += 1;
    *bytes += length as u64;
    Some(XDP_DROP)
}

#[xdp]
pub fn empty(_: XdpContext) -> u32 {
    XDP_DROP
}

#[xdp]
pub fn pass(_: XdpContext) -> u32 {
    XDP_PASS
}

#[xdp]
pub fn bounce(_: XdpContext) -> u32 {
    XDP_TX
}

/// The least that keeping connections can cost. It passes an IPv4 segment of a connection that the
/// host holds, and sends any other back.
#[xdp]
pub fn socket(context: XdpContext) -> u32 {
    // Both addresses and both ports, as the kernel wants them.
    let Some(&mut mut tuple) = at::<[u32; 3]>(&context, 26) else {
        return XDP_DROP;
    };
    let namespace = i64::from(BPF_F_CURRENT_NETNS).cast_unsigned();
    // SAFETY: the kernel reads the tuple, and gives a reference that ends here.
    unsafe {
        let tuple = (&raw mut tuple).cast();
        let socket = bpf_skc_lookup_tcp(context.ctx.cast(), tuple, 12, namespace, 0);
        if socket.is_null() {
            return XDP_TX;
        }
        let state = (*socket).state;
        bpf_sk_release(socket.cast());
        if state == BPF_TCP_LISTEN {
            XDP_TX
        } else {
            XDP_PASS
        }
    }
}

/// The least that counting by VIP can cost: no lookup, for the address's last bits are the slot.
#[xdp]
pub fn counter(context: XdpContext) -> u32 {
    drop_counted::<4>(&context, IPV4_DESTINATION, |[.., high, low]| {
        Some(u16::from_be_bytes([high, low]).into())
    })
    .unwrap_or(XDP_PASS)
}

/// The usual way to filter by prefix.
#[xdp]
pub fn trie(context: XdpContext) -> u32 {
    drop_counted(&context, IPV4_DESTINATION, |destination| {
        TRIE.get(Key::new(32, destination)).copied()
    })
    .unwrap_or(XDP_PASS)
}

#[xdp]
pub fn trie6(context: XdpContext) -> u32 {
    drop_counted(&context, IPV6_DESTINATION, |destination| {
        TRIE6.get(Key::new(128, destination)).copied()
    })
    .unwrap_or(XDP_PASS)
}

/// Changes the start of a frame, and sends it on as an XDP frame.
fn send_on<T>(context: &XdpContext, change: impl FnOnce(&mut T)) -> u32 {
    let (Some(interface), Some(start)) = (RELAY_TO.get(0), at(context, 0)) else {
        return XDP_DROP;
    };
    change(start);
    // SAFETY: the helper takes no pointer.
    u32::try_from(unsafe { bpf_redirect(*interface, 0) }).unwrap_or(XDP_DROP)
}

/// Makes the first two bytes of a UDP packet's payload the last two of its IPv4 destination, which
/// must have been zero.
#[xdp]
pub fn relay(context: XdpContext) -> u32 {
    send_on(&context, |words: &mut [u16; 22]| {
        let [.., checksum, _, _, _, host, _, _, _, _, payload] = words;
        // RFC 1624, section 3.
        let (sum, carried) = (!*checksum).overflowing_add(*payload);
        *checksum = !(sum + u16::from(carried));
        *host = *payload;
    })
}

/// Makes the first four bytes of the payload the fifth to eighth of its IPv6 source.
#[xdp]
pub fn spoof(context: XdpContext) -> u32 {
    send_on(&context, |words: &mut [u16; 33]| {
        words[13] = words[31];
        words[14] = words[32];
    })
}

/// Calls an IPv4 packet TCP. With a payload of zeros, it is then a segment with no flags.
#[xdp]
pub fn segment(context: XdpContext) -> u32 {
    send_on(&context, |bytes: &mut [u8; 24]| bytes[23] = 6)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
