//! Finding a frame's VIP.
//!
//! Small untagged frames, which are those that make a flood, take the fast path, which calls a
//! function only to look up a source or a socket: on processors that guard a return against
//! speculation, one call takes longer than all the rest. Other frames take the slow path.
//!
//! Each step starts afresh from the context, so that the one before it saves no registers for it.

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS},
        xdp_md,
    },
    programs::XdpContext,
};
use aya_log_ebpf::macro_support::{Level, level_enabled};
use felis_ebpf::{
    maps::Target,
    packet::{self, IpPacket, MAX_VLAN_TAGS, Packet},
    table::{Address, Found, Index},
};

use crate::{
    buffer::{AtFixedOffsets, Buffer},
    counters::count,
    from_node,
    kernel::now,
    maps::{Table, felis_ipv4, felis_ipv6, flags_of, root},
    verdict::{Path, VipPacket},
    whole_frame::WholeFrame,
};

/// The result of `fast_path`. Unless it is `Done`, nothing has been counted.
enum Step {
    Done(u32),
    /// The VIP has a `filter` or keeps connections, the node has blocks, or the address is in a hole.
    Decide(Target),
    SearchFurther,
    SlowPath,
}

#[derive(Clone, Copy)]
enum Search {
    FirstEntry,
    WholeTable,
}

#[inline(always)]
pub fn run<const SITE: bool>(context: &XdpContext) -> u32 {
    let mut step = fast_path::<SITE>(context, Search::FirstEntry);
    if let Step::SearchFurther = step {
        step = fast_path::<SITE>(context, Search::WholeTable);
    }
    match step {
        Step::Done(action) => action,
        Step::Decide(target) => decide::<SITE>(context, target).unwrap_or(XDP_PASS),
        Step::SearchFurther | Step::SlowPath => slow_path::<SITE>(context),
    }
}

#[inline(always)]
fn fast_path<const SITE: bool>(context: &XdpContext, search: Search) -> Step {
    let bank = root().bank();
    let frame = Buffer::of(context);
    let untagged = AtFixedOffsets(&frame);
    let Some(packet) = packet::parse_untagged(&untagged) else {
        return Step::SlowPath;
    };
    if SITE && packet.raw_destination() == root().site.own.address() {
        return Step::SlowPath;
    }
    match packet {
        Packet::Ipv4(packet) => {
            let found = search.run(&bank.ipv4, &Table(&felis_ipv4), packet.destination());
            fast_verdict::<SITE>(&frame, &packet, found)
        }
        Packet::Ipv6(packet) => {
            let found = search.run(&bank.ipv6, &Table(&felis_ipv6), packet.destination());
            fast_verdict::<SITE>(&frame, &packet, found)
        }
    }
}

impl Search {
    #[inline(always)]
    fn run<A: Address>(self, index: &Index<A>, table: &Table<A>, address: A) -> Option<Found> {
        match self {
            Self::FirstEntry => index.fast_lookup(table, address),
            Self::WholeTable => Some(
                index
                    .lookup(table, address)
                    .map_or(Found::Nothing, Found::Slot),
            ),
        }
    }
}

#[inline(always)]
fn fast_verdict<const SITE: bool>(
    frame: &Buffer,
    packet: &impl IpPacket,
    found: Option<Found>,
) -> Step {
    let slot = match found {
        Some(Found::Slot(slot)) => slot,
        Some(Found::Nothing) => return Step::Done(XDP_PASS),
        None => return Step::SearchFurther,
    };
    let is_watched = level_enabled(Level::Debug) || root().tap.tick.is_set();
    if is_watched || !packet.is_plain() || frame.may_continue(packet) {
        return Step::SlowPath;
    }
    match flags_of(slot) {
        Some(flags) if !(SITE && flags.keeps_connections() || root().blocks.active.is_set()) => {
            count(slot, flags.is_closed(), frame.length() as u64).map_or(Step::SlowPath, Step::Done)
        }
        _ => Step::Decide(Target(slot)),
    }
}

#[inline(always)]
fn decide<const SITE: bool>(context: &XdpContext, target: Target) -> Option<u32> {
    let packet = VipPacket {
        context,
        path: Path::Fast,
        tags: 0,
        target,
        length: Buffer::of(context).length() as u64,
        is_spared: false,
    };
    packet.decide::<SITE>()
}

/// Handles any frame. It is inlined, because the calls that it makes need all of the stack that is
/// left.
#[inline(always)]
fn slow_path<const SITE: bool>(context: &XdpContext) -> u32 {
    let tags = if packet::is_untagged(&AtFixedOffsets(&Buffer::of(context))) {
        0
    } else {
        felis_count_tags(context.ctx)
    };
    if tags > MAX_VLAN_TAGS {
        count_unreadable();
        // Stacked tags must not be a way round a VIP's `filter`.
        let has_vip_filters = root().bank().has_vip_filters;
        return if has_vip_filters { XDP_DROP } else { XDP_PASS };
    }
    if SITE && let Some(action) = from_node::felis_from_node(context.ctx, tags).action(context) {
        return action;
    }

    let mut info = FrameInfo::default();
    if !classify(context.ctx, tags, &mut info) {
        return XDP_PASS;
    }
    let packet = VipPacket {
        context,
        path: Path::Slow,
        tags,
        target: Target(info.target),
        length: info.length,
        is_spared: info.is_spared,
    };
    packet.decide::<SITE>().unwrap_or(XDP_PASS)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_count_tags(context: *mut xdp_md) -> usize {
    packet::vlan_tags(&WholeFrame::of(&XdpContext::new(context)))
}

#[inline(always)]
fn count_unreadable() {
    let unreadable = &root().unreadable;
    unreadable.frames.add(1);
    unreadable.last_at.set(now());
}

/// The result of `classify`, which is too large for a BPF function to return.
#[derive(Default)]
struct FrameInfo {
    target: u32,
    length: u64,
    is_spared: bool,
}

/// Returns whether the frame is to a prefix of the table.
#[inline(never)]
fn classify(context: *mut xdp_md, tags: usize, info: &mut FrameInfo) -> bool {
    let context = &XdpContext::new(context);
    let bank = root().bank();
    let frame = WholeFrame::of(context);
    let found = match packet::parse_behind(&frame, tags) {
        Some(Packet::Ipv4(packet)) => bank
            .ipv4
            .lookup(&Table(&felis_ipv4), packet.destination())
            .map(|target| measure(&frame, &packet, target)),
        Some(Packet::Ipv6(packet)) => bank
            .ipv6
            .lookup(&Table(&felis_ipv6), packet.destination())
            .map(|target| measure(&frame, &packet, target)),
        None => {
            if !packet::is_other_protocol(&frame, tags) {
                count_unreadable();
            }
            None
        }
    };
    let Some(found) = found else {
        return false;
    };
    *info = found;
    true
}

#[inline(always)]
fn measure(frame: &WholeFrame, packet: &impl IpPacket, target: u32) -> FrameInfo {
    let is_spared = packet.is_spared(frame);
    let length = if frame.first.may_continue(packet) {
        frame.length()
    } else {
        frame.first.length()
    } as u64;
    FrameInfo {
        target,
        length,
        is_spared,
    }
}
