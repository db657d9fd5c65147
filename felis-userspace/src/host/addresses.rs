//! `manage_address`: keeps VIPs' addresses on their interfaces.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    os::unix::ffi::OsStrExt,
    path::Path,
    time::Instant,
};

use ipnet::IpNet;
use rtnetlink::packet_route::{
    RouteNetlinkMessage,
    address::{AddressAttribute, AddressHeaderFlags},
};

use super::{Netlink, SharedNetwork, netlink};
use crate::config::Interface;

pub struct AddressManager {
    netlink: Netlink,
    network: SharedNetwork,
    /// The metric that marks an address as this daemon's. The kernel stores it with the address, so it is there after
    /// a crash, and on no address that somebody else added.
    mark: u32,
    /// Each with the time at which it stops being wanted, if that is known.
    pub wanted: BTreeMap<(Interface, IpAddr), Option<Instant>>,
}

impl AddressManager {
    /// Daemons that share a host have state directories of their own, and so, but for one in 65,536, marks too.
    pub fn new(netlink: Netlink, network: SharedNetwork, state_dir: &Path) -> Self {
        let hash = state_dir
            .as_os_str()
            .as_bytes()
            .iter()
            .fold(0_u16, |hash, byte| hash.wrapping_mul(31) ^ u16::from(*byte));
        Self {
            netlink,
            network,
            mark: 0x7e11_0000 | u32::from(hash),
            wanted: BTreeMap::new(),
        }
    }

    /// Adds what is wanted and missing, and removes what is ours and not wanted. Returns what could not be done.
    pub async fn converge(&mut self) -> Vec<String> {
        let now = Instant::now();
        self.wanted
            .retain(|_, until| until.is_none_or(|until| now < until));
        let mut errors = BTreeSet::new();
        let (missing, unwanted) = self.network.read(|network| {
            let mut missing = Vec::new();
            for (interface, address) in self.wanted.keys() {
                match network.link(&interface.0) {
                    Some(link) if network.find(link.index, *address).is_some() => {}
                    Some(link) => missing.push((link.clone(), *address)),
                    None => {
                        errors.insert(format!(
                            "cannot add {address}: there is no interface {interface}"
                        ));
                    }
                }
            }
            let ours = network
                .addresses
                .iter()
                .filter(|(_, about)| about.metric == self.mark);
            let ours = ours.filter_map(|((index, address, _), _)| {
                Some((network.link_at(*index)?.clone(), *address))
            });
            let is_wanted = |name: &String, address| {
                self.wanted
                    .contains_key(&(Interface(name.clone()), address))
            };
            (
                missing,
                ours.filter(|(link, address)| !is_wanted(&link.name, *address))
                    .collect::<Vec<_>>(),
            )
        });
        let changes = missing
            .into_iter()
            .map(|change| (true, change))
            .chain(unwanted.into_iter().map(|c| (false, c)));
        for (add, (link, address)) in changes {
            let verb = if add { "add" } else { "remove" };
            let name = &link.name;
            match self.change(add, link.index, address).await {
                Ok(()) => {
                    tracing::debug!(%address, interface = name, action = verb, "managed an address")
                }
                Err(error) => {
                    errors.insert(format!("cannot {verb} {address} on {name}: {error}"));
                }
            }
        }
        errors.into_iter().collect()
    }

    async fn change(&self, add: bool, link: u32, address: IpAddr) -> Result<(), rtnetlink::Error> {
        let mut request =
            self.netlink
                .0
                .address()
                .add(link, address, IpNet::from(address).prefix_len());
        let message = request.message_mut();
        message
            .attributes
            .retain(|attribute| !matches!(attribute, AddressAttribute::Broadcast(_)));
        message
            .attributes
            .push(AddressAttribute::RoutePriority(self.mark));
        // Every node has an anycast address, so a duplicate is no news.
        message
            .header
            .flags
            .set(AddressHeaderFlags::Nodad, address.is_ipv6());
        let message = message.clone();
        let result = if add {
            request.execute().await
        } else {
            self.netlink
                .0
                .address()
                .del(message.clone())
                .execute()
                .await
        };
        let already = if add {
            libc::EEXIST
        } else {
            libc::EADDRNOTAVAIL
        };
        match result {
            Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -already => {
                return Ok(());
            }
            result => result?,
        }
        // A probe may look before the kernel's own news arrives.
        let news = if add {
            RouteNetlinkMessage::NewAddress
        } else {
            RouteNetlinkMessage::DelAddress
        };
        self.network
            .change(|network| netlink::apply(network, news(message)));
        Ok(())
    }
}
