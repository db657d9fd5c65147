//! BFD's sockets (RFC 5881, sections 4 and 5; RFC 5883, section 5).

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io::{self, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    os::fd::AsRawFd,
};

use anyhow::{Result, bail};
use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt,
};
use socket2::{Domain, Socket, Type};

use crate::{config::Neighbor, host};

/// Where the neighbors' packets arrive: a socket for each family and port that is in use.
pub struct Listeners(BTreeMap<SocketAddr, UdpSocket>);

impl Listeners {
    pub fn bind(neighbors: &[Neighbor]) -> Result<Self> {
        let mut sockets = BTreeMap::new();
        for neighbor in neighbors {
            let Some(bfd) = neighbor.bfd else { continue };
            let address = SocketAddr::new(host::unspecified_like(neighbor.address.ip), bfd.port);
            if let Entry::Vacant(entry) = sockets.entry(address) {
                entry.insert(listen(address)?);
            }
        }
        Ok(Self(sockets))
    }

    /// Other handles on the same sockets.
    pub fn try_clone(&self) -> io::Result<Self> {
        let sockets = self
            .0
            .iter()
            .map(|(address, socket)| Ok((*address, socket.try_clone()?)));
        sockets.collect::<io::Result<_>>().map(Self)
    }

    /// Registers them with the current runtime.
    pub(super) fn register(self) -> io::Result<Vec<Listener>> {
        let listeners = self.0.into_iter().map(|(address, socket)| {
            Ok(Listener {
                port: address.port(),
                socket: tokio::net::UdpSocket::from_std(socket)?,
            })
        });
        listeners.collect()
    }
}

pub(super) struct Listener {
    pub port: u16,
    pub socket: tokio::net::UdpSocket,
}

fn listen(address: SocketAddr) -> Result<UdpSocket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::DGRAM.nonblocking(),
        None,
    )?;
    if address.is_ipv4() {
        setsockopt(&socket, sockopt::Ipv4RecvTtl, &true)?;
    } else {
        socket.set_only_v6(true)?;
        setsockopt(&socket, sockopt::Ipv6RecvHopLimit, &true)?;
    }

    // No SO_REUSEADDR: two daemons on one port would each get some of the other's packets.
    match socket.bind(&address.into()) {
        Ok(()) => Ok(socket.into()),
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => bail!(
            "cannot listen for BFD on {address}: another program, such as this host's routing \
             daemon, holds the port. Switch BFD off there or in bgp.neighbors[].bfd, or set \
             another bfd.port at both ends"
        ),
        Err(error) => bail!("cannot listen for BFD on {address}: {error}"),
    }
}

/// A session's own socket, on a port from 49152 up that it keeps.
pub fn sender(mut source: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(source), Type::DGRAM.nonblocking(), None)?;
    host::set_ttl(&socket, source.ip(), u8::MAX)?;
    host::mark_as_network_control(&socket, source.ip())?;
    source.set_port(fastrand::u16(49152..));
    socket.bind(&source.into())?;
    Ok(socket.into())
}

pub struct Datagram {
    pub from: SocketAddr,
    pub ttl: u8,
    pub length: usize,
}

pub fn receive(socket: &impl AsRawFd, buffer: &mut [u8]) -> io::Result<Datagram> {
    let mut buffers = [IoSliceMut::new(buffer)];
    let mut control = nix::cmsg_space!(libc::c_int);
    let message = recvmsg::<SockaddrStorage>(
        socket.as_raw_fd(),
        &mut buffers,
        Some(&mut control),
        MsgFlags::empty(),
    )?;
    let ttl = message.cmsgs()?.find_map(|message| match message {
        ControlMessageOwned::Ipv4Ttl(ttl) | ControlMessageOwned::Ipv6HopLimit(ttl) => {
            u8::try_from(ttl).ok()
        }
        _ => None,
    });
    let from = message.address.and_then(|from| {
        from.as_sockaddr_in()
            .map(|from| SocketAddr::from(*from))
            .or(from.as_sockaddr_in6().map(|from| (*from).into()))
    });
    Ok(Datagram {
        from: from.ok_or(io::ErrorKind::InvalidData)?,
        ttl: ttl.unwrap_or(0),
        length: message.bytes,
    })
}
