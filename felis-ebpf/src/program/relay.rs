//! The ingress node's part of the relay: finding the node that holds a packet's connection.
//!
//! A packet is offered to one live node after another, and comes back from each. The first sure
//! claim ends the search, and otherwise the best one wins. The packet reaches a stack that has made
//! no claim only if every node that might hold the connection has declined.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    claim::Claim,
    client_packet::Role,
    counters::Counter,
    encap::Kind,
    search::Findings,
    site::{NO_NODE, NodeSet},
    tap::Verdict,
};

use crate::{
    counters::increment,
    deferred::defer_search,
    flows::{self, Flows, felis_claim, felis_note_claim, felis_record},
    maps::scratch,
    outcome::Outcome,
    relay_context::RelayContext,
};

/// Decides where a packet from a client goes. `is_closed` is whether a withdrawal would drop it.
/// Neither step calls the other, since the stack has no room for both.
#[inline(always)]
pub fn route(context: &XdpContext, link_length: usize, slot: u32, is_closed: bool) -> Outcome {
    match felis_route(context.ctx, link_length, slot, is_closed.into()) {
        Outcome::FindHolder => felis_find_holder(context.ctx, is_closed.into()),
        outcome => outcome,
    }
}

/// Decides by the flow table alone. Nearly every packet ends here, so all its steps are inline.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_route(
    context: *mut xdp_md,
    link_length: usize,
    slot: u32,
    is_closed: u32,
) -> Outcome {
    let context = &XdpContext::new(context);
    let Some(scratch) = scratch() else {
        return Outcome::Continue;
    };
    if !flows::read_packet(context, link_length, scratch) || !flows::is_kept(&scratch.packet, slot)
    {
        return Outcome::Continue;
    }
    scratch.link_length = link_length.to_le_bytes()[0];
    scratch.slot = slot;
    let opens = scratch.packet.role == Role::Opens;
    if opens && is_closed != 0 {
        return Outcome::Continue;
    }

    let Some(mut relay) = RelayContext::of(context) else {
        return Outcome::Drop;
    };
    flows::make_keys(relay.scratch);
    if opens || flows::claim(relay.scratch, || false) == Claim::SURE {
        flows::record(relay.scratch);
        return Outcome::Held;
    }

    relay.scratch.hops = 0;
    relay.scratch.is_trimmed = false;
    relay.scratch.is_sender_on_link = false;
    // A SYN makes this node forget the holder, so no newer socket here can have the connection.
    let findings = relay.findings();
    if findings.claim != Claim::SURE {
        return Outcome::FindHolder;
    } else if !findings.is_fresh {
        felis_note_claim(findings.node, Claim::SURE.0);
    }
    relay.begin_delivery(findings.node)
}

#[inline(always)]
fn hold() -> Outcome {
    felis_record();
    Outcome::Held
}

/// Decides for a packet of whose holder the flow table is not sure, or starts a search.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_find_holder(context: *mut xdp_md, is_closed: u32) -> Outcome {
    let own = Claim(felis_claim(context));
    let context = &XdpContext::new(context);
    let Some(mut relay) = RelayContext::of(context) else {
        return Outcome::Drop;
    };
    let site = relay.frame.site;
    let findings = relay.findings();
    if own >= Claim::PRESUMED || findings.is_unclaimed && own > Claim::NONE {
        return hold();
    } else if findings.is_unclaimed {
        return Outcome::Continue;
    }

    let first = relay.nodes_to_ask().first();
    let obstacle = if first >= NO_NODE {
        if !site.is_in_doubt() {
            return if own > Claim::NONE {
                hold()
            } else {
                Outcome::Continue
            };
        }
        Counter::InDoubt
    } else if relay.can_rewrite() && (site.pay_for_search() || findings.claim > Claim::NONE) {
        // The budget is for strays, so it never stops a connection that some node has claimed.
        return relay.begin_search(first);
    } else {
        defer_search(&relay.scratch.search);
        Counter::OverBudget
    };

    if own >= Claim::LIKELY {
        hold()
    } else if is_closed != 0 {
        Outcome::Continue
    } else {
        relay.discard(obstacle, Verdict::InDoubt, 0)
    }
}

/// Takes a node's answer, and sends the packet on or ends the search.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_follow(context: *mut xdp_md, is_closed: u32) -> Outcome {
    let context = &XdpContext::new(context);
    let Some(mut relay) = RelayContext::of(context) else {
        return Outcome::Drop;
    };
    let (answer, sender) = (relay.scratch.encap_header, relay.scratch.sender);
    let claim = Claim::with_doubt(answer.detail());
    let findings = relay.findings();
    let mut nodes = relay.nodes_to_ask().after(sender);
    match answer.kind() {
        Some(Kind::Claim) if claim == Claim::SURE => return relay.end_search_at(sender, claim),
        // A claim cannot be noted beside a holder, so the search must not conclude without it.
        Some(Kind::Claim) if findings.claim == Claim::SURE => {
            return relay.end_search_at(findings.node, Claim::SURE);
        }
        Some(Kind::Claim) if claim > findings.claim => {
            felis_note_claim(sender, claim.0);
        }
        Some(Kind::Return) => {
            // Another packet's search may be under way, and must not lose what it has found.
            if findings.node == sender && answer.detail() == 0 {
                relay.scratch.search.forget(&Flows);
            } else if findings.node == sender {
                felis_note_claim(sender, claim.0);
            }
            // This search goes on even if the budget is spent.
            relay.frame.site.pay_for_search();
            nodes = relay.nodes_to_ask();
        }
        _ => {}
    }

    match nodes.first() {
        NO_NODE.. => conclude(context, is_closed),
        next => relay.send(next, Kind::Offer, 0),
    }
}

/// Ends a search in which no node was sure.
#[inline(always)]
fn conclude(context: &XdpContext, is_closed: u32) -> Outcome {
    let own = Claim(felis_claim(context.ctx));
    let Some(mut relay) = RelayContext::of(context) else {
        return Outcome::Drop;
    };
    let site = relay.frame.site;
    let Findings {
        node, claim: other, ..
    } = relay.findings();

    if own.max(other) < Claim::LIKELY && site.is_in_doubt() {
        return relay.discard(Counter::InDoubt, Verdict::InDoubt, relay.frame.overhead());
    } else if other > own {
        return relay.end_search_at(node, other);
    } else if own > Claim::NONE {
        site.refund_search();
        felis_record();
        return relay.unwrap(Verdict::Passed);
    }

    increment(relay.scratch.slot, Counter::Unclaimed);
    if is_closed != 0 {
        // A node that drops it does not end the connection, whose holder may yet be heard.
        return relay.unwrap(Verdict::Withdrawn);
    }
    relay.scratch.search.note_unclaimed(&Flows);
    relay.unwrap(Verdict::Passed)
}

impl RelayContext<'_> {
    #[inline(always)]
    fn nodes_to_ask(&self) -> NodeSet {
        self.frame
            .site
            .nodes_to_ask(self.scratch.packet.flow.is_udp)
    }

    #[inline(always)]
    fn findings(&self) -> Findings {
        self.scratch.search.findings(&Flows, self.nodes_to_ask())
    }

    /// Remembers who has brought a client's packet. It rarely changes, and all CPUs read it.
    #[inline(always)]
    fn note_router(&self) {
        if let Some(path) = self.frame.path() {
            let router = self.frame.site.router_beside(path);
            if router.get() != path.0 {
                router.set(path.0);
            }
        }
    }

    #[inline(always)]
    fn begin_delivery(&mut self, holder: u64) -> Outcome {
        if !self.can_rewrite() {
            return self.discard(Counter::InDoubt, Verdict::InDoubt, 0);
        }
        self.note_router();
        if !self.fits() {
            self.scratch.request.node = holder;
            Outcome::TooBig
        } else if self.frame.add_headroom() {
            self.deliver(holder, Claim::SURE)
        } else {
            Outcome::Drop
        }
    }

    #[inline(always)]
    fn begin_search(&mut self, first: u64) -> Outcome {
        self.note_router();
        // Only a packet that has a holder is worth fragments, so an excerpt goes to find one.
        self.scratch.is_trimmed = !self.fits();
        if self.scratch.is_trimmed && !self.frame.trim(self.scratch.packet.length)
            || !self.frame.add_headroom()
        {
            return Outcome::Drop;
        }
        self.send(first, Kind::Offer, 0)
    }

    #[inline(always)]
    fn end_search_at(&mut self, holder: u64, claim: Claim) -> Outcome {
        self.frame.site.refund_search();
        felis_note_claim(holder, Claim::SURE.0);
        // A weak claimant needs even an excerpt, from which it learns that it is the holder.
        if self.scratch.is_trimmed && claim == Claim::SURE {
            self.discard(Counter::TooBig, Verdict::TooBig, self.frame.overhead())
        } else {
            self.deliver(holder, claim)
        }
    }

    #[inline(always)]
    fn deliver(&mut self, holder: u64, claim: Claim) -> Outcome {
        self.count_relayed_out();
        self.sample(Verdict::RelayedOut, self.frame.overhead());
        self.send(holder, Kind::Deliver, (claim != Claim::SURE).into())
    }
}
