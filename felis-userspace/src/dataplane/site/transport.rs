//! Sending to the other nodes: messages for their daemons, and echoes and fragments for their filters.

use std::{io, net::IpAddr, time::Instant};

use felis_ebpf::{
    client_packet::{ClientPacket, EXCERPT},
    encap::{self, Echo, Kind},
};

use super::{
    fragments,
    keys::{Keys, NodePair},
    message::Message,
    remote_node::RemoteNode,
    sockets::Sockets,
};
use crate::clock::Moment;

pub struct Transport<'a> {
    pub sockets: &'a mut Sockets,
    pub keys: &'a Keys,
}

impl Transport<'_> {
    fn pair(&self, receiver: IpAddr) -> NodePair {
        NodePair {
            sender: self.sockets.own.ip(),
            receiver,
        }
    }

    pub fn send(&mut self, message: &Message, node: &RemoteNode) -> io::Result<()> {
        let packet = self.keys.seal(message, self.pair(node.address));
        self.sockets.send(&packet, node.address, node.uplink())
    }

    pub fn send_echoes(&mut self, node: &RemoteNode) {
        let now = Moment::from(Instant::now()).nanoseconds();
        for echo in node.echoes() {
            let sent_at = Echo::stamp(now, echo.number);
            let packet = self
                .keys
                .echo(self.pair(node.address), sent_at, echo.length);
            // An echo that is too long for the link fails here.
            self.sockets.send(&packet, node.address, echo.uplink).ok();
        }
    }

    /// Delivers a client's packet in fragments, each in a packet of at most `mtu` bytes.
    pub fn send_fragments(
        &mut self,
        packet: &[u8],
        id: u32,
        holder: &RemoteNode,
        mtu: usize,
    ) -> Option<()> {
        let excerpt = packet.get(..EXCERPT.into())?;
        let words = ClientPacket::at(packet, 0)?.flow.words();
        let header = self
            .keys
            .encap_header(Kind::Fragment, self.pair(holder.address), words);
        let room = mtu.checked_sub(encap::overhead(holder.address.is_ipv6()) + excerpt.len())?;
        for fragment in fragments::split(packet, room, id)? {
            let wrapped = [&header, excerpt, &fragment].concat();
            self.sockets
                .send(&wrapped, holder.address, holder.uplink())
                .ok()?;
        }
        Some(())
    }
}
