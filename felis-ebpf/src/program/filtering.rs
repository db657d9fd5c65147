//! Applying a VIP's `filter`, and the blocks, to a packet.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    client_packet::Flow,
    ip::{TCP, UDP},
    maps::Target,
    packet::{ETHERNET_LENGTH, link_length},
    rate::Rate,
    sources::ListMatch,
    tap::Verdict,
    transport::Transport,
    vip_filter::VipFilter,
};

use crate::{
    buffer::Buffer,
    kernel::{Sockets, is_connected, now},
    maps::{felis_debts, filter_of},
    sources,
    whole_frame::WholeFrame,
};

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_apply_filter(context: *mut xdp_md, tags: usize, target: u32) -> Verdict {
    let context = &XdpContext::new(context);
    let target = Target(target);
    let Some(packet) = Transport::at(&WholeFrame::of(context), link_length(tags)) else {
        return Verdict::Passed;
    };
    if packet.is_neighbor_discovery() {
        return Verdict::Passed;
    }
    let filter = filter_of(target);
    match (
        sources::judge(target, filter, || Some((packet.source, packet.is_ipv6))),
        filter,
    ) {
        (ListMatch::Denied, _) => Verdict::Source,
        (_, None) => Verdict::Passed,
        (listed, Some(filter)) => apply_rules(context, tags, target, filter, listed, &packet),
    }
}

/// Like `felis_apply_filter`, for an untagged packet that is plain.
#[inline(always)]
pub fn apply_filter_to_plain(context: &XdpContext, target: Target) -> Verdict {
    let filter = filter_of(target);
    // Parsing again is cheap, and the stack has no room to keep the packet across a call.
    let source = || parse_plain(context).map(|packet| (packet.source, packet.is_ipv6));
    match (sources::judge(target, filter, source), filter) {
        (ListMatch::Denied, _) => Verdict::Source,
        (listed, Some(filter)) if let Some(packet) = parse_plain(context) => {
            apply_rules(context, 0, target, filter, listed, &packet)
        }
        _ => Verdict::Passed,
    }
}

#[inline(always)]
fn parse_plain(context: &XdpContext) -> Option<Transport> {
    Transport::behind(0, &Buffer::of(context), ETHERNET_LENGTH)
}

/// Applies the rules other than `deny`.
#[inline(always)]
fn apply_rules(
    context: &XdpContext,
    tags: usize,
    target: Target,
    filter: &VipFilter,
    listed: ListMatch,
    packet: &Transport,
) -> Verdict {
    let is_trusted = listed == ListMatch::Trusted;
    let is_over_rate = || admits(&filter.rate, packet, target.slot()) == Some(false);
    let by_port = if filter.denies_fragment(packet) {
        return Verdict::Fragment;
    } else if !packet.is_error_or_echo_reply() && !filter.allows(packet) {
        Verdict::Port
    } else if !is_trusted && filter.denies_source_port(packet) {
        Verdict::SourcePort
    } else if filter.rate.is_limited() && !is_trusted && is_over_rate() {
        return Verdict::Rate;
    } else {
        return Verdict::Passed;
    };
    if answers_this_host(context, tags, filter, packet) {
        Verdict::Passed
    } else {
        by_port
    }
}

#[inline(always)]
fn admits(rate: &Rate, packet: &Transport, slot: u32) -> Option<bool> {
    let key = rate.key(packet, slot);
    let [bucket] = felis_debts.get_value(0, &key.bucket())?;
    Some(rate.admits(key, bucket, now()))
}

/// Whether the packet answers one of this host's own connections. A probe may have no other address
/// to send from than a VIP's.
#[inline(always)]
fn answers_this_host(
    context: &XdpContext,
    tags: usize,
    filter: &VipFilter,
    packet: &Transport,
) -> bool {
    matches!(packet.protocol, TCP | UDP)
        && packet
            .ports()
            .is_some_and(|[_, port]| filter.is_local_port(port))
        && felis_has_socket(context.ctx, tags) != 0
}

/// Returns 1 if a TCP or UDP packet has a connected socket here.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_has_socket(context: *mut xdp_md, tags: usize) -> u32 {
    let context = &XdpContext::new(context);
    let Some(packet) = Transport::at(&WholeFrame::of(context), link_length(tags)) else {
        return 0;
    };
    let is_udp = packet.protocol == UDP;
    let flow = Flow {
        client: packet.source,
        vip: packet.destination,
        ports: u32::from_le_bytes(packet.bytes),
        is_ipv6: packet.is_ipv6,
        is_udp,
    };
    is_connected(
        context,
        if is_udp { Sockets::Udp } else { Sockets::Tcp },
        &flow,
    )
    .into()
}
