//! Applying a VIP's `filter` to a packet.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    client_packet::Flow,
    ip::{TCP, UDP},
    maps::Target,
    packet::{ETHERNET_LENGTH, link_length},
    rate::Rate,
    tap::Verdict,
    transport::Transport,
    vip_filter::VipFilter,
};

use crate::{
    buffer::Buffer,
    kernel::{Sockets, is_connected, now},
    maps::{felis_filters, felis_sources},
    whole_frame::WholeFrame,
};

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_apply_filter(context: *mut xdp_md, tags: usize, target: u32) -> Verdict {
    let context = &XdpContext::new(context);
    let packet = Transport::at(&WholeFrame::of(context), link_length(tags));
    reason_to_drop(context, Target(target), packet).unwrap_or(Verdict::Passed)
}

/// Like `felis_apply_filter`, for an untagged packet that is plain.
#[inline(always)]
pub fn apply_filter_to_plain(context: &XdpContext, target: Target) -> Verdict {
    let packet = Transport::behind(0, &Buffer::of(context), ETHERNET_LENGTH);
    reason_to_drop(context, target, packet).unwrap_or(Verdict::Passed)
}

#[inline(always)]
fn reason_to_drop(
    context: &XdpContext,
    target: Target,
    packet: Option<Transport>,
) -> Option<Verdict> {
    let packet = packet?;
    let [filter] = felis_filters.get_value(0, &target.filter()?)?;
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
    let Some(ports @ [_, _, high, low]) = packet.first_bytes().copied() else {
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
        is_ipv6: packet.is_ipv6,
        is_udp: packet.protocol == UDP,
    };
    is_connected(context, sockets, &flow)
}
