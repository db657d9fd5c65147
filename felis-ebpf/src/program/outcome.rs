//! What the relay has decided for a packet, and carrying that out.

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS, XDP_TX},
        xdp_md,
    },
    programs::XdpContext,
};
use felis_ebpf::{
    client_packet::{ClientPacket, Role},
    counters::Counter,
    site::NodeSet,
    sources::ListMatch,
    tap::Verdict,
};

use crate::{
    checksum::felis_is_intact,
    counters::{count, count_with_bytes, increment},
    deferred::defer_delivery,
    maps::{filter_of, root},
    relay_context::RelayContext,
    sources,
};

/// The steps that take much of the BPF stack are left for `action`, which is called from higher up.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Outcome {
    /// The packet is treated as it would be without a site.
    Continue,
    /// The same, except that it passes a withdrawn VIP, since its connection is held here.
    Held,
    /// The flow table is not sure who holds the connection.
    FindHolder,
    /// The packet is the daemon's, and goes to the stack uncounted.
    Pass,
    /// The wrapped packet ends here, by the scratch space's verdict.
    Decapsulate,
    /// The scratch space has an `EncapRequest`.
    Encapsulate,
    /// The packet is too big for the node of that request.
    TooBig,
    Drop,
}

impl Outcome {
    /// Finishes the packet and returns its XDP action, unless it is treated as without a site.
    #[inline(always)]
    pub fn action(self, context: &XdpContext) -> Option<u32> {
        match self {
            Self::Continue | Self::Held | Self::FindHolder => None,
            Self::Pass => Some(XDP_PASS),
            Self::Encapsulate => Some(felis_encapsulate(context.ctx)),
            Self::Decapsulate => Some(felis_decapsulate(context.ctx)),
            Self::TooBig if felis_defer_oversize(context.ctx) == 0 => Some(XDP_DROP),
            Self::TooBig => Some(felis_reply_too_big(context.ctx)),
            Self::Drop => Some(XDP_DROP),
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_encapsulate(context: *mut xdp_md) -> u32 {
    let context = &XdpContext::new(context);
    RelayContext::of(context)
        .and_then(|relay| relay.frame.encapsulate(&relay.scratch.request))
        .map_or(XDP_DROP, |()| XDP_TX)
}

/// Counts a relayed packet that ends here, and unwraps it for the stack.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_decapsulate(context: *mut xdp_md) -> u32 {
    let context = &XdpContext::new(context);
    let Some(relay) = RelayContext::of(context) else {
        return XDP_DROP;
    };
    let (slot, wrapping) = (relay.scratch.slot, relay.scratch.wrapping);
    // A fragment's packet was checked before it was cut.
    let is_fragment = wrapping > relay.frame.overhead();
    if !is_fragment && felis_is_intact(context.ctx, relay.frame.offset + usize::from(wrapping)) == 0
    {
        relay.discard(Counter::Corrupt, Verdict::Corrupt, wrapping);
        return XDP_DROP;
    }

    let length = relay.scratch.outer_length.wrapping_sub(wrapping);
    let length = relay.frame.offset as u64 + u64::from(length);
    let verdict = relay.scratch.verdict;
    if verdict == Verdict::RelayedIn {
        // The node that sent it has applied its own blocks, which need not be this node's.
        let (target, flow) = (relay.scratch.target, &relay.scratch.packet.flow);
        if sources::judge(target, filter_of(target), flow.client, flow.is_ipv6) == ListMatch::Denied
        {
            count_with_bytes(
                slot,
                Counter::FilteredBySource,
                Counter::FilteredBytes,
                length,
            );
            relay.sample(Verdict::Source, relay.frame.overhead());
            return XDP_DROP;
        }
        increment(slot, Counter::RelayedIn);
    }
    count(slot, verdict.is_drop(), length);
    relay.sample(verdict, relay.frame.overhead());
    if !verdict.is_drop()
        && relay
            .frame
            .decapsulate(&relay.scratch.packet.flow, wrapping)
    {
        XDP_PASS
    } else {
        XDP_DROP
    }
}

/// Has the daemon deliver a packet in fragments. Returns 1 if the client is to be told.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_defer_oversize(context: *mut xdp_md) -> u32 {
    let context = &XdpContext::new(context);
    let Some(relay) = RelayContext::of(context) else {
        return 0;
    };
    let RelayContext { frame, scratch } = &relay;
    let ClientPacket {
        flow, length, role, ..
    } = &scratch.packet;
    if felis_is_intact(context.ctx, frame.offset) == 0 {
        relay.discard(Counter::Corrupt, Verdict::Corrupt, 0);
        return 0;
    }

    let holder = scratch.request.node;
    let is_delivered = !NodeSet(root().site.outdated.get()).contains(holder)
        && defer_delivery(context, frame.offset, (*length).into(), holder).is_some();
    increment(scratch.slot, Counter::TooBig);
    if is_delivered {
        relay.count_relayed_out();
    }
    relay.sample(
        if is_delivered {
            Verdict::RelayedOut
        } else {
            Verdict::TooBig
        },
        0,
    );

    // No error is sent about an error. QUIC clients keep to the size that they have probed, and
    // their kernels would refuse it after one.
    (*role != Role::Error && !flow.is_udp).into()
}

/// Turns the packet into an ICMP error that tells the client to send smaller ones.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_reply_too_big(context: *mut xdp_md) -> u32 {
    let context = &XdpContext::new(context);
    let Some(RelayContext { frame, scratch }) = RelayContext::of(context) else {
        return XDP_DROP;
    };
    if frame.trim(scratch.packet.length) && frame.make_too_big(&scratch.packet.flow) {
        XDP_TX
    } else {
        XDP_DROP
    }
}
