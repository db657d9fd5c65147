//! Asking the kernel about other programs' sockets, through `sock_diag`(7).

use std::{io, net::SocketAddr};

use netlink_packet_sock_diag::{
    SockDiagMessage,
    constants::{AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP},
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use rtnetlink::sys::protocols::NETLINK_SOCK_DIAG;

use super::netlink_dump;
use crate::config::Transport;

/// Whether a socket on `[::]:port` has `IPV6_V6ONLY` off. `None` if the kernel does not tell.
pub fn has_dual_stack_wildcard(port: u16, transport: Transport) -> Option<bool> {
    let (protocol, states) = match transport {
        Transport::Tcp => (IPPROTO_TCP, StateFlags::LISTEN),
        Transport::Udp => (IPPROTO_UDP, StateFlags::CLOSE),
    };
    let query = InetRequest {
        family: AF_INET6,
        protocol,
        extensions: ExtensionFlags::empty(),
        states,
        socket_id: SocketId {
            source_port: port,
            ..SocketId::new_v6()
        },
    };

    let mut answer = None;
    dump(query, |socket| {
        if socket.header.socket_id.source_address.is_unspecified() {
            let is_dual_stack = socket.nlas.contains(&Nla::SkV6Only(false));
            answer = answer.max(Some(is_dual_stack));
        }
    })
    .ok()?;
    answer
}

/// Goes through the TCP sockets over which either end may still send, with the local and the remote
/// address of each.
pub(super) fn for_each_connected(mut visit: impl FnMut(SocketAddr, SocketAddr)) -> io::Result<()> {
    for (family, socket_id) in [
        (AF_INET, SocketId::new_v4()),
        (AF_INET6, SocketId::new_v6()),
    ] {
        let query = InetRequest {
            family,
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::empty(),
            states: StateFlags::ESTABLISHED
                | StateFlags::CLOSE_WAIT
                | StateFlags::FIN_WAIT1
                | StateFlags::LAST_ACK,
            socket_id,
        };
        dump(query, |socket| {
            let id = &socket.header.socket_id;
            visit(
                (id.source_address.to_canonical(), id.source_port).into(),
                (id.destination_address.to_canonical(), id.destination_port).into(),
            );
        })?;
    }
    Ok(())
}

fn dump(query: InetRequest, mut visit: impl FnMut(&InetResponse)) -> io::Result<()> {
    netlink_dump::run(
        NETLINK_SOCK_DIAG,
        SockDiagMessage::InetRequest(query),
        |message| {
            if let SockDiagMessage::InetResponse(socket) = message {
                visit(&socket);
            }
        },
    )
}
