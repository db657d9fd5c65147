//! Applying a VIP's `filter` to a packet.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    ip::{TCP, UDP},
    maps::Target,
    packet::link_length,
    rate::Rate,
    segment::Flow,
    tap::Verdict,
    transport::{Start, Transport},
    vip_filter::VipFilter,
};

use crate::{
    buffer::Buffer,
    kernel::{Sockets, is_connected, now},
    maps::{felis_filters, felis_sources},
};

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_apply_filter(context: *mut xdp_md, tags: usize, target: u32) -> Verdict {
    apply_filter(&XdpContext::new(context), tags, Target(target))
}

#[inline(always)]
pub fn apply_filter(context: &XdpContext, tags: usize, target: Target) -> Verdict {
    reason_to_drop(context, tags, target).unwrap_or(Verdict::Passed)
}

#[inline(always)]
fn reason_to_drop(context: &XdpContext, tags: usize, target: Target) -> Option<Verdict> {
    let [filter] = felis_filters.get_value(0, &target.filter()?)?;

    let packet = Transport::at(&Buffer::of(context), link_length(tags))?;
    if packet.is_neighbor_discovery() {
        return None;
    }
    if !packet.is_error_or_echo_reply() && !filter.allows(&packet) {
        return (!answers_this_host(context, filter, &packet)).then_some(Verdict::Port);
    }
    let is_over = filter.rate.is_limited() && !admits(&filter.rate, &packet, target.slot())?;
    is_over.then_some(Verdict::Rate)
}

#[inline(always)]
fn admits(rate: &Rate, packet: &Transport, slot: u32) -> Option<bool> {
    let key = rate.key(packet, slot);
    let [bucket] = felis_sources.get_value(0, &key.bucket())?;
    Some(rate.admits(key, bucket, now()))
}

/// Whether the packet answers one of this host's own connections. A probe may have no other address
/// to send from than a VIP's.
#[inline(always)]
fn answers_this_host(context: &XdpContext, filter: &VipFilter, packet: &Transport) -> bool {
    let Start::Bytes(ports @ [_, _, high, low]) = packet.start else {
        return false;
    };
    let sockets = match packet.protocol {
        TCP => Sockets::Tcp,
        UDP => Sockets::Udp,
        _ => return false,
    };
    if !filter.is_local_port(u16::from_be_bytes([high, low])) {
        return false;
    }
    let flow = Flow {
        client: packet.source,
        vip: packet.destination,
        ports: u32::from_le_bytes(ports),
        is_ipv6: packet.is_ipv6.into(),
    };
    is_connected(context, sockets, &flow)
}
