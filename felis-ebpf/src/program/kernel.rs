//! What the program asks of the kernel: the time, and whether a socket is there.

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_CLOSE, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT},
    helpers::generated::{
        bpf_ktime_get_ns, bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release, bpf_skc_lookup_tcp,
    },
    programs::XdpContext,
};
use felis_ebpf::client_packet::Flow;

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: it takes nothing.
    unsafe { bpf_ktime_get_ns() }
}

#[derive(Clone, Copy)]
pub enum Sockets {
    /// TCP sockets, including those that are half open.
    AnyTcp,
    Tcp,
    Udp,
}

/// Whether this host has a connected socket for `flow`. One that listens or is in TIME-WAIT does
/// not count.
#[inline(always)]
pub fn is_connected(context: &XdpContext, among: Sockets, flow: &Flow) -> bool {
    let ipv4 = [flow.client.words()[0], flow.vip.words()[0], flow.ports];
    let look_up = |tuple: *const u32, length| {
        let namespace = i64::from(BPF_F_CURRENT_NETNS).cast_unsigned();
        let tuple = tuple.cast_mut().cast();
        // SAFETY: the kernel only reads `length` bytes of the tuple.
        unsafe {
            let context = context.ctx.cast();
            match among {
                Sockets::AnyTcp => bpf_skc_lookup_tcp(context, tuple, length, namespace, 0),
                Sockets::Tcp => bpf_sk_lookup_tcp(context, tuple, length, namespace, 0),
                Sockets::Udp => bpf_sk_lookup_udp(context, tuple, length, namespace, 0),
            }
        }
    };
    let socket = if flow.is_ipv6 {
        look_up(core::ptr::from_ref(flow).cast(), 36)
    } else {
        look_up(ipv4.as_ptr(), 12)
    };
    if socket.is_null() {
        return false;
    }

    // SAFETY: the lookup has given us a reference, which ends here.
    unsafe {
        let state = (*socket).state;
        bpf_sk_release(socket.cast());
        !matches!(state, BPF_TCP_LISTEN | BPF_TCP_CLOSE | BPF_TCP_TIME_WAIT)
    }
}
