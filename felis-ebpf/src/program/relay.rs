//! The ingress node's part of the relay: finding the node that holds a segment's connection.

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS, XDP_TX},
        xdp_md,
    },
    programs::XdpContext,
};
use felis_ebpf::{
    counters::Counter,
    encap::{EncapHeader, Kind},
    packet::{self, ETHERNET_LENGTH, IpPacket, Packet, link_length},
    segment::{EXCERPT, Segment},
    site::{NO_NODE, Site},
    tap::Verdict,
};

use crate::{
    buffer::{AtFixedOffsets, Buffer},
    checksum::felis_is_intact,
    counters::{count, increment},
    kernel::{Sockets, is_connected, now},
    maps::{EncapRequest, Scratch, felis_holders, felis_unclaimed, root, scratch},
    rewrite::Rewriter,
    sampling,
    whole_frame::WholeFrame,
};

/// How long a connection that nobody claimed may be silent before it is sought again.
const UNCLAIMED_NANOSECONDS: u64 = 10_000_000_000;

#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Outcome {
    /// The packet is treated as it would be without a site.
    Continue,
    /// The packet is the daemon's, and goes to the stack uncounted.
    Pass,
    /// The segment ends here, by the scratch space's verdict, and is left for `felis_decapsulate`.
    Decapsulate,
    /// The scratch space has an `EncapRequest`. Encapsulating takes much of the BPF stack, and so
    /// is left for `felis_encapsulate`.
    Encapsulate,
    /// The packet is to be answered by `felis_send_too_big`.
    TooBig,
    Drop,
}

impl Outcome {
    /// Finishes the packet and returns its XDP action, or `None` for `Continue`.
    #[inline(always)]
    pub fn action(self, context: &XdpContext) -> Option<u32> {
        match self {
            Self::Continue => None,
            Self::Pass => Some(XDP_PASS),
            Self::Encapsulate => Some(felis_encapsulate(context.ctx)),
            Self::Decapsulate => Some(felis_decapsulate(context.ctx)),
            Self::TooBig => Some(felis_send_too_big(context.ctx)),
            Self::Drop => Some(XDP_DROP),
        }
    }
}

/// Who holds the connection of a client's packet, as far as this host's sockets tell.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Holder {
    /// The packet is not TCP, or it opens a connection.
    NoConnection,
    ThisNode,
    Unknown,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_holder(context: *mut xdp_md, tags: usize) -> Holder {
    let context = &XdpContext::new(context);
    holder(
        context,
        Segment::at(&WholeFrame::of(context), link_length(tags)),
    )
}

/// Like `felis_holder`, for an untagged packet that is plain.
#[inline(always)]
pub fn holder_of_plain(context: &XdpContext) -> Holder {
    let frame = Buffer::of(context);
    let frame = &AtFixedOffsets(&frame);
    // A lookup for each family, so that neither pays for the other.
    match packet::parse_untagged(frame) {
        Some(Packet::Ipv4(packet)) => holder(
            context,
            Segment::of_tcp(frame, ETHERNET_LENGTH, &packet.plain_header()),
        ),
        Some(Packet::Ipv6(packet)) => holder(
            context,
            Segment::of_tcp(frame, ETHERNET_LENGTH, &packet.plain_header()),
        ),
        None => Holder::NoConnection,
    }
}

#[inline(always)]
fn holder(context: &XdpContext, segment: Option<Segment>) -> Holder {
    match segment {
        None => Holder::NoConnection,
        Some(segment) if is_connected(context, Sockets::AnyTcp, &segment.flow) => Holder::ThisNode,
        Some(_) => Holder::Unknown,
    }
}

/// Relays a client's segment for which this host has no socket: to its known holder, or in search
/// of one.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_find_holder(context: *mut xdp_md, tags: usize, slot: u32) -> Outcome {
    let context = &XdpContext::new(context);
    let Some(scratch) = scratch() else {
        return Outcome::Continue;
    };
    let site = &root().site;
    scratch.tags = tags.to_le_bytes()[0];
    scratch.slot = slot;
    scratch.hops = 0;
    scratch.is_trimmed = false;
    scratch.is_sender_on_link = false;

    let mut relay = RelayContext::new(context, site, scratch);
    if !relay.can_rewrite() || !relay.read_segment(relay.frame.offset) {
        return Outcome::Continue;
    }
    relay.note_router();

    // SAFETY: the value is copied at once, and any number will do.
    let holder = unsafe { felis_holders.get(relay.scratch.segment.flow) }.copied();
    match holder {
        Some(holder) if site.node(holder).is_some_and(|node| node.is_live.is_set()) => {
            relay.begin_delivery(holder)
        }
        _ => relay.begin_search(),
    }
}

/// Encapsulates the packet as the scratch space's `EncapRequest` says, and returns the XDP action.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_encapsulate(context: *mut xdp_md) -> u32 {
    let context = &XdpContext::new(context);
    let Some(scratch) = scratch() else {
        return XDP_DROP;
    };
    let RelayContext { frame, scratch } = RelayContext::new(context, &root().site, scratch);
    frame
        .encapsulate(&scratch.request)
        .map_or(XDP_DROP, |()| XDP_TX)
}

/// Counts a relayed segment that ends here, unwraps it for the stack, and returns the XDP action.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_decapsulate(context: *mut xdp_md) -> u32 {
    let context = &XdpContext::new(context);
    let Some(scratch) = scratch() else {
        return XDP_DROP;
    };
    let relay = RelayContext::new(context, &root().site, scratch);
    let (slot, overhead) = (relay.scratch.slot, relay.frame.overhead());
    if felis_is_intact(context.ctx, relay.frame.offset + usize::from(overhead)) == 0 {
        increment(slot, Counter::Corrupt);
        relay.sample(Verdict::Corrupt, overhead);
        return XDP_DROP;
    }

    let verdict = relay.scratch.verdict;
    if verdict == Verdict::RelayedIn {
        increment(slot, Counter::RelayedIn);
    }
    count(slot, verdict.is_drop(), relay.client_length());
    relay.sample(verdict, overhead);
    if !verdict.is_drop() && relay.frame.decapsulate(&relay.scratch.segment.flow) {
        XDP_PASS
    } else {
        XDP_DROP
    }
}

/// Answers the packet with an ICMP "too big" error, and returns the XDP action.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_send_too_big(context: *mut xdp_md) -> u32 {
    let context = &XdpContext::new(context);
    let Some(scratch) = scratch() else {
        return XDP_DROP;
    };
    let RelayContext { frame, scratch } = RelayContext::new(context, &root().site, scratch);
    let Segment {
        flow,
        length,
        is_icmp,
    } = &scratch.segment;
    // No error is sent about an error.
    if !is_icmp && frame.trim(*length) && frame.make_too_big(flow) {
        XDP_TX
    } else {
        XDP_DROP
    }
}

/// A segment that is being relayed: its frame, and what is known of it.
pub struct RelayContext<'a> {
    pub frame: Rewriter<'a>,
    pub scratch: &'a mut Scratch,
}

impl<'a> RelayContext<'a> {
    #[inline(always)]
    pub fn new(context: &'a XdpContext, site: &'a Site, scratch: &'a mut Scratch) -> Self {
        // SAFETY: it is borrowed. The compiler must not tell the verifier what was stored.
        let tags = unsafe { (&raw const scratch.tags).read_volatile() };
        let offset = link_length(tags.into());
        Self {
            frame: Rewriter {
                context,
                site,
                offset,
            },
            scratch,
        }
    }

    /// Whether the frame's headers can be changed. If not, the daemon hears of it.
    #[inline(always)]
    pub fn can_rewrite(&self) -> bool {
        let context = self.frame.context;
        let is_split = WholeFrame::of(context).has_split_headers();
        if is_split {
            self.frame
                .site
                .splitting_interface
                .set(context.ingress_ifindex() as u64);
        }
        !is_split
    }

    /// Remembers who has brought a client's segment. It rarely changes, and all CPUs read it.
    #[inline(always)]
    fn note_router(&self) {
        if let Some(path) = self.frame.path() {
            let router = self.frame.site.router_beside(path);
            if router.get() != path.0 {
                router.set(path.0);
            }
        }
    }

    #[inline(never)]
    pub fn read_segment(&mut self, offset: usize) -> bool {
        let Some(segment) = Segment::at(&Buffer::of(self.frame.context), offset) else {
            return false;
        };
        self.scratch.segment = segment;
        true
    }

    #[inline(always)]
    fn fits(&self) -> bool {
        self.scratch.segment.length <= self.frame.inner_mtu()
    }

    #[inline(always)]
    fn begin_delivery(&mut self, holder: u64) -> Outcome {
        if self.fits() {
            return if self.frame.add_headroom() {
                self.deliver(holder)
            } else {
                Outcome::Drop
            };
        }

        increment(self.scratch.slot, Counter::TooBig);
        self.sample(Verdict::TooBig, 0);
        Outcome::TooBig
    }

    #[inline(always)]
    fn begin_search(&mut self) -> Outcome {
        let now = now();
        if let Some(seen_at) = felis_unclaimed.get_ptr_mut(self.scratch.segment.flow) {
            // SAFETY: it is one word, and either of two CPUs' readings will do.
            let seen_at = unsafe { &mut *seen_at };
            if now < *seen_at + UNCLAIMED_NANOSECONDS {
                *seen_at = now;
                return Outcome::Continue;
            }
        }

        let first = self.first_to_ask(now);
        if first >= NO_NODE {
            return if self.frame.site.is_in_grace(now) {
                Outcome::Drop
            } else {
                Outcome::Continue
            };
        }

        // The client is told of the MTU only once there is a holder, so an excerpt goes to find
        // one.
        self.scratch.is_trimmed = !self.fits();
        if self.scratch.is_trimmed && !self.frame.trim(self.scratch.segment.length)
            || !self.frame.add_headroom()
        {
            return Outcome::Drop;
        }
        self.send(first, Kind::Offer)
    }

    #[inline(always)]
    fn first_to_ask(&self, now: u64) -> u64 {
        let site = self.frame.site;
        let first = site.first_live.get();
        if first < NO_NODE && !site.pay_for_search(now) {
            increment(self.scratch.slot, Counter::OverBudget);
            return NO_NODE;
        }
        first
    }

    /// Takes a node's answer, and sends the segment on or ends the search.
    #[inline(always)]
    pub fn follow(&mut self, answer: Kind, node: u64, is_closed: bool) -> Outcome {
        let site = self.frame.site;
        let flow = &self.scratch.segment.flow;
        let next = match answer {
            Kind::Claim => {
                site.refund_search();
                felis_holders.insert(flow, node, 0).ok();
                return if self.scratch.is_trimmed {
                    self.drop_too_big()
                } else {
                    self.deliver(node)
                };
            }
            Kind::Return => {
                felis_holders.remove(flow).ok();
                self.first_to_ask(now())
            }
            _ => site.node(node).map_or(NO_NODE, |node| node.next_live.get()),
        };
        if next < NO_NODE {
            return self.send(next, Kind::Offer);
        }

        let now = now();
        if site.is_in_grace(now) {
            return Outcome::Drop;
        }
        increment(self.scratch.slot, Counter::Unclaimed);
        // A node that drops it does not end the connection, whose holder may yet be heard.
        if !is_closed {
            felis_unclaimed.insert(flow, now, 0).ok();
        }
        if self.scratch.is_trimmed {
            Outcome::Drop
        } else {
            self.deliver_locally(if is_closed {
                Verdict::Withdrawn
            } else {
                Verdict::Passed
            })
        }
    }

    /// Drops a trimmed segment whose holder has been found. The client sends it again, and is then
    /// told what fits.
    #[inline(always)]
    fn drop_too_big(&self) -> Outcome {
        increment(self.scratch.slot, Counter::TooBig);
        self.sample(Verdict::TooBig, self.frame.overhead());
        Outcome::Drop
    }

    #[inline(always)]
    fn deliver(&mut self, holder: u64) -> Outcome {
        increment(self.scratch.slot, Counter::RelayedOut);
        self.sample(Verdict::RelayedOut, self.frame.overhead());
        self.send(holder, Kind::Deliver)
    }

    #[inline(always)]
    fn client_length(&self) -> u64 {
        self.frame.offset as u64 + u64::from(self.scratch.segment.length)
    }

    #[inline(always)]
    fn sample(&self, verdict: Verdict, encap_length: u16) {
        sampling::offer(
            self.frame.context,
            self.scratch.slot,
            verdict,
            self.client_length(),
            encap_length,
        );
    }

    #[inline(always)]
    pub fn deliver_locally(&mut self, verdict: Verdict) -> Outcome {
        self.scratch.verdict = verdict;
        Outcome::Decapsulate
    }

    #[inline(always)]
    pub fn send(&mut self, node: u64, kind: Kind) -> Outcome {
        let carried = if self.scratch.is_trimmed {
            EXCERPT
        } else {
            self.scratch.segment.length
        };
        self.scratch.request = EncapRequest {
            node,
            came_from_third_node: self.scratch.is_sender_on_link && node != self.scratch.sender,
            unsigned: EncapHeader::unsigned(kind, self.scratch.hops),
            words: self.scratch.segment.flow.words(),
            length: carried.wrapping_add(self.frame.overhead()),
        };
        Outcome::Encapsulate
    }
}
