//! Adding and removing the addresses that are this daemon's.

use std::{collections::BTreeMap, net::IpAddr, os::unix::ffi::OsStrExt, path::Path, time::Instant};

use ipnet::IpNet;
use rtnetlink::packet_route::{
    RouteNetlinkMessage,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope, CacheInfo},
};

use super::{
    link::Link,
    netlink::{self, Netlink},
    network::{Network, SharedNetwork},
};
use crate::config::Interface;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ManagedAddress {
    pub interface: Interface,
    pub address: IpAddr,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Add,
    Remove,
}

struct AddressChange {
    action: Action,
    link: Link,
    address: IpAddr,
}

pub struct AddressManager {
    netlink: Netlink,
    network: SharedNetwork,
    /// The metric that marks an address as this daemon's. The kernel stores it with the address, so
    /// it is there after a crash, and on no address that somebody else added.
    pub mark: u32,
    /// The wanted addresses, each with the time at which it stops being wanted, if that is known.
    wanted: BTreeMap<ManagedAddress, Option<Instant>>,
}

impl AddressManager {
    pub fn new(netlink: Netlink, network: SharedNetwork, mark: u32) -> Self {
        Self {
            netlink,
            network,
            mark,
            wanted: BTreeMap::new(),
        }
    }

    /// A daemon's mark, made from its state directory, which differs between daemons that share a
    /// host.
    pub fn mark_for(state_dir: &Path) -> u32 {
        let bytes = state_dir.as_os_str().as_bytes();
        let hash = bytes
            .iter()
            .fold(0_u16, |hash, byte| hash.wrapping_mul(31) ^ u16::from(*byte));
        0x7e11_0000 | u32::from(hash)
    }

    /// Wants the address on the host until that time, or for good.
    pub fn keep(&mut self, address: ManagedAddress, until: Option<Instant>) {
        self.wanted.insert(address, until);
    }

    pub fn forget_all(&mut self) {
        self.wanted.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty()
    }

    /// Adds what is wanted and missing, and removes what is ours and not wanted. Returns what could
    /// not be done.
    pub async fn converge(&mut self) -> Vec<String> {
        let now = Instant::now();
        self.wanted
            .retain(|_, until| until.is_none_or(|until| now < until));

        let mut errors = Vec::new();
        let changes = self
            .network
            .read(|network| self.differences(network, &mut errors));
        for change in changes {
            let verb = if change.action == Action::Add {
                "add"
            } else {
                "remove"
            };
            let AddressChange { link, address, .. } = &change;
            match self.make(&change).await {
                Ok(()) => {
                    tracing::debug!(%address, interface = link.name, action = verb, "managed an address");
                }
                Err(error) => {
                    errors.push(format!("cannot {verb} {address} on {}: {error}", link.name));
                }
            }
        }
        errors
    }

    fn differences(&self, network: &Network, errors: &mut Vec<String>) -> Vec<AddressChange> {
        let mut changes = Vec::new();
        for ManagedAddress { interface, address } in self.wanted.keys() {
            let Some(link) = network.link(&interface.0) else {
                errors.push(format!(
                    "cannot add {address}: there is no interface {interface}"
                ));
                continue;
            };
            let actions: &[Action] = match network.find(link.index, *address) {
                None => &[Action::Add],
                // An older release added it so that it could be a source. A scope cannot be changed
                // in place.
                Some(ours) if ours.metric == self.mark && ours.may_be_source => {
                    &[Action::Remove, Action::Add]
                }
                Some(_) => &[],
            };
            changes.extend(actions.iter().map(|&action| AddressChange {
                action,
                link: link.clone(),
                address: *address,
            }));
        }

        for assigned in network
            .addresses
            .values()
            .filter(|assigned| assigned.metric == self.mark)
        {
            let Some(link) = network.link_at(assigned.link) else {
                continue;
            };
            let address = assigned.ip;
            let interface = Interface(link.name.clone());
            if !self
                .wanted
                .contains_key(&ManagedAddress { interface, address })
            {
                changes.push(AddressChange {
                    action: Action::Remove,
                    link: link.clone(),
                    address,
                });
            }
        }
        changes
    }

    async fn make(&self, change: &AddressChange) -> Result<(), rtnetlink::Error> {
        let addresses = self.netlink.handle.address();
        let length = IpNet::from(change.address).prefix_len();
        let mut request = addresses.add(change.link.index, change.address, length);
        let message = request.message_mut();
        message
            .attributes
            .retain(|attribute| !matches!(attribute, AddressAttribute::Broadcast(_)));
        message
            .attributes
            .push(AddressAttribute::RoutePriority(self.mark));
        // Every node has an anycast address, so a duplicate is expected.
        message
            .header
            .flags
            .set(AddressHeaderFlags::Nodad, change.address.is_ipv6());
        never_a_source(message, change.address);
        let message = message.clone();

        let result = match change.action {
            Action::Add => request.execute().await,
            Action::Remove => addresses.del(message.clone()).execute().await,
        };
        let (already_so, notification) = match change.action {
            Action::Add => (libc::EEXIST, RouteNetlinkMessage::NewAddress(message)),
            Action::Remove => (
                libc::EADDRNOTAVAIL,
                RouteNetlinkMessage::DelAddress(message),
            ),
        };
        match result {
            // A probe may look before the kernel's own notification arrives.
            Ok(()) => self
                .network
                .change(|network| netlink::apply(network, notification)),
            Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -already_so => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Keeps the kernel from choosing the address as a source. The reply to a connection from a VIP may
/// go to another node, or be dropped. The kernel passes over an IPv4 address of host scope, and a
/// deprecated IPv6 one (RFC 6724, section 5, rule 3).
fn never_a_source(message: &mut AddressMessage, address: IpAddr) {
    if address.is_ipv4() {
        message.header.scope = AddressScope::Host;
    } else {
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_preferred = 0;
        lifetimes.ifa_valid = u32::MAX;
        message
            .attributes
            .push(AddressAttribute::CacheInfo(lifetimes));
        message.header.flags.insert(AddressHeaderFlags::Deprecated);
    }
}
