//! The maps. The daemon sets the real number of entries when it loads the program.

#![allow(
    non_upper_case_globals,
    reason = "the kernel names a map after its static"
)]

use core::ops::BitXor;

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    btf_maps::{Array, ArrayOfMaps, HashMap, PerCpuArray, RingBuf},
    macros::btf_map,
};
use felis_ebpf::{
    client_packet::ClientPacket,
    encap::EncapHeader,
    flow_table,
    ip::RawAddress,
    maps::{Flags, HOLE, LoggedDrop, QuicPorts, Root, Target, Vip},
    rate::{BUCKETS, Bucket},
    search::Search,
    site::{OVERSIZE_RING_BYTES, SEARCH_RING_BYTES},
    sources,
    table::{Entries, Entry, Ipv4, Ipv6},
    tap::{LANES, Lane, RING_BYTES, Sample, Verdict},
    vip_filter::{MAX_VIP_FILTERS, VipFilter},
};

use crate::buffer::MAX_OFFSET;

pub const SIZED_AT_LOAD: usize = 1;

/// The flag for an array that the daemon can map. Such an array also starts on a page, so its
/// entries line up with cache lines.
const MAPPABLE: usize = BPF_F_MMAPABLE as usize;

#[btf_map]
pub static felis_ipv4: Array<Entry<Ipv4>, SIZED_AT_LOAD, MAPPABLE> = Array::new();
#[btf_map]
pub static felis_ipv6: Array<Entry<Ipv6>, SIZED_AT_LOAD, MAPPABLE> = Array::new();

#[btf_map]
static felis_vips: HashMap<u32, Vip, SIZED_AT_LOAD, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

/// A write to a map of maps returns only when every running program has finished. The daemon stores
/// the token in the barrier to learn that no packet still reads the old bank.
#[btf_map]
static felis_barrier: ArrayOfMaps<Array<u32, 1>, 1> = ArrayOfMaps::new();
#[btf_map]
static felis_token: Array<u32, 1> = Array::new();

/// The value of a map that the daemon makes when it is first needed, and without BTF. Linux 6.1
/// takes such a map only where the value that was declared is no struct.
pub type InnerValue<T> = [T; 1];

#[btf_map]
static felis_filters: ArrayOfMaps<
    Array<InnerValue<VipFilter>, { 2 * MAX_VIP_FILTERS as usize }>,
    1,
> = ArrayOfMaps::new();
#[btf_map]
pub static felis_debts: ArrayOfMaps<Array<InnerValue<Bucket>, { BUCKETS as usize }, MAPPABLE>, 1> =
    ArrayOfMaps::new();
#[btf_map]
pub static felis_sources: ArrayOfMaps<
    Array<sources::Page, 1, MAPPABLE>,
    { (sources::TABLES * sources::MAX_PAGES) as usize },
> = ArrayOfMaps::new();

#[btf_map]
pub static felis_samples: ArrayOfMaps<RingBuf<Sample, { RING_BYTES as usize }>, 1> =
    ArrayOfMaps::new();

/// Its size is a whole number of pages, also where those have 64 KiB.
#[btf_map]
pub static felis_log: RingBuf<LoggedDrop, { 1 << 16 }> = RingBuf::new();

#[btf_map]
pub static felis_lanes: PerCpuArray<Lane, { LANES as usize }> = PerCpuArray::new();

/// Each node's number.
#[btf_map]
pub static felis_nodes: HashMap<RawAddress, u64, SIZED_AT_LOAD> = HashMap::new();
#[btf_map]
pub static felis_flows: ArrayOfMaps<
    Array<InnerValue<flow_table::Bucket>, { flow_table::PAGE_BUCKETS as usize }, MAPPABLE>,
    { flow_table::PAGES as usize },
> = ArrayOfMaps::new();
#[btf_map]
pub static felis_quic_ports: Array<QuicPorts, SIZED_AT_LOAD> = Array::new();

/// The searches that are left to the daemon.
#[btf_map]
pub static felis_searches: ArrayOfMaps<RingBuf<Search, { SEARCH_RING_BYTES as usize }>, 1> =
    ArrayOfMaps::new();
/// The packets that the daemon is to deliver in fragments, each behind its holder's number.
#[btf_map]
pub static felis_oversize: ArrayOfMaps<RingBuf<u8, { OVERSIZE_RING_BYTES as usize }>, 1> =
    ArrayOfMaps::new();

/// What the relay has found out about the packet in hand. The verifier follows values on the stack
/// and not those in a map, and would check the relay anew for each way of parsing a packet.
#[btf_map]
static felis_scratch: PerCpuArray<Scratch, 1> = PerCpuArray::new();

/// What has been read from the later buffers of the frame in hand.
#[btf_map]
pub static felis_copy: PerCpuArray<[u8; MAX_OFFSET + 1 + MAX_READ], 1> = PerCpuArray::new();
/// The most bytes that can be read there at once.
pub const MAX_READ: usize = 64;

/// The root map's value. It takes one instruction, so calling this again is cheaper than keeping a
/// register.
#[inline(always)]
pub fn root() -> &'static Root {
    let root: *const Root;
    // SAFETY: the verifier refuses the program unless the daemon has linked it to a root.
    unsafe {
        core::arch::asm!(
            "{} = {} ll",
            out(reg) root,
            const Root::PLACEHOLDER,
            options(nomem, nostack),
        );
        &*root
    }
}

/// The same number, whose value the verifier no longer knows. It then checks the code that follows
/// once, and not once for each value.
#[inline(always)]
pub fn hidden<T: BitXor<Output = T> + From<u16>>(number: T) -> T {
    number ^ root().zero.into()
}

/// A slot's flags, or `None` for a hole.
#[inline(always)]
pub fn flags_of(slot: u32) -> Option<Flags> {
    let mut index = slot as usize;
    // SAFETY: it does nothing. Without it the compiler checks the number that the slot was made
    // from, and the verifier sees no limit on the slot itself.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) index, options(nomem, nostack)) };
    root().flags.get(index).copied()
}

/// The target's `VipFilter`, if it has one.
#[inline(always)]
pub fn filter_of(target: Target) -> Option<&'static VipFilter> {
    let [filter] = felis_filters.get_value(0, &target.filter()?)?;
    Some(filter)
}

/// The target of the prefix that covers an address, or a hole's.
#[inline(never)]
pub fn target_of(address: &RawAddress, is_ipv6: bool) -> Target {
    let bank = root().bank();
    let target = if is_ipv6 {
        let address = Ipv6 {
            high: address.front.to_be(),
            low: address.back.to_be(),
        };
        bank.ipv6.lookup(&Table(&felis_ipv6), address)
    } else {
        let address = Ipv4(address.words()[0].to_be());
        bank.ipv4.lookup(&Table(&felis_ipv4), address)
    };
    Target(target.unwrap_or(HOLE))
}

pub struct Scratch {
    pub link_length: u8,
    pub packet: ClientPacket,
    pub search: Search,
    pub slot: u32,
    /// For a packet from another node: its VIP's target.
    pub target: Target,
    /// The hop count for the next time that the packet is sent.
    pub hops: u8,
    /// Whether only the packet's excerpt is left, because it was too big to encapsulate.
    pub is_trimmed: bool,
    /// The number of the node that sent the packet, if one did.
    pub sender: u64,
    /// Whether that node is on this link, so that the frame's source address is no router's.
    pub is_sender_on_link: bool,
    /// What becomes of a packet that ends here.
    pub verdict: Verdict,
    /// How many bytes lie between the link's header and the packet that the stack is to get.
    pub wrapping: u16,
    pub encap_header: EncapHeader,
    pub outer_length: u16,
    pub request: EncapRequest,
}

/// A packet to encapsulate for another node. Its payload is in place, with headroom before it.
pub struct EncapRequest {
    pub node: u64,
    /// Whether the frame came straight from another node than this one.
    pub came_from_third_node: bool,
    pub unsigned: EncapHeader,
    pub words: [u64; 5],
    /// The length of the outer IP packet.
    pub length: u16,
}

/// This CPU's scratch space, which still holds the last packet's values. It must not be called
/// while an earlier result is in use.
#[inline(always)]
pub fn scratch() -> Option<&'static mut Scratch> {
    // SAFETY: the value is this CPU's own, and zeros make one.
    Some(unsafe { &mut *felis_scratch.get_ptr_mut(0)? })
}

pub struct Table<'a, A>(pub &'a Array<Entry<A>, SIZED_AT_LOAD, MAPPABLE>);

impl<A> Entries<A> for Table<'_, A> {
    #[inline(always)]
    fn at(&self, position: u32) -> Option<&Entry<A>> {
        self.0.get(position)
    }
}
