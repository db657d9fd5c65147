//! The sockets on this node's address in the site.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
};

use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;

use crate::host::socket;

pub struct Sockets {
    pub own: SocketAddr,
    pub receiver: UdpSocket,
    /// A socket for each node. Packets that wait for a dead node's hardware address would fill a
    /// buffer that they shared.
    senders: BTreeMap<IpAddr, Socket>,
}

impl Sockets {
    pub fn open(own: SocketAddr, nodes: impl Iterator<Item = IpAddr>) -> io::Result<Self> {
        let new_socket = || Socket::new(Domain::for_address(own), Type::DGRAM.nonblocking(), None);

        // A predecessor may not have closed its own yet.
        let receiver = new_socket()?;
        receiver.set_reuse_port(true)?;
        receiver.bind(&own.into())?;

        let mut senders = BTreeMap::new();
        for node in nodes {
            let sender = new_socket()?;
            socket::never_fragment(&sender, node)?;
            sender.bind(&SocketAddr::new(own.ip(), 0).into())?;
            senders.insert(node, sender);
        }
        Ok(Self {
            own,
            receiver: UdpSocket::from_std(receiver.into())?,
            senders,
        })
    }

    pub fn send(&self, packet: &[u8], node: IpAddr) -> io::Result<()> {
        let sender = self.senders.get(&node).ok_or(io::ErrorKind::NotFound)?;
        match sender.send_to(packet, &SocketAddr::new(node, self.own.port()).into()) {
            // If sending fails, the node's silence shows it.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            result => result.map(|_| ()),
        }
    }
}
