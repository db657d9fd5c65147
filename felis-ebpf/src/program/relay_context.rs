//! A client's packet that is being relayed: its frame, and what is known of it.

use aya_ebpf::programs::XdpContext;
use felis_ebpf::{
    client_packet::EXCERPT,
    counters::Counter,
    encap::{EncapHeader, Kind},
    tap::Verdict,
};

use crate::{
    counters::{count_with_bytes, increment},
    maps::{EncapRequest, Scratch, root, scratch},
    outcome::Outcome,
    rewrite::Rewriter,
    sampling,
    whole_frame::WholeFrame,
};

pub struct RelayContext<'a> {
    pub frame: Rewriter<'a>,
    pub scratch: &'a mut Scratch,
}

impl<'a> RelayContext<'a> {
    /// The scratch space must have the frame's `link_length`.
    #[inline(always)]
    pub fn of(context: &'a XdpContext) -> Option<Self> {
        let scratch = scratch()?;
        // SAFETY: it is borrowed. The compiler must not tell the verifier what was stored.
        let link_length = unsafe { (&raw const scratch.link_length).read_volatile() };
        let frame = Rewriter {
            context,
            site: &root().site,
            offset: link_length.into(),
        };
        Some(Self { frame, scratch })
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

    #[inline(always)]
    pub fn fits(&self) -> bool {
        self.scratch.packet.length <= self.frame.inner_mtu()
    }

    /// The length of the frame as the client sent it.
    #[inline(always)]
    fn client_length(&self) -> u64 {
        self.frame.offset as u64 + u64::from(self.scratch.packet.length)
    }

    #[inline(always)]
    pub fn count_relayed_out(&self) {
        let (slot, length) = (self.scratch.slot, self.client_length());
        count_with_bytes(slot, Counter::RelayedOut, Counter::RelayedOutBytes, length);
    }

    #[inline(always)]
    pub fn sample(&self, verdict: Verdict, encap_length: u16) {
        sampling::offer(
            self.frame.context,
            self.scratch.slot,
            verdict,
            self.client_length(),
            encap_length,
        );
    }

    /// Counts the packet as dropped by the relay.
    #[inline(always)]
    pub fn discard(&self, counter: Counter, verdict: Verdict, encap_length: u16) -> Outcome {
        increment(self.scratch.slot, counter);
        self.sample(verdict, encap_length);
        Outcome::Drop
    }

    /// Ends a wrapped packet here. An excerpt is dropped, and the client sends the packet again.
    #[inline(always)]
    pub fn unwrap(&mut self, verdict: Verdict) -> Outcome {
        self.scratch.verdict = verdict;
        self.scratch.wrapping = self.frame.overhead();
        if self.scratch.is_trimmed {
            Outcome::Drop
        } else {
            Outcome::Decapsulate
        }
    }

    /// Sends a packet that has its headroom.
    #[inline(always)]
    pub fn send(&mut self, node: u64, kind: Kind, detail: u8) -> Outcome {
        let carried = if self.scratch.is_trimmed {
            EXCERPT
        } else {
            self.scratch.packet.length
        };
        self.scratch.request = EncapRequest {
            node,
            came_from_third_node: self.scratch.is_sender_on_link && node != self.scratch.sender,
            unsigned: EncapHeader::unsigned(kind, self.scratch.hops, detail),
            words: self.scratch.packet.flow.words(),
            length: carried.wrapping_add(self.frame.overhead()),
        };
        Outcome::Encapsulate
    }
}
