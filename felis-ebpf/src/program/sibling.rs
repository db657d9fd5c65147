//! Packets from the site's other nodes. None has any effect before its tag has been checked.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    counters::Counter,
    envelope::{Echo, Envelope, Kind, Subject, UDP_LENGTH},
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
    counters::increment,
    kernel::{Sockets, is_connected, now},
    maps::{Letter, Notes, Table, felis_ipv4, felis_ipv6, felis_nodes, flags_of, notes, root},
    relay::{Outcome, Trip},
    rewrite::MOST_TAGS,
};

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_from_node(context: *mut xdp_md, tags: usize) -> Outcome {
    let context = &XdpContext::new(context);
    let Some(notes) = notes() else {
        return Outcome::Untouched;
    };
    if tags > MOST_TAGS || !note_wrapping(context, tags, &root().site, notes) {
        return Outcome::Untouched;
    }
    // A daemon's greeting. This node's address may be a VIP with a `filter`.
    if notes.envelope.kind().is_none() {
        return Outcome::Unwrapped;
    }

    let mut trip = Trip::new(context, &root().site, notes);
    let outcome = if trip.notes.envelope.kind() == Some(Kind::Echo) {
        answer_echo(&mut trip)
    } else {
        take_segment(&mut trip, root())
    };
    outcome.unwrap_or(Outcome::Dropped)
}

/// Parses the outer headers into `scratch`. Returns whether the packet is to this node's port, from
/// a listed node's address.
#[inline(never)]
fn note_wrapping(context: &XdpContext, tags: usize, site: &Site, notes: &mut Notes) -> bool {
    let mut note = || {
        let frame = Buffer::of(context);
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
        if u64::from(u16::from_be(frame.read(udp + 2)?)) != site.port.get() {
            return None;
        }
        notes.tags = tags.try_into().ok()?;
        notes.wrapped_length = header.packet_length;
        notes.envelope = Envelope::parse(frame.bytes(udp + UDP_LENGTH)?);
        // SAFETY: the daemon fills the map before the program runs.
        notes.sender = *unsafe { felis_nodes.get(header.source) }?;
        Some(())
    };
    note().is_some()
}

#[inline(never)]
fn is_genuine(site: &Site, notes: &Notes, words: &[u64; 5]) -> bool {
    let Some(sender) = site.node(notes.sender) else {
        return false;
    };
    let subject = Subject {
        sender: sender.address.address(),
        receiver: site.own.address(),
        words: *words,
    };
    for key in &site.keys {
        if notes.envelope.is_signed_with(key.get(), &subject) {
            return true;
        }
    }
    sender.refusals.set(sender.refusals.get() + 1);
    false
}

/// Answers another node's echo. `None` drops the packet.
#[inline(always)]
fn answer_echo(Trip { frame, notes }: &mut Trip) -> Option<Outcome> {
    let at = frame.offset + usize::from(frame.overhead());
    let length = notes.wrapped_length;
    let echo = Echo::parse(Buffer::of(frame.context).bytes(at)?);
    if !is_genuine(frame.site, notes, &echo.words(length)) {
        return None;
    }

    let now = now();
    let hops = notes.envelope.hops();
    let node = frame.site.node(notes.sender)?;
    if hops >= Echo::LAST_HOP - 1 && (node.confirmed_at.get()..now).contains(&echo.answers) {
        node.confirmed_at.set(echo.answers);
        node.path.set(frame.path()?);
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
    notes.letter = Letter {
        node: notes.sender,
        unsigned: Envelope::unsigned(Kind::Echo, hops + 1),
        words: answer.words(length),
        length,
    };
    Some(Outcome::Addressed)
}

/// Handles a segment that another node has sent. `None` drops the packet.
#[inline(always)]
fn take_segment(trip: &mut Trip, root: &Root) -> Option<Outcome> {
    let overhead = trip.frame.overhead();
    let has_segment = trip.read_segment(trip.frame.offset + usize::from(overhead));
    let notes = &mut *trip.notes;
    if !has_segment || !is_genuine(&root.site, notes, &notes.segment.flow.words()) {
        return None;
    }

    // The longest search takes half of the 255 hops, so this ends only a loop.
    notes.hops = notes.envelope.hops().checked_add(1)?;
    notes.is_trimmed = notes.segment.length > notes.wrapped_length.saturating_sub(overhead);
    notes.slot = slot_of(root, &notes.segment.flow);
    let flags = flags_of(notes.slot).filter(|flags| flags.keeps_connections());

    let kind = notes.envelope.kind()?;
    let sender = notes.sender;
    if !matches!(kind, Kind::Offer | Kind::Deliver) {
        return Some(trip.follow(kind, sender, flags?.is_closed()));
    }

    let is_here =
        flags.is_some() && is_connected(trip.frame.context, Sockets::AnyTcp, &notes.segment.flow);
    let answer = match (kind, is_here) {
        (Kind::Offer, true) => Kind::Claim,
        (Kind::Offer, false) => Kind::Decline,
        (_, false) => Kind::Return,
        (_, true) => {
            increment(notes.slot, Counter::RelayedIn);
            return Some(trip.end_here(Verdict::RelayedIn));
        }
    };
    Some(trip.send(sender, answer))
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
