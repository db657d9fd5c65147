//! Packets from the site's other nodes. None has any effect before its tag has been checked.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    claim::Claim,
    client_packet::{EXCERPT, Role},
    encap::{Echo, EncapHeader, Kind, REVISION, TagInput, UDP_LENGTH},
    frame::Frame,
    ip::{self, FRAGMENT, IpHeader, UDP},
    site::{NodeSet, Site},
    tap::Verdict,
};

use crate::{
    buffer::Buffer,
    flows::{felis_claim, felis_read_packet, felis_record},
    kernel::now,
    maps::{EncapRequest, Scratch, felis_nodes, flags_of, root, scratch, target_of},
    outcome::Outcome,
    relay::felis_follow,
    relay_context::RelayContext,
    rewrite::MAX_LINK_LENGTH,
    whole_frame::WholeFrame,
};

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_from_node(context: *mut xdp_md, link_length: usize) -> Outcome {
    let context = &XdpContext::new(context);
    let Some(scratch) = scratch() else {
        return Outcome::Continue;
    };
    if link_length > MAX_LINK_LENGTH
        || !parse_outer_headers(context, link_length, &root().site, scratch)
    {
        return Outcome::Continue;
    }
    // A daemon's greeting. This node's address may be a VIP with a `filter`.
    if scratch.encap_header.kind().is_none() {
        return Outcome::Pass;
    }

    let Some(mut relay) = RelayContext::of(context) else {
        return Outcome::Drop;
    };
    if !relay.can_rewrite() {
        return Outcome::Pass;
    }
    let outcome = if relay.scratch.encap_header.kind() == Some(Kind::Echo) {
        answer_echo(&mut relay)
    } else {
        take_packet(&mut relay)
    };
    outcome.unwrap_or(Outcome::Drop)
}

/// Parses the outer headers into `scratch`. Returns whether the packet is to this node's port, from
/// a listed node's address.
#[inline(never)]
fn parse_outer_headers(
    context: &XdpContext,
    offset: usize,
    site: &Site,
    scratch: &mut Scratch,
) -> bool {
    let mut parse = || {
        let frame = WholeFrame::of(context);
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
        scratch.link_length = offset.try_into().ok()?;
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
        if scratch.encap_header.is_signed_with(&key.get(), &tag_input) {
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
    if hops == 1 {
        node.uplinks[echo.uplink()].set(echo.answers);
    }
    if hops >= Echo::LAST_HOP - 1 && (node.confirmed_at.get()..now).contains(&echo.answers) {
        node.revision.set(scratch.encap_header.detail().into());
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
        unsigned: EncapHeader::unsigned(Kind::Echo, hops + 1, REVISION),
        words: answer.words(length),
        length,
    };
    Some(Outcome::Encapsulate)
}

/// Handles a client's packet that another node has sent. `None` drops it.
#[inline(always)]
fn take_packet(relay: &mut RelayContext) -> Option<Outcome> {
    let (context, overhead) = (relay.frame.context, relay.frame.overhead());
    let has_packet =
        felis_read_packet(context.ctx, relay.frame.offset + usize::from(overhead)) != 0;
    let scratch = &mut *relay.scratch;
    if !has_packet
        || scratch.packet.role == Role::Opens
        || !is_authentic(relay.frame.site, scratch, &scratch.packet.flow.words())
    {
        return None;
    }

    // The longest search takes half of the 255 hops, so this ends only a loop.
    scratch.hops = scratch.encap_header.hops().checked_add(1)?;
    scratch.is_trimmed = scratch.packet.length > scratch.outer_length.saturating_sub(overhead);
    scratch.target = target_of(&scratch.packet.flow.vip, scratch.packet.flow.is_ipv6);
    scratch.slot = scratch.target.slot();
    let flags = flags_of(scratch.slot).filter(|flags| flags.keeps_connections());

    Some(match scratch.encap_header.kind()? {
        Kind::Claim | Kind::Decline | Kind::Return => {
            felis_follow(context.ctx, flags?.is_closed().into())
        }
        _ if flags.is_some() => felis_answer(context.ctx, felis_claim(context.ctx)),
        _ => felis_answer(context.ctx, Claim::NONE.0),
    })
}

/// Answers an offer, or takes a delivery or returns it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_answer(context: *mut xdp_md, claim: u32) -> Outcome {
    let (context, claim) = (&XdpContext::new(context), Claim(claim));
    let Some(mut relay) = RelayContext::of(context) else {
        return Outcome::Drop;
    };
    let site = relay.frame.site;
    let (header, sender) = (relay.scratch.encap_header, relay.scratch.sender);
    if claim == Claim::NONE && site.is_table_incomplete.is_set() {
        return Outcome::Drop;
    }
    if header.kind() == Some(Kind::Offer) {
        return match claim {
            Claim::NONE => relay.send(sender, Kind::Decline, 0),
            claim => relay.send(sender, Kind::Claim, claim.doubt()),
        };
    }

    // A node of an earlier revision takes any claim for a sure one.
    let weak_will_do = header.detail() != 0 || NodeSet(site.outdated.get()).contains(sender);
    if claim == Claim::NONE || claim < Claim::SURE && !weak_will_do {
        let detail = if claim == Claim::NONE {
            0
        } else {
            claim.doubt()
        };
        return relay.send(sender, Kind::Return, detail);
    }
    felis_record();
    if header.kind() == Some(Kind::Fragment) {
        take_fragment(&mut relay).unwrap_or(Outcome::Drop)
    } else {
        relay.unwrap(Verdict::RelayedIn)
    }
}

/// Has the stack get the fragment behind the excerpt, if it is between the excerpt's addresses.
#[inline(always)]
fn take_fragment(RelayContext { frame, scratch }: &mut RelayContext) -> Option<Outcome> {
    scratch.verdict = Verdict::RelayedIn;
    scratch.wrapping = frame.overhead() + EXCERPT;
    let at = frame.offset + usize::from(scratch.wrapping);
    let fragment = IpHeader::at(&Buffer::of(frame.context), at)?;
    let flow = &scratch.packet.flow;
    let is_of_flow = fragment.source == flow.client && fragment.destination == flow.vip;
    (fragment.protocol == FRAGMENT && is_of_flow).then_some(Outcome::Decapsulate)
}
