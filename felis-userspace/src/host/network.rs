//! The host's interfaces and addresses, as netlink last told of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use tokio::sync::watch;

use crate::config::{Interface, ScopedAddress, is_link_local};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub is_up: bool,
    pub is_loopback: bool,
    pub has_ethernet_header: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Address {
    /// Duplicate address detection has not cleared it.
    pub tentative: bool,
    pub metric: u32,
}

#[derive(Debug, Default)]
pub struct Network {
    pub(super) links: BTreeMap<u32, Link>,
    /// By interface, address and prefix length.
    pub(super) addresses: BTreeMap<(u32, IpAddr, u8), Address>,
    vips: HashSet<IpNet>,
    vip_lengths: BTreeSet<u8>,
}

impl Network {
    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.values().find(|link| link.name == name)
    }

    pub fn link_at(&self, index: u32) -> Option<&Link> {
        self.links.get(&index)
    }

    /// Whether the filter may drop packets to this address.
    pub fn is_vip(&self, address: IpAddr) -> bool {
        let covering = self
            .vip_lengths
            .iter()
            .filter_map(|length| IpNet::new(address, *length).ok());
        covering
            .into_iter()
            .any(|prefix| self.vips.contains(&prefix.trunc()))
    }

    fn within(
        &self,
        link: u32,
        from: IpAddr,
        to: IpAddr,
    ) -> impl Iterator<Item = (IpAddr, u8, &Address)> {
        self.addresses
            .range((link, from, 0)..=(link, to, u8::MAX))
            .map(|((_, ip, length), about)| (*ip, *length, about))
    }

    fn all_on(&self, link: u32) -> impl Iterator<Item = (IpAddr, u8, &Address)> {
        self.within(
            link,
            Ipv4Addr::UNSPECIFIED.into(),
            Ipv6Addr::from_bits(u128::MAX).into(),
        )
    }

    pub fn addresses_on(&self, link: u32) -> impl Iterator<Item = IpAddr> {
        self.all_on(link).map(|(ip, ..)| ip)
    }

    pub(super) fn find(&self, link: u32, address: IpAddr) -> Option<&Address> {
        self.within(link, address, address)
            .next()
            .map(|(.., about)| about)
    }

    /// Fails, saying why, unless the host or the interface has a usable address in `prefix`.
    pub fn require(&self, prefix: IpNet, interface: Option<&Interface>) -> Result<(), String> {
        let links = self
            .links
            .values()
            .filter(|link| interface.is_none_or(|wanted| link.name == wanted.0));
        let mut found = links
            .flat_map(|link| self.within(link.index, prefix.network(), prefix.broadcast()))
            .peekable();
        let is_there = found.peek().is_some();
        if found.any(|(.., about)| !about.tentative) {
            return Ok(());
        }
        let what = crate::config::host_address(&prefix)
            .map_or_else(|| format!("an address in {prefix}"), |ip| ip.to_string());
        Err(match interface {
            _ if is_there => format!("{what} is still tentative"),
            Some(interface) => format!("{interface} does not have {what}"),
            None => format!("this host does not have {what}"),
        })
    }

    /// Whether packets to this address stay in the host, and so never meet the filter.
    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback()
            || self
                .links
                .keys()
                .any(|link| self.find(*link, address).is_some())
    }

    /// The addresses that are the host's own and no VIP's, and that other hosts can use.
    fn plain(&self, link: u32) -> impl Iterator<Item = IpAddr> {
        let usable = self
            .all_on(link)
            .filter(|(ip, _, about)| !about.tentative && !ip.is_loopback() && !is_link_local(*ip));
        usable
            .filter(|(ip, ..)| !self.vips.contains(&IpNet::from(*ip)))
            .map(|(ip, ..)| ip)
    }

    /// The first plain address of each family on the interface that has `local`.
    pub fn beside(&self, local: SocketAddr) -> impl Iterator<Item = IpAddr> {
        let link = match local {
            SocketAddr::V6(local) if local.scope_id() != 0 => Some(local.scope_id()),
            _ => self
                .links
                .keys()
                .copied()
                .find(|link| self.find(*link, local.ip()).is_some()),
        };
        [true, false]
            .into_iter()
            .filter_map(move |is_ipv4| self.plain(link?).find(|ip| ip.is_ipv4() == is_ipv4))
    }

    /// A source for packets to `target` whose replies the filter does not drop: by preference one on the target's
    /// subnet, then one on a real interface.
    pub fn plain_source(&self, target: IpAddr) -> Option<IpAddr> {
        let candidates = |loopback: bool| {
            let links = self
                .links
                .values()
                .filter(move |link| link.is_up && link.is_loopback == loopback);
            let addresses = links
                .flat_map(|link| self.plain(link.index))
                .filter(|ip| ip.is_ipv4() == target.is_ipv4());
            addresses.filter(move |ip| !loopback || !self.is_vip(*ip))
        };
        let on_subnet = self
            .subnets()
            .find(|(ip, subnet)| subnet.contains(&target) && !self.vips.contains(&(*ip).into()));
        on_subnet
            .map(|(ip, _)| ip)
            .or_else(|| candidates(false).chain(candidates(true)).next())
    }

    fn subnets(&self) -> impl Iterator<Item = (IpAddr, IpNet)> {
        let addresses = self
            .links
            .values()
            .filter(|link| !link.is_loopback)
            .flat_map(|link| self.all_on(link.index));
        addresses.filter_map(|(ip, length, _)| Some((ip, IpNet::new(ip, length).ok()?)))
    }

    pub fn is_on_link(&self, address: IpAddr) -> bool {
        self.is_local(address) || self.subnets().any(|(_, subnet)| subnet.contains(&address))
    }

    /// The remote address of a connection to a neighbor, and the local one to bind.
    pub fn path(
        &self,
        to: &ScopedAddress,
        port: u16,
        from: Option<IpAddr>,
    ) -> io::Result<(SocketAddr, SocketAddr)> {
        let index = |interface: &Interface| {
            self.link(&interface.0)
                .map(|link| link.index)
                .ok_or(io::ErrorKind::NetworkDown)
        };
        let scope = to.interface.as_ref().map(index).transpose()?.unwrap_or(0);
        let scoped = |ip, port| match ip {
            IpAddr::V6(v6) if is_link_local(ip) => {
                std::net::SocketAddrV6::new(v6, port, 0, scope).into()
            }
            _ => SocketAddr::new(ip, port),
        };
        let any = if to.ip.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        Ok((scoped(to.ip, port), scoped(from.unwrap_or(any), 0)))
    }

    /// Whether `remote` is `address`, on the right link.
    pub fn is(&self, address: &ScopedAddress, remote: SocketAddr) -> bool {
        address.ip == remote.ip()
            && self
                .path(address, remote.port(), None)
                .is_ok_and(|(expected, _)| match (expected, remote) {
                    (SocketAddr::V6(expected), SocketAddr::V6(remote)) => {
                        expected.scope_id() == remote.scope_id()
                    }
                    _ => true,
                })
    }
}

/// The one `Network`, for any thread to read.
#[derive(Clone, Default)]
pub struct SharedNetwork(Arc<watch::Sender<Network>>);

impl SharedNetwork {
    pub fn read<T>(&self, read: impl FnOnce(&Network) -> T) -> T {
        read(&self.0.borrow())
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Network)) {
        self.0.send_modify(change);
    }

    pub fn changes(&self) -> watch::Receiver<Network> {
        self.0.subscribe()
    }

    /// Says which prefixes are VIPs, so that none of their addresses is taken for a next hop or a probe's source.
    pub fn set_vips(&self, prefixes: impl Iterator<Item = IpNet>) {
        let mut vips: HashSet<_> = prefixes.collect();
        let lengths = vips.iter().map(IpNet::prefix_len).collect();
        self.change(|network| {
            // The old set is freed after the lock is.
            std::mem::swap(&mut network.vips, &mut vips);
            network.vip_lengths = lengths;
        });
    }
}
