//! BGP's sockets: MD5 keys, TTLs and next hops.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpSocket, TcpStream};

use super::LocalAddresses;
use crate::{
    config::{Bgp, Neighbor, Router, is_link_local},
    host::{self, Network},
};

/// Binds the listening sockets. That may take privileges, so it is done before they are given up.
pub fn listen(bgp: &Bgp) -> Result<Vec<std::net::TcpListener>> {
    let Some(address) = bgp.listen else {
        return Ok(Vec::new());
    };
    let is_spoken = |ip: &IpAddr| {
        bgp.neighbors
            .iter()
            .any(|neighbor| neighbor.address.ip.is_ipv4() == ip.is_ipv4())
    };
    let ips: Vec<IpAddr> = match address.ip() {
        ip if ip == Ipv6Addr::UNSPECIFIED => [Ipv4Addr::UNSPECIFIED.into(), ip]
            .into_iter()
            .filter(is_spoken)
            .collect(),
        ip => vec![ip],
    };
    ips.into_iter()
        .map(|ip| listen_on(SocketAddr::new(ip, address.port()), &bgp.neighbors))
        .collect()
}

fn listen_on(address: SocketAddr, neighbors: &[Neighbor]) -> Result<std::net::TcpListener> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }

    // A neighbor that checks the TTL checks the handshake's too.
    host::set_ttl(&socket, address.ip(), u8::MAX)?;
    for neighbor in neighbors
        .iter()
        .filter(|neighbor| neighbor.address.ip.is_ipv4() == address.is_ipv4())
    {
        sign(&socket, neighbor)
            .with_context(|| format!("cannot set neighbor {}'s TCP MD5 key", neighbor.name))?;
    }

    if let Err(error) = socket
        .bind(&address.into())
        .and_then(|()| socket.listen(128))
    {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => {
                "another program, such as this host's routing daemon, holds the port. Change"
            }
            io::ErrorKind::PermissionDenied => {
                "a port below 1024 needs CAP_NET_BIND_SERVICE. Grant it, or change"
            }
            _ => "check",
        };
        bail!(
            "cannot listen for BGP on {address}: {error}; {remedy} bgp.listen_address or \
             bgp.listen_port (-1 for none)"
        );
    }
    Ok(socket.into())
}

fn sign(socket: &Socket, neighbor: &Neighbor) -> io::Result<()> {
    match &neighbor.password {
        Some(key) => host::set_md5_key(socket, neighbor.address.ip, key.expose().as_bytes()),
        None => Ok(()),
    }
}

/// Sets what both directions share.
pub fn tune(socket: &Socket, neighbor: &Neighbor) -> io::Result<()> {
    host::set_ttl(socket, neighbor.address.ip, neighbor.ttl)?;
    host::set_min_ttl(socket, neighbor.address.ip, neighbor.min_ttl)?;
    host::mark_as_network_control(socket, neighbor.address.ip)?;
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
