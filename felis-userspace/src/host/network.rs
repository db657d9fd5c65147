//! The host's interfaces and addresses, as netlink last told of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    sync::Arc,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{link::Link, site_members::SiteMembers};
use crate::config::{Family, Interface, Locator, ScopedAddress, host_address, is_link_local};

/// An address on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct AssignedAddress {
    pub link: u32,
    pub ip: IpAddr,
    pub prefix_length: u8,
    /// Whether duplicate address detection has yet to clear it.
    pub is_tentative: bool,
    /// Whether the kernel may choose it for a connection that asks for no source.
    pub may_be_source: bool,
    pub metric: u32,
}

/// Sorts addresses by interface, and then in their own order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AddressKey {
    link: u32,
    ip: IpAddr,
    prefix_length: u8,
}

impl AssignedAddress {
    pub fn key(&self) -> AddressKey {
        AddressKey {
            link: self.link,
            ip: self.ip,
            prefix_length: self.prefix_length,
        }
    }
}

impl AddressKey {
    fn subnet_contains(self, address: IpAddr) -> bool {
        IpNet::new(self.ip, self.prefix_length).is_ok_and(|subnet| subnet.contains(&address))
    }
}

/// The two ends of a connection to a neighbor.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Endpoints {
    pub remote: SocketAddr,
    /// The address to bind. Its port is 0, and its address may be unspecified.
    pub local: SocketAddr,
}

/// What a search for a router has come to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FoundRouter {
    pub address: Option<ScopedAddress>,
    /// Why the last search failed. `address` may still be the one from before.
    pub problem: Option<String>,
}

#[derive(Debug, Default)]
pub struct Network {
    pub(super) links: BTreeMap<u32, Link>,
    pub(super) addresses: BTreeMap<AddressKey, AssignedAddress>,
    /// The addresses that have a subnet. The others may be tens of thousands of VIPs.
    pub(super) subnets: BTreeSet<AddressKey>,
    /// The routers that the file does not give by address.
    routers: BTreeMap<Locator, FoundRouter>,
    vips: HashSet<IpNet>,
    vip_lengths: BTreeSet<u8>,
    /// The VIP prefixes that are more than one address.
    covering_vips: Vec<IpNet>,
    /// The prefixes from which Kubernetes Services are given addresses.
    pools: Vec<IpNet>,
    pub site: SiteMembers,
}

impl Network {
    pub(super) fn add_address(&mut self, assigned: AssignedAddress) {
        if assigned.prefix_length < IpNet::from(assigned.ip).prefix_len() {
            self.subnets.insert(assigned.key());
        }
        self.addresses.insert(assigned.key(), assigned);
    }

    pub(super) fn remove_address(&mut self, assigned: &AssignedAddress) {
        self.subnets.remove(&assigned.key());
        self.addresses.remove(&assigned.key());
    }

    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.values().find(|link| link.name == name)
    }

    pub fn link_at(&self, index: u32) -> Option<&Link> {
        self.links.get(&index)
    }

    /// The links to which `lower` hands packets, at any height.
    pub fn links_above(&self, lower: &Link) -> Vec<&Link> {
        let mut above = Vec::new();
        for link in self.links.values().filter(|link| link.sits_on(lower)) {
            above.push(link);
            above.extend(self.links_above(link));
        }
        above
    }

    /// The links that hand packets to `upper`, at any depth.
    pub fn links_beneath(&self, upper: &Link) -> Vec<&Link> {
        let mut beneath = Vec::new();
        for link in self.links.values().filter(|link| upper.sits_on(link)) {
            beneath.push(link);
            beneath.extend(self.links_beneath(link));
        }
        beneath
    }

    pub fn ports_of(&self, bridge: u32) -> impl Iterator<Item = &Link> {
        self.links
            .values()
            .filter(move |link| link.controller == Some(bridge))
    }

    /// A neighbor's address, if it has been found.
    pub fn locate<'a>(&'a self, locator: &'a Locator) -> Option<&'a ScopedAddress> {
        match locator {
            Locator::Address(address) => Some(address),
            _ => self.routers.get(locator)?.address.as_ref(),
        }
    }

    pub fn problem_locating(&self, locator: &Locator) -> Option<&str> {
        self.routers.get(locator)?.problem.as_deref()
    }

    /// The links that a neighbor is on, going by this host's addresses and not by its routes.
    pub fn links_to(&self, neighbor: &Locator) -> Vec<&Link> {
        match neighbor.interface() {
            Some(interface) => Vec::from_iter(self.link(&interface.0)),
            None => self
                .locate(neighbor)
                .map(|address| self.links_with(address))
                .unwrap_or_default(),
        }
    }

    pub fn links_with(&self, host: &ScopedAddress) -> Vec<&Link> {
        match &host.interface {
            Some(interface) => Vec::from_iter(self.link(&interface.0)),
            None if self.is_local(host.ip) => Vec::new(),
            None => self
                .subnets_with(host.ip)
                .filter_map(|key| self.link_at(key.link))
                .collect(),
        }
    }

    /// The longest VIP prefix that holds this address.
    pub fn vip_of(&self, address: IpAddr) -> Option<IpNet> {
        let covering = self
            .vip_lengths
            .iter()
            .rev()
            .filter_map(|length| IpNet::new(address, *length).ok());
        covering
            .map(|prefix| prefix.trunc())
            .find(|prefix| self.vips.contains(prefix))
    }

    /// Whether the filter may drop packets to this address.
    pub fn is_vip(&self, address: IpAddr) -> bool {
        self.vip_of(address).is_some()
    }

    /// The prefixes in which the routers may send this host a packet that it has no use for.
    pub fn partly_used_prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.covering_vips.iter().chain(&self.pools).copied()
    }

    pub fn is_in_a_pool(&self, address: IpAddr) -> bool {
        self.pools.iter().any(|prefix| prefix.contains(&address))
    }

    pub fn is_host_vip(&self, address: IpAddr) -> bool {
        self.vips.contains(&address.into())
    }

    fn between(
        &self,
        link: u32,
        first: IpAddr,
        last: IpAddr,
    ) -> impl Iterator<Item = &AssignedAddress> {
        let first = AddressKey {
            link,
            ip: first,
            prefix_length: 0,
        };
        let last = AddressKey {
            link,
            ip: last,
            prefix_length: u8::MAX,
        };
        self.addresses
            .range(first..=last)
            .map(|(_, assigned)| assigned)
    }

    fn all_on(&self, link: u32) -> impl Iterator<Item = &AssignedAddress> {
        self.between(
            link,
            Ipv4Addr::UNSPECIFIED.into(),
            Ipv6Addr::from_bits(u128::MAX).into(),
        )
    }

    pub fn addresses_on(&self, link: u32) -> impl Iterator<Item = IpAddr> {
        self.all_on(link).map(|assigned| assigned.ip)
    }

    pub fn has_address(&self, link: u32, address: IpAddr) -> bool {
        self.find(link, address).is_some()
    }

    pub(super) fn find(&self, link: u32, address: IpAddr) -> Option<&AssignedAddress> {
        self.between(link, address, address).next()
    }

    fn link_with(&self, address: IpAddr) -> Option<u32> {
        self.links
            .keys()
            .copied()
            .find(|link| self.find(*link, address).is_some())
    }

    /// Fails, saying why, unless the host or the interface has a usable address in `prefix`.
    pub fn require(&self, prefix: IpNet, interface: Option<&Interface>) -> Result<(), String> {
        let mut is_tentative = false;
        for link in self
            .links
            .values()
            .filter(|link| interface.is_none_or(|wanted| link.name == wanted.0))
        {
            for assigned in self.between(link.index, prefix.network(), prefix.broadcast()) {
                if !assigned.is_tentative {
                    return Ok(());
                }
                is_tentative = true;
            }
        }

        let what = match host_address(&prefix) {
            Some(address) => address.to_string(),
            None => format!("an address in {prefix}"),
        };
        Err(match interface {
            _ if is_tentative => format!("{what} is still tentative"),
            Some(interface) => format!("{interface} does not have {what}"),
            None => format!("this host does not have {what}"),
        })
    }

    /// Whether packets to this address stay in the host, and so never meet the filter.
    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.link_with(address).is_some()
    }

    /// The addresses that are the host's own and no VIP's, and that other hosts can use.
    fn plain(&self, link: u32) -> impl Iterator<Item = IpAddr> {
        let ready = self
            .all_on(link)
            .filter(|assigned| !assigned.is_tentative)
            .map(|assigned| assigned.ip);
        ready.filter(|ip| !ip.is_loopback() && !is_link_local(*ip) && !self.is_host_vip(*ip))
    }

    /// The first plain address of each family on the interface that has `local`.
    pub fn beside(&self, local: SocketAddr) -> impl Iterator<Item = IpAddr> {
        let link = match local {
            SocketAddr::V6(local) if local.scope_id() != 0 => Some(local.scope_id()),
            _ => self.link_with(local.ip()),
        };
        let ipv4 = link.and_then(|link| self.plain(link).find(IpAddr::is_ipv4));
        let ipv6 = link.and_then(|link| self.plain(link).find(IpAddr::is_ipv6));
        ipv4.into_iter().chain(ipv6)
    }

    /// A source for packets to `target` whose replies the filter does not drop. One on the target's
    /// subnet is best, and then one on a real interface.
    pub fn plain_source(&self, target: IpAddr) -> Option<IpAddr> {
        let candidates = |on_loopback: bool| {
            let links = self
                .links
                .values()
                .filter(move |link| link.is_up && link.is_loopback == on_loopback);
            links
                .flat_map(|link| self.plain(link.index))
                .filter(|ip| ip.is_ipv4() == target.is_ipv4())
        };
        self.on_subnet_of(target)
            .find(|ip| !self.is_host_vip(*ip))
            .or_else(|| candidates(false).next())
            .or_else(|| candidates(true).find(|ip| !self.is_vip(*ip)))
    }

    /// This host's addresses, on real interfaces, whose subnets hold `target`.
    pub fn on_subnet_of(&self, target: IpAddr) -> impl Iterator<Item = IpAddr> {
        self.subnets_with(target).map(|key| key.ip)
    }

    fn subnets_with(&self, target: IpAddr) -> impl Iterator<Item = &AddressKey> {
        let is_real =
            |key: &&AddressKey| self.link_at(key.link).is_some_and(|link| !link.is_loopback);
        self.subnets
            .iter()
            .filter(move |key| key.subnet_contains(target))
            .filter(is_real)
    }

    /// The addresses that are the host's own, and not there to be served.
    pub fn own_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let links = self.links.values();
        links.flat_map(|link| {
            self.plain(link.index)
                .filter(|ip| !link.is_loopback || !self.is_vip(*ip))
        })
    }

    pub fn is_on_link(&self, address: IpAddr) -> bool {
        self.is_local(address) || self.on_subnet_of(address).next().is_some()
    }

    pub fn endpoints(
        &self,
        to: &Locator,
        port: u16,
        from: Option<IpAddr>,
    ) -> io::Result<Endpoints> {
        let to = self.locate(to).ok_or(io::ErrorKind::HostUnreachable)?;
        let scope = self.scope_of(to).ok_or(io::ErrorKind::NetworkDown)?;
        let scoped = |ip, port| match ip {
            IpAddr::V6(v6) if is_link_local(ip) => SocketAddrV6::new(v6, port, 0, scope).into(),
            _ => SocketAddr::new(ip, port),
        };
        let from = from.unwrap_or_else(|| Family::of_address(to.ip).unspecified());
        Ok(Endpoints {
            remote: scoped(to.ip, port),
            local: scoped(from, 0),
        })
    }

    /// Whether `remote` is the neighbor, on the right link.
    pub fn is_same_host(&self, neighbor: &Locator, remote: SocketAddr) -> bool {
        let Some(address) = self.locate(neighbor) else {
            return false;
        };
        let scope = match remote {
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(remote) => remote.scope_id(),
        };
        address.ip == remote.ip() && self.scope_of(address) == Some(scope)
    }

    /// An address's scope ID: 0 if it needs no interface, and `None` if its interface is missing.
    fn scope_of(&self, address: &ScopedAddress) -> Option<u32> {
        match &address.interface {
            Some(interface) => self.link(&interface.0).map(|link| link.index),
            None => Some(0),
        }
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

    /// Records what a search has found. Returns what was known before, if that differs.
    pub fn set_router(&self, locator: &Locator, found: FoundRouter) -> Option<FoundRouter> {
        let mut before = None;
        self.0.send_if_modified(|network| {
            let known = network.routers.entry(locator.clone()).or_default();
            before = (*known != found).then(|| std::mem::replace(known, found));
            before.is_some()
        });
        before
    }

    pub fn set_site(&self, site: SiteMembers) {
        self.0
            .send_if_modified(|network| std::mem::replace(&mut network.site, site) != network.site);
    }

    /// Says which prefixes are VIPs, so that none of their addresses is taken for a next hop or a
    /// probe's source; and which are those of the Services' pools.
    pub fn set_vips(&self, prefixes: impl Iterator<Item = IpNet>, pools: Vec<IpNet>) {
        let mut vips: HashSet<_> = prefixes.collect();
        let lengths = vips.iter().map(IpNet::prefix_len).collect();
        let covering = vips
            .iter()
            .copied()
            .filter(|prefix| host_address(prefix).is_none())
            .collect();
        self.change(|network| {
            // Swapped, so that the old set is freed outside the lock.
            std::mem::swap(&mut network.vips, &mut vips);
            network.vip_lengths = lengths;
            network.covering_vips = covering;
            network.pools = pools;
        });
    }
}
