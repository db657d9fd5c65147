//! Applying a VIP's `filter`, and the blocks, to a packet.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    client_packet::Flow,
    ip::{TCP, UDP},
    maps::Target,
    rate::Rate,
    sources::ListMatch,
    tap::Verdict,
    transport::{Start, Transport},
    vip_filter::VipFilter,
};

use crate::{
    kernel::{Sockets, is_connected, now},
    maps::{felis_debts, filter_of},
    sources,
    whole_frame::WholeFrame,
};

/// Blocks alone, or rules alone, take no call. A VIP with both makes one, or the verifier would check
/// the rules for every way through the lookup of the source.
#[inline(always)]
pub fn apply(context: &XdpContext, link_length: usize, target: Target) -> Verdict {
    let Some(header) = Transport::behind(0, &WholeFrame::of(context), link_length) else {
        return Verdict::Passed;
    };
    if header.may_be_neighbor_discovery()
        && felis_is_neighbor_discovery(context.ctx, link_length) != 0
    {
        return Verdict::Passed;
    }
    let Some(filter) = filter_of(target) else {
        let is_blocked = sources::is_blocked(target.slot(), header.source, header.is_ipv6);
        return if is_blocked {
            Verdict::Source
        } else {
            Verdict::Passed
        };
    };
    let listed = sources::judge(target, Some(filter), header.source, header.is_ipv6);
    if listed == ListMatch::Denied {
        return Verdict::Source;
    }
    // One extension header is enough for a fragment. More would be too many ways for the verifier.
    match Transport::behind(1, &WholeFrame::of(context), link_length) {
        Some(packet) if packet.start != Start::Hidden => {
            apply_rules(context, link_length, target, filter, listed, &packet)
        }
        _ => felis_apply_rules(context.ctx, link_length, target.0, listed),
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_is_neighbor_discovery(context: *mut xdp_md, link_length: usize) -> u32 {
    let packet = Transport::at(&WholeFrame::of(&XdpContext::new(context)), link_length);
    packet
        .is_some_and(|packet| packet.is_neighbor_discovery())
        .into()
}

/// `apply_rules`, for a packet with any extension headers.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_apply_rules(
    context: *mut xdp_md,
    link_length: usize,
    target: u32,
    listed: ListMatch,
) -> Verdict {
    let (context, target) = (&XdpContext::new(context), Target(target));
    if let Some(filter) = filter_of(target)
        && let Some(packet) = Transport::at(&WholeFrame::of(context), link_length)
    {
        apply_rules(context, link_length, target, filter, listed, &packet)
    } else {
        Verdict::Passed
    }
}

/// Applies the rules other than `deny`.
#[inline(always)]
fn apply_rules(
    context: &XdpContext,
    link_length: usize,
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
    if answers_this_host(context, link_length, filter, packet) {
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
    link_length: usize,
    filter: &VipFilter,
    packet: &Transport,
) -> bool {
    matches!(packet.protocol, TCP | UDP)
        && packet
            .ports()
            .is_some_and(|[_, port]| filter.is_local_port(port))
        && felis_has_socket(context.ctx, link_length) != 0
}

/// Returns 1 if a TCP or UDP packet has a connected socket here.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_has_socket(context: *mut xdp_md, link_length: usize) -> u32 {
    let context = &XdpContext::new(context);
    let Some(packet) = Transport::at(&WholeFrame::of(context), link_length) else {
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
