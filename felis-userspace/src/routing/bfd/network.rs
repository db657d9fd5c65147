//! BFD's sockets (RFC 5881, sections 4 and 5; RFC 5883, section 5).
//!
//! Each session hears on a socket of its own, to which the kernel gives only what comes from the
//! neighbor to the session's address. All else on the port goes to a listening socket, whose filter
//! drops it there, unless it has crossed no router and names a session.

use std::{
    collections::BTreeSet,
    io,
    net::{SocketAddr, UdpSocket},
};

use anyhow::{Result, bail};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;

use super::packet;
use crate::{
    config::Neighbor,
    host::{Endpoints, SocketFilter, socket},
};

/// The addresses to listen on for these neighbors.
pub fn listen_addresses(neighbors: &[Neighbor]) -> BTreeSet<SocketAddr> {
    let addresses = neighbors.iter().filter_map(|neighbor| {
        Some(SocketAddr::new(
            neighbor.address.family().unspecified(),
            neighbor.bfd?.port,
        ))
    });
    addresses.collect()
}

fn admit(socket: &Socket, address: SocketAddr, discriminators: &[u32]) -> io::Result<()> {
    let filter = SocketFilter::new(address.ip()).ttl_is_255();
    filter
        .payload_word_among(packet::YOUR_DISCRIMINATOR_OFFSET, discriminators)
        .attach(socket)
}

fn datagram_socket(like: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(like), Type::DGRAM.nonblocking(), None)
}

pub fn listen(address: SocketAddr) -> Result<UdpSocket> {
    let socket = datagram_socket(address)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    admit(&socket, address, &[])?;

    match socket.bind(&address.into()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => bail!(
            "cannot listen for BFD on {address}: another program, such as this host's routing \
             daemon, holds the port. Switch BFD off there or in bgp.neighbors[].bfd, or set \
             another bfd.port at both ends"
        ),
        Err(error) => bail!("cannot listen for BFD on {address}: {error}"),
    }
    // Only now, so that the sessions' sockets can share the port and a second daemon cannot.
    socket.set_reuse_port(true)?;
    Ok(socket.into())
}

pub struct Receiver(pub(super) tokio::net::UdpSocket);

impl Receiver {
    pub(super) fn listening(socket: UdpSocket, discriminators: &[u32]) -> io::Result<Self> {
        admit(
            &SockRef::from(&socket),
            socket.local_addr()?,
            discriminators,
        )?;
        Ok(Self(tokio::net::UdpSocket::from_std(socket)?))
    }

    /// Takes a packet, if there is one. It asks the kernel even if tokio has not heard of a packet
    /// yet.
    pub fn take<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let mut receive = || Ok(rustix::io::read(&self.0, &mut *buffer)?);
        // The second call only clears readiness.
        let length = receive().or_else(|_| self.0.try_io(Interest::READABLE, receive));
        buffer.get(..length.ok()?)
    }

    pub async fn readable(&self) {
        self.0.readable().await.ok();
    }
}

/// One session's sockets.
pub(super) struct Channel {
    pub endpoints: Endpoints,
    pub receiver: Receiver,
    /// The sending socket, on a port from 49152 up, which it keeps.
    pub sender: UdpSocket,
}

/// A `Channel` that is not registered with a runtime yet.
pub(super) struct IdleChannel {
    pub endpoints: Endpoints,
    pub receiver: UdpSocket,
    pub sender: UdpSocket,
}

impl IdleChannel {
    pub fn register(self) -> io::Result<Channel> {
        Ok(Channel {
            endpoints: self.endpoints,
            receiver: Receiver(tokio::net::UdpSocket::from_std(self.receiver)?),
            sender: self.sender,
        })
    }
}

impl Channel {
    pub fn open(endpoints: Endpoints, multihop: bool) -> io::Result<Self> {
        let Endpoints {
            mut local,
            mut remote,
        } = endpoints;
        let sender = datagram_socket(local)?;
        socket::set_ttl(&sender, local.ip(), u8::MAX)?;
        socket::mark_as_network_control(&sender, local.ip())?;
        local.set_port(fastrand::u16(49152..));
        sender.bind(&local.into())?;

        let receiver = datagram_socket(local)?;
        // A single-hop packet has crossed no router. Multihop ones start with any TTL.
        if !multihop {
            SocketFilter::new(local.ip())
                .ttl_is_255()
                .attach(&receiver)?;
        }
        receiver.set_reuse_port(true)?;
        local.set_port(remote.port());
        receiver.bind(&local.into())?;
        // From any of the neighbor's ports.
        remote.set_port(0);
        receiver.connect(&remote.into())?;

        IdleChannel {
            endpoints,
            receiver: receiver.into(),
            sender: sender.into(),
        }
        .register()
    }

    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.sender.send_to(bytes, self.endpoints.remote)
    }
}
