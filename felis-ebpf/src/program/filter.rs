//! Finding a frame's VIP.
//!
//! Every frame takes this one path, whatever its size, tags or protocol. It calls no function
//! unless the VIP uses a feature, or the driver has cut the frame into several buffers.

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    programs::XdpContext,
};
use felis_ebpf::{
    maps::{HOLE, Target},
    packet::{self, IpPacket, Packet, ParseError},
    table::{Address, Index},
};

use crate::{
    from_node::felis_from_node,
    kernel::now,
    maps::{Table, felis_ipv4, felis_ipv6, hidden, root},
    verdict::VipPacket,
    whole_frame::WholeFrame,
};

#[inline(always)]
pub fn run<const SITE: bool>(context: &XdpContext) -> u32 {
    let frame = WholeFrame::of(context);
    let link_length = hidden(packet::end_of_link_header(&frame));
    let packet = match packet::parse(&frame, link_length) {
        Ok(packet) => packet,
        Err(reason) => return without_destination(reason),
    };
    let bank = root().bank();
    let mut to_vip = VipPacket {
        context,
        link_length,
        target: Target(HOLE),
        length: 0,
        is_spared: false,
    };
    match &packet {
        Packet::Ipv4(packet) => {
            look_up(&frame, packet, &bank.ipv4, &Table(&felis_ipv4), &mut to_vip);
        }
        Packet::Ipv6(packet) => {
            look_up(&frame, packet, &bank.ipv6, &Table(&felis_ipv6), &mut to_vip);
        }
    }

    if SITE
        && packet.raw_destination() == root().site.own.address()
        && let Some(action) = felis_from_node(context.ctx, link_length).action(context)
    {
        return action;
    }
    to_vip.decide::<SITE>().unwrap_or(XDP_PASS)
}

/// Fills in `to_vip`, if the packet's destination is in the table.
#[inline(always)]
fn look_up<A: Address>(
    frame: &WholeFrame,
    packet: &impl IpPacket<Address = A>,
    index: &Index<A>,
    table: &Table<A>,
    to_vip: &mut VipPacket,
) {
    if let Some(target) = index.lookup(table, packet.destination()) {
        to_vip.target = Target(target);
        to_vip.length = frame.length_of(packet) as u64;
        to_vip.is_spared = packet.is_spared(frame);
    }
}

#[inline(always)]
fn without_destination(reason: ParseError) -> u32 {
    if reason != ParseError::OtherProtocol {
        let unreadable = &root().unreadable;
        unreadable.frames.add(1);
        unreadable.last_at.set(now());
    }
    // Stacked tags must not be a way round a VIP's `filter`.
    if reason == ParseError::TooManyTags && root().bank().has_vip_filters {
        XDP_DROP
    } else {
        XDP_PASS
    }
}
