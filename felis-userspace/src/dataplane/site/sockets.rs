//! The sockets on this node's address in the site.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
};

use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;

use crate::host::socket;

/// Room for the answers of 63 nodes to a burst of lookups.
const RECEIVE_BUFFER: usize = 2 << 20;

pub struct Sockets {
    pub own: SocketAddr,
    pub receiver: UdpSocket,
    /// A socket for each node and uplink. Packets that wait for a dead neighbor's hardware address
    /// would fill a buffer that they shared.
    senders: BTreeMap<(IpAddr, Option<NonZeroU32>), Socket>,
}

impl Sockets {
    pub fn open(own: SocketAddr) -> io::Result<Self> {
        // A predecessor may not have closed its own yet.
        let receiver = new_socket(own)?;
        receiver.set_reuse_port(true)?;
        receiver.bind(&own.into())?;
        // Without the privilege, a burst only loses more answers.
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&receiver, RECEIVE_BUFFER).ok();
        Ok(Self {
            own,
            receiver: UdpSocket::from_std(receiver.into())?,
            senders: BTreeMap::new(),
        })
    }

    /// Sends by the interface with the index `uplink` or, without one, as the kernel chooses.
    pub fn send(
        &mut self,
        packet: &[u8],
        node: IpAddr,
        uplink: Option<NonZeroU32>,
    ) -> io::Result<()> {
        let sender = match self.senders.entry((node, uplink)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let sender = new_socket(self.own)?;
                socket::never_fragment(&sender, node)?;
                sender.bind_device_by_index_v4(uplink)?;
                sender.bind(&SocketAddr::new(self.own.ip(), 0).into())?;
                entry.insert(sender)
            }
        };
        match sender.send_to(packet, &SocketAddr::new(node, self.own.port()).into()) {
            // If sending fails, the node's silence shows it.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            result => result.map(|_| ()),
        }
    }

    /// Closes the sockets to a node that has left, or whose uplinks have changed.
    pub fn close_to(&mut self, node: IpAddr) {
        self.senders.retain(|(address, _), _| *address != node);
    }
}

fn new_socket(like: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(like), Type::DGRAM.nonblocking(), None)
}
