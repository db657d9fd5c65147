//! Packets from the site's other nodes. None has any effect before its tag has been checked.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    encap::{Echo, EncapHeader, Kind, TagInput, UDP_LENGTH},
    frame::Frame,
    ip::{self, IpHeader, UDP},
    maps::{HOLE, Root, Target},
    packet,
    segment::Flow,
    site::Site,
    table::{Ipv4, Ipv6},
    tap::Verdict,
};

use crate::{
    buffer::Buffer,
    kernel::{Sockets, is_connected, now},
    maps::{
        EncapRequest, Scratch, Table, felis_ipv4, felis_ipv6, felis_nodes, flags_of, root, scratch,
    },
    relay::{Outcome, RelayContext},
    rewrite::MAX_TAGS,
    whole_frame::WholeFrame,
};

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_from_node(context: *mut xdp_md, tags: usize) -> Outcome {
    let context = &XdpContext::new(context);
    let Some(scratch) = scratch() else {
        return Outcome::Continue;
    };
    if tags > MAX_TAGS || !parse_outer_headers(context, tags, &root().site, scratch) {
        return Outcome::Continue;
    }
    // A daemon's greeting. This node's address may be a VIP with a `filter`.
    if scratch.encap_header.kind().is_none() {
        return Outcome::Pass;
    }

    let mut relay = RelayContext::new(context, &root().site, scratch);
    if !relay.can_rewrite() {
        return Outcome::Pass;
    }
    let outcome = if relay.scratch.encap_header.kind() == Some(Kind::Echo) {
        answer_echo(&mut relay)
    } else {
        take_segment(&mut relay, root())
    };
    outcome.unwrap_or(Outcome::Drop)
}

/// Parses the outer headers into `scratch`. Returns whether the packet is to this node's port, from
/// a listed node's address.
#[inline(never)]
fn parse_outer_headers(
    context: &XdpContext,
    tags: usize,
    site: &Site,
    scratch: &mut Scratch,
) -> bool {
    let mut parse = || {
        let frame = WholeFrame::of(context);
        packet::parse_behind(&frame, tags)?;
        let offset = packet::link_length(tags);
        let header = IpHeader::at(&frame, offset)?;
        let header_length = ip::fixed_length(header.is_ipv6);
        let is_plain_udp = header.protocol == UDP && header.header_length == header_length;
        let is_for_us =
            header.is_ipv6 == site.is_ipv6.is_set() && header.destination == site.own.address();
        if !is_plain_udp || !is_for_us {
            return None;
        }

        let udp = offset + header_length;
        if u64::from(u16::from_be_bytes(*frame.bytes(udp + 2)?)) != site.port.get() {
            return None;
        }
        scratch.tags = tags.try_into().ok()?;
        scratch.outer_length = header.packet_length;
        let [ttl] = *frame.bytes(offset + if header.is_ipv6 { 7 } else { 8 })?;
        scratch.is_sender_on_link = ttl == ip::TTL;
        scratch.encap_header = EncapHeader::parse(frame.bytes(udp + UDP_LENGTH)?);
        // SAFETY: the daemon fills the map before the program runs.
        scratch.sender = *unsafe { felis_nodes.get(header.source) }?;
        Some(())
    };
    parse().is_some()
}

#[inline(never)]
fn is_authentic(site: &Site, scratch: &Scratch, words: &[u64; 5]) -> bool {
    let Some(sender) = site.node(scratch.sender) else {
        return false;
    };
    let tag_input = TagInput {
        sender: sender.address.address(),
        receiver: site.own.address(),
        words: *words,
    };
    for key in &site.keys {
        if scratch.encap_header.is_signed_with(key.get(), &tag_input) {
            return true;
        }
    }
    sender.auth_failures.set(sender.auth_failures.get() + 1);
    false
}

/// Answers another node's echo. `None` drops the packet.
#[inline(always)]
fn answer_echo(RelayContext { frame, scratch }: &mut RelayContext) -> Option<Outcome> {
    let at = frame.offset + usize::from(frame.overhead());
    let length = scratch.outer_length;
    let echo = Echo::parse(Buffer::of(frame.context).bytes(at)?);
    // A card or a driver may cut a frame short, and such an echo must prove no MTU.
    let is_whole = WholeFrame::of(frame.context).length() >= frame.offset + usize::from(length);
    if !is_whole || !is_authentic(frame.site, scratch, &echo.words(length)) {
        return None;
    }

    let now = now();
    let hops = scratch.encap_header.hops();
    let node = frame.site.node(scratch.sender)?;
    if hops >= Echo::LAST_HOP - 1 && (node.confirmed_at.get()..now).contains(&echo.answers) {
        node.confirmed_at.set(echo.answers);
        node.path.set(frame.path()?.0);
    }
    if hops >= Echo::LAST_HOP {
        node.largest_echo
            .set(node.largest_echo.get().max(length.into()));
        return None;
    }

    let answer = Echo {
        sent_at: now,
        answers: echo.sent_at,
    };
    Buffer::of(frame.context).write(at, answer)?;
    scratch.request = EncapRequest {
        node: scratch.sender,
        came_from_third_node: false,
        unsigned: EncapHeader::unsigned(Kind::Echo, hops + 1),
        words: answer.words(length),
        length,
    };
    Some(Outcome::Encapsulate)
}

/// Handles a segment that another node has sent. `None` drops the packet.
#[inline(always)]
fn take_segment(relay: &mut RelayContext, root: &Root) -> Option<Outcome> {
    let overhead = relay.frame.overhead();
    let has_segment = relay.read_segment(relay.frame.offset + usize::from(overhead));
    let scratch = &mut *relay.scratch;
    if !has_segment || !is_authentic(&root.site, scratch, &scratch.segment.flow.words()) {
        return None;
    }

    // The longest search takes half of the 255 hops, so this ends only a loop.
    scratch.hops = scratch.encap_header.hops().checked_add(1)?;
    scratch.is_trimmed = scratch.segment.length > scratch.outer_length.saturating_sub(overhead);
    scratch.slot = slot_of(root, &scratch.segment.flow);
    let flags = flags_of(scratch.slot).filter(|flags| flags.keeps_connections());

    let kind = scratch.encap_header.kind()?;
    let sender = scratch.sender;
    if !matches!(kind, Kind::Offer | Kind::Deliver) {
        return Some(relay.follow(kind, sender, flags?.is_closed()));
    }

    let is_here = flags.is_some()
        && is_connected(relay.frame.context, Sockets::AnyTcp, &scratch.segment.flow);
    let answer = match (kind, is_here) {
        (Kind::Offer, true) => Kind::Claim,
        (Kind::Offer, false) => Kind::Decline,
        (_, false) => Kind::Return,
        (_, true) => return Some(relay.deliver_locally(Verdict::RelayedIn)),
    };
    Some(relay.send(sender, answer))
}

#[inline(never)]
fn slot_of(root: &Root, flow: &Flow) -> u32 {
    let bank = root.bank();
    let slot = if flow.is_ipv6 == 0 {
        bank.ipv4
            .lookup(&Table(&felis_ipv4), Ipv4(flow.vip.words()[0].to_be()))
    } else {
        let address = Ipv6 {
            high: flow.vip.front.to_be(),
            low: flow.vip.back.to_be(),
        };
        bank.ipv6.lookup(&Table(&felis_ipv6), address)
    };
    Target(slot.unwrap_or(HOLE)).slot()
}
