//! An interface cannot have a program in both XDP modes, so a change of mode leaves it without the
//! filter for a moment. This tc program keeps the stack from resetting relayed connections then.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC},
    programs::TcContext,
};
use felis_ebpf::{
    ip::RawAddress,
    maps::Flags,
    packet::{ETHER_IPV4, ETHER_IPV6, ETHERNET_LENGTH},
};

use crate::{
    kernel::now,
    maps::{flags_of, root, target_of},
};

/// Drops the packets to VIPs that keep connections. It ends by itself, since before Linux 6.6 a tc
/// program outlives a daemon that dies.
#[inline(always)]
pub fn run(context: &TcContext) -> i32 {
    let is_kept = || flags_for(context).is_some_and(Flags::keeps_connections);
    if now() < root().site.gap_ends.get() && is_kept() {
        TC_ACT_SHOT
    } else {
        TC_ACT_UNSPEC
    }
}

/// The flags of the packet's destination. The kernel has taken a VLAN tag off by now.
#[inline(always)]
fn flags_for(context: &TcContext) -> Option<Flags> {
    let target = match context.load(ETHERNET_LENGTH - 2).ok()? {
        ETHER_IPV4 => {
            let address = context.load(ETHERNET_LENGTH + 16).ok()?;
            target_of(&RawAddress::from_ipv4(address), false)
        }
        ETHER_IPV6 => target_of(&context.load(ETHERNET_LENGTH + 24).ok()?, true),
        _ => return None,
    };
    flags_of(target.slot())
}
