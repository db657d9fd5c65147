//! The listening sockets, which only a neighbor's packets may reach.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use socket2::{Domain, SockRef, Socket, Type};

use super::network::sign;
use crate::{
    config::{Bgp, Neighbor, is_link_local},
    host::{Network, SharedNetwork, SocketFilter, socket},
};

/// Binds the listening sockets. That may take privileges, so it is done before they are given up.
pub fn listen(bgp: &Bgp) -> Result<Vec<TcpListener>> {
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

fn listen_on(address: SocketAddr, neighbors: &[Neighbor]) -> Result<TcpListener> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    socket.set_reuse_address(true)?;
    socket::allow_missing_address(&socket, address.ip())?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }

    // A neighbor that checks the TTL checks the handshake's too.
    socket::set_ttl(&socket, address.ip(), u8::MAX)?;
    socket::mark_as_network_control(&socket, address.ip())?;
    only_from(neighbors, address.ip()).attach(&socket)?;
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

fn only_from(neighbors: &[Neighbor], like: IpAddr) -> SocketFilter {
    let sources: Vec<_> = neighbors
        .iter()
        .map(|neighbor| neighbor.address.ip)
        .collect();
    SocketFilter::new(like)
        .except_loopback()
        .source_among(&sources)
}

/// Keeps what is addressed to a VIP off a listener on every address, whichever source it claims.
pub async fn screen(listener: TcpListener, neighbors: Vec<Neighbor>, network: SharedNetwork) {
    let Some(wildcard) = listener
        .local_addr()
        .ok()
        .map(|local| local.ip())
        .filter(IpAddr::is_unspecified)
    else {
        return;
    };

    let mut changes = network.changes();
    let mut admitted = None;
    loop {
        let mut addresses = network.read(|network| dialable_addresses(&neighbors, network));
        addresses.retain(|address| address.is_ipv4() == wildcard.is_ipv4());
        addresses.truncate(SocketFilter::MOST_VALUES - neighbors.len());
        if admitted.as_ref() != Some(&addresses) {
            let filter = only_from(&neighbors, wildcard).destination_among(&addresses);
            match filter.attach(&SockRef::from(&listener)) {
                Ok(()) => admitted = Some(addresses),
                Err(error) => tracing::warn!(%error, "cannot update the BGP listener's filter"),
            }
        }

        tokio::time::sleep(Duration::from_millis(100)).await;
        if changes.changed().await.is_err() {
            return;
        }
    }
}

/// The addresses that a neighbor may connect to, the likeliest first.
fn dialable_addresses(neighbors: &[Neighbor], network: &Network) -> Vec<IpAddr> {
    let mut addresses: Vec<_> = neighbors
        .iter()
        .filter_map(|neighbor| neighbor.source)
        .collect();
    for Neighbor { address, .. } in neighbors {
        match address
            .interface
            .as_ref()
            .and_then(|name| network.link(&name.0))
        {
            Some(link) => addresses.extend(
                network
                    .addresses_on(link.index)
                    .filter(|ip| is_link_local(*ip)),
            ),
            None if is_link_local(address.ip) => {}
            None => addresses.extend(network.on_subnet_of(address.ip)),
        }
    }
    addresses.extend(network.own_addresses());

    let mut seen = BTreeSet::new();
    addresses.retain(|address| seen.insert(*address));
    addresses
}
