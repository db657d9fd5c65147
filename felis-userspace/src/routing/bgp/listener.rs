//! The listening sockets, which only a neighbor's packets may reach.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use socket2::{Domain, SockRef, Socket, Type};

use super::network::sign;
use crate::{
    config::{Bgp, Family, Neighbor, is_link_local},
    host::{Network, SharedNetwork, SocketFilter, socket, socket::PortUse},
};

pub fn listen_addresses(bgp: &Bgp) -> Vec<SocketAddr> {
    let Some(address) = bgp.listen else {
        return Vec::new();
    };
    if address.ip() != Ipv6Addr::UNSPECIFIED {
        return vec![address];
    }
    let is_spoken = |family: &Family| {
        bgp.neighbors
            .iter()
            .any(|neighbor| neighbor.address.family() == *family)
    };
    let families = Family::BOTH.into_iter().filter(is_spoken);
    families
        .map(|family| SocketAddr::new(family.unspecified(), address.port()))
        .collect()
}

/// Binds a listening socket. That may take privileges, so it is done before they are given up.
pub fn listen(
    address: SocketAddr,
    port: PortUse,
    neighbors: &[Neighbor],
    network: &SharedNetwork,
) -> Result<TcpListener> {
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
    network
        .read(|network| Admission::of(address.ip(), neighbors, network))
        .impose(&socket, address.ip(), neighbors, None)?;

    if let Err(error) = socket::listen(&socket, address, port) {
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

/// Who may connect to one listener, and at which addresses.
#[derive(PartialEq)]
struct Admission {
    /// Each neighbor's address, if it has been found and is of this family.
    sources: Vec<Option<IpAddr>>,
    /// The addresses that may be connected to, since anybody can claim a neighbor's source in a
    /// packet to a VIP. `None` for a listener on one address.
    destinations: Option<Vec<IpAddr>>,
}

impl Admission {
    fn of(bound: IpAddr, neighbors: &[Neighbor], network: &Network) -> Self {
        let is_of_family = |address: &IpAddr| address.is_ipv4() == bound.is_ipv4();
        let sources = neighbors
            .iter()
            .map(|neighbor| Some(network.locate(&neighbor.address)?.ip).filter(is_of_family));
        let destinations = bound.is_unspecified().then(|| {
            let addresses = dialable_addresses(neighbors, network)
                .into_iter()
                .filter(is_of_family);
            addresses
                .take(SocketFilter::MAX_VALUES - neighbors.len())
                .collect()
        });
        Self {
            sources: sources.collect(),
            destinations,
        }
    }

    fn impose(
        &self,
        socket: &Socket,
        bound: IpAddr,
        neighbors: &[Neighbor],
        before: Option<&Self>,
    ) -> Result<()> {
        let old_sources = before
            .iter()
            .flat_map(|before| before.sources.iter().flatten());
        for gone in old_sources.filter(|source| !self.sources.contains(&Some(**source))) {
            // Removing a key fails if there was none.
            socket::set_md5_key(socket, *gone, &[]).ok();
        }
        for (neighbor, source) in neighbors.iter().zip(&self.sources) {
            if let Some(source) = source {
                if neighbor.password.is_none() {
                    // A predecessor may have left a key.
                    socket::set_md5_key(socket, *source, &[]).ok();
                }
                sign(socket, neighbor, *source).with_context(|| {
                    format!("cannot set neighbor {}'s TCP MD5 key", neighbor.name)
                })?;
            }
        }

        let sources: Vec<_> = self.sources.iter().flatten().copied().collect();
        let mut filter = SocketFilter::new(bound)
            .except_loopback()
            .source_among(&sources);
        if let Some(destinations) = &self.destinations {
            filter = filter.destination_among(destinations);
        }
        filter
            .attach(socket)
            .context("cannot filter the BGP listener")
    }
}

/// Keeps a listener's keys and filter in step with the routers' addresses and the host's.
pub async fn screen(listener: TcpListener, neighbors: Vec<Neighbor>, network: SharedNetwork) {
    let Ok(bound) = listener.local_addr().map(|local| local.ip()) else {
        return;
    };
    let mut changes = network.changes();
    let mut imposed = None;
    loop {
        let wanted = network.read(|network| Admission::of(bound, &neighbors, network));
        if imposed.as_ref() != Some(&wanted) {
            match wanted.impose(
                &SockRef::from(&listener),
                bound,
                &neighbors,
                imposed.as_ref(),
            ) {
                Ok(()) => imposed = Some(wanted),
                Err(error) => tracing::warn!("{error:#}"),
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
    for address in neighbors
        .iter()
        .filter_map(|neighbor| network.locate(&neighbor.address))
    {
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
