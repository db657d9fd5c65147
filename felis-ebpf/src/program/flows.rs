//! The flow table, for the packet in the scratch space.
//!
//! The steps are inline on the path that nearly every packet takes. Elsewhere they are global
//! functions, which the verifier checks only once.

use aya_ebpf::{bindings::xdp_md, programs::XdpContext};
use felis_ebpf::{
    claim::{self, Claim},
    client_packet::{ClientPacket, Role},
    flow_table::{self, Bucket, CAPACITY, FlowKey, FlowKeys, FlowTable, PAGE_BUCKETS},
    search::Search,
};

use crate::{
    kernel::{Sockets, is_connected},
    maps::{Scratch, felis_flows, felis_quic_ports, hidden, root, scratch},
    whole_frame::WholeFrame,
};

pub struct Flows;

impl FlowTable for Flows {
    #[inline(always)]
    fn bucket(&self, number: u32) -> Option<&Bucket> {
        let [bucket] = felis_flows.get_value(number / PAGE_BUCKETS, &(number % PAGE_BUCKETS))?;
        Some(bucket)
    }

    #[inline(always)]
    fn salt(&self) -> u64 {
        root().site.salt.get()
    }

    #[inline(always)]
    fn now(&self) -> u64 {
        root().site.seconds()
    }

    #[inline(always)]
    fn find(&self, key: FlowKey) -> u32 {
        hidden(flow_table::find(self, key).unwrap_or(CAPACITY))
    }

    #[inline(always)]
    fn victim(&self, key: FlowKey) -> u32 {
        felis_find_victim(key.0)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_find_victim(key: u64) -> u32 {
    flow_table::victim(&Flows, FlowKey(key)).unwrap_or(CAPACITY)
}

/// Parses the client's packet at `offset` into the scratch space, and returns whether there is one.
#[inline(always)]
pub fn read_packet(context: &XdpContext, offset: usize, scratch: &mut Scratch) -> bool {
    let packet = ClientPacket::at(&WholeFrame::of(context), offset);
    packet.map(|packet| scratch.packet = packet).is_some()
}

/// Whether the packet is TCP, or is to a port on which the slot has QUIC.
#[inline(always)]
pub fn is_kept(packet: &ClientPacket, slot: u32) -> bool {
    let port = packet.flow.vip_port();
    let has_port = |ports: &[u16; _]| port != 0 && ports.contains(&port);
    !packet.flow.is_udp || felis_quic_ports.get(slot).is_some_and(has_port)
}

/// Works out the packet's keys, which the functions below need.
#[inline(always)]
pub fn make_keys(scratch: &mut Scratch) {
    let ClientPacket { flow, identity, .. } = &scratch.packet;
    scratch.search = Search {
        keys: FlowKeys::of(flow, *identity),
        identity: *identity,
        is_quic: flow.is_udp.into(),
    };
}

/// This node's claim to the packet. `has_socket` is asked only where the table is not enough.
#[inline(always)]
pub fn claim(scratch: &Scratch, has_socket: impl FnOnce() -> bool) -> Claim {
    let (packet, keys) = (&scratch.packet, &scratch.search.keys);
    if packet.flow.is_udp {
        claim::quic_claim(&Flows, packet, keys)
    } else {
        claim::tcp_claim(&Flows, packet, keys, has_socket)
    }
}

/// Notes that the packet goes to this node's stack.
#[inline(always)]
pub fn record(scratch: &Scratch) {
    let (packet, keys) = (&scratch.packet, &scratch.search.keys);
    match packet.role {
        Role::Error => {}
        _ if packet.flow.is_udp => claim::record_quic(&Flows, packet, keys, scratch.slot),
        _ => claim::record_tcp(&Flows, packet, keys),
    }
}

/// `read_packet` and `make_keys`. Returns 1 if there is a packet.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_read_packet(context: *mut xdp_md, offset: usize) -> u32 {
    let Some(scratch) = scratch() else { return 0 };
    if !read_packet(&XdpContext::new(context), offset, scratch) {
        return 0;
    }
    make_keys(scratch);
    1
}

/// This node's `Claim` to the packet, by its table and its sockets.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_claim(context: *mut xdp_md) -> u32 {
    let context = &XdpContext::new(context);
    let Some(scratch) = scratch() else {
        return Claim::NONE.0;
    };
    claim(scratch, || {
        is_connected(context, Sockets::AnyTcp, &scratch.packet.flow)
    })
    .0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_record() -> u32 {
    if let Some(scratch) = scratch() {
        record(scratch);
    }
    0
}

/// Notes that a node has claimed the packet.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn felis_note_claim(node: u64, claim: u32) -> u32 {
    if let Some(scratch) = scratch() {
        scratch.search.note_claim(&Flows, node, Claim(claim));
    }
    0
}
