//! BGP's connections: MD5 keys, TTLs and next hops.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpSocket, TcpStream};

use super::LocalAddresses;
use crate::{
    config::{Neighbor, Router, is_link_local},
    host::{self, Network, socket},
};

pub fn sign(socket: &Socket, neighbor: &Neighbor) -> io::Result<()> {
    match &neighbor.password {
        Some(key) => socket::set_md5_key(socket, neighbor.address.ip, key.expose().as_bytes()),
        None => Ok(()),
    }
}

/// Sets what both directions share.
pub fn tune(socket: &Socket, neighbor: &Neighbor) -> io::Result<()> {
    socket::set_ttl(socket, neighbor.address.ip, neighbor.ttl)?;
    socket::set_min_ttl(socket, neighbor.address.ip, neighbor.min_ttl)?;
    socket::mark_as_network_control(socket, neighbor.address.ip)?;
    // Unsent routes wait in the session, where a withdrawal can overtake them, rather than in the
    // kernel.
    socket.set_tcp_notsent_lowat(16 << 10)?;
    socket.set_tcp_nodelay(true)
}

/// Extends the send hold timer to bytes that the kernel has taken and cannot deliver.
pub fn limit_stalls(stream: &TcpStream, send_hold: Duration) {
    SockRef::from(stream)
        .set_tcp_user_timeout(Some(send_hold))
        .ok();
}

pub async fn dial(neighbor: &Neighbor, network: &host::SharedNetwork) -> io::Result<TcpStream> {
    // Long enough for the first SYN and two more.
    const PATIENCE: Duration = Duration::from_secs(4);
    let host::Endpoints { remote, local } = network
        .read(|network| network.endpoints(&neighbor.address, neighbor.port, neighbor.source))?;
    let socket = Socket::new(
        Domain::for_address(remote),
        Type::STREAM.nonblocking(),
        None,
    )?;
    sign(&socket, neighbor)?;
    tune(&socket, neighbor)?;
    socket.bind(&local.into())?;
    tokio::time::timeout(
        PATIENCE,
        TcpSocket::from_std_stream(socket.into()).connect(remote),
    )
    .await?
}

/// The next hops: what the file says, or else the connection's own address, or else its
/// interface's.
pub fn addresses(
    local: SocketAddr,
    router: &Router,
    neighbor: &Neighbor,
    network: &Network,
) -> LocalAddresses {
    let own = Some(local.ip()).filter(|ip| !is_link_local(*ip));
    // A neighbor's own `local_address` outranks the router's, unless no other host could use it.
    let chosen = neighbor
        .source
        .filter(|ip| !ip.is_loopback() && !is_link_local(*ip));
    let configured = chosen
        .into_iter()
        .chain(router.local_ipv4.map(IpAddr::from))
        .chain(router.local_ipv6.map(IpAddr::from));
    let all: Vec<IpAddr> = configured.chain(own).chain(network.beside(local)).collect();
    LocalAddresses {
        local: local.ip(),
        ipv4: all.iter().find_map(|ip| match ip {
            IpAddr::V4(ip) => Some(*ip),
            IpAddr::V6(_) => None,
        }),
        ipv4_is_configured: router.local_ipv4.is_some(),
        ipv6: all.iter().find_map(|ip| match ip {
            IpAddr::V6(ip) => Some(*ip),
            IpAddr::V4(_) => None,
        }),
    }
}
