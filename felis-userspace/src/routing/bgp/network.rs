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
    config::{Locator, Neighbor, Router, is_link_local},
    host::{self, Network, socket},
};

pub fn sign(socket: &Socket, neighbor: &Neighbor, address: IpAddr) -> io::Result<()> {
    match &neighbor.password {
        Some(key) => socket::set_md5_key(socket, address, key.expose().as_bytes()),
        None => Ok(()),
    }
}

/// Sets the options that incoming and outgoing connections share.
pub fn tune(socket: &Socket, neighbor: &Neighbor, remote: IpAddr) -> io::Result<()> {
    // The listener may not have had the key yet of a router that was only just found.
    sign(socket, neighbor, remote)?;
    socket::set_ttl(socket, remote, neighbor.ttl)?;
    socket::set_min_ttl(socket, remote, neighbor.min_ttl)?;
    socket::mark_as_network_control(socket, remote)?;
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
    const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
    let host::Endpoints { remote, local } = network
        .read(|network| network.endpoints(&neighbor.address, neighbor.port, neighbor.source))?;
    let socket = Socket::new(
        Domain::for_address(remote),
        Type::STREAM.nonblocking(),
        None,
    )?;
    tune(&socket, neighbor, remote.ip())?;
    socket.bind(&local.into())?;
    tokio::time::timeout(
        CONNECT_TIMEOUT,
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
    let given = neighbor
        .next_hop
        .map(IpAddr::from)
        .into_iter()
        .chain(neighbor.next_hop_ipv6.map(IpAddr::from));
    // On an unnumbered link the router has no way to the node's own addresses, but by these routes.
    let is_unnumbered = matches!(neighbor.address, Locator::Link(_));
    let routers = router
        .local_ipv4
        .map(IpAddr::from)
        .into_iter()
        .chain(router.local_ipv6.map(IpAddr::from));
    let mut all: Vec<IpAddr> = given.chain(chosen).collect();
    if !is_unnumbered {
        all.extend(routers);
    }
    all.extend(own);
    all.extend(network.beside(local));
    LocalAddresses {
        local: local.ip(),
        ipv4: all.iter().find_map(|ip| match ip {
            IpAddr::V4(ip) => Some(*ip),
            IpAddr::V6(_) => None,
        }),
        ipv4_is_configured: neighbor.next_hop.is_some()
            || router.local_ipv4.is_some() && !is_unnumbered,
        ipv6: all.iter().find_map(|ip| match ip {
            IpAddr::V6(ip) => Some(*ip),
            IpAddr::V4(_) => None,
        }),
    }
}
