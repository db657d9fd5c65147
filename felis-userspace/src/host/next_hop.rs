//! How packets to an address leave: the kernel's routes, its neighbors, and its bridges' tables.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use futures_util::TryStreamExt;
use rtnetlink::{
    RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        neighbour::{
            NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
        },
        route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteVia},
    },
};
use serde::{Deserialize, Serialize};

use super::netlink::Netlink;
use crate::config::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NextHop {
    pub link: u32,
    /// The gateway or, without one, the target itself.
    pub address: IpAddr,
}

pub struct Egress {
    pub next_hops: Vec<NextHop>,
    pub source: Option<IpAddr>,
}

impl Netlink {
    /// How packets to `target` leave. `None` if there is no route.
    pub async fn egress_to(&self, target: IpAddr, source: Option<IpAddr>) -> Option<Egress> {
        let host = |address: IpAddr| if address.is_ipv4() { 32 } else { 128 };
        let mut query = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(target, host(target))
            .ok()?;
        if let Some(source) = source {
            query = query.source_prefix(source, host(source)).ok()?;
        }
        let mut query = query.build();
        let chosen = self.route(query.clone()).await?;

        // That was the one path that the kernel chose. The route itself shows every path of
        // several.
        query.header.flags |= RouteFlags::FibMatch;
        let route = self.route(query).await;
        let all = route
            .map(|route| next_hops(&route, target))
            .filter(|all| !all.is_empty());
        let mut next_hops = all.unwrap_or_else(|| next_hops(&chosen, target));
        next_hops.sort();
        next_hops.dedup_by_key(|hop| hop.link);

        let preferred_source = chosen
            .attributes
            .iter()
            .find_map(|attribute| match attribute {
                RouteAttribute::PrefSource(address) => ip_of(address),
                _ => None,
            });
        Some(Egress {
            next_hops,
            source: source.or(preferred_source),
        })
    }

    async fn route(&self, query: RouteMessage) -> Option<RouteMessage> {
        self.handle
            .route()
            .get(query)
            .execute()
            .try_next()
            .await
            .ok()?
    }

    /// The port behind which a bridge has seen the next hop. If the kernel does not know its
    /// hardware address, this has it ask, so a later call may succeed.
    pub async fn bridge_port(&self, bridge: u32, hop: NextHop) -> Option<u32> {
        if hop.address.is_unspecified() {
            return None;
        }
        let Some(hardware_address) = self.hardware_address(hop).await else {
            let request = self.handle.neighbours().add(hop.link, hop.address);
            let request = request
                .state(NeighbourState::None)
                .flags(NeighbourFlags::Use);
            request.replace().execute().await.ok();
            return None;
        };

        let wanted = [NeighbourAttribute::Controller(bridge), hardware_address];
        let entries = self.neighbors(AddressFamily::Bridge).await;
        let entry = entries
            .iter()
            .find(|entry| wanted.iter().all(|one| entry.attributes.contains(one)))?;
        Some(entry.header.ifindex)
    }

    async fn hardware_address(&self, hop: NextHop) -> Option<NeighbourAttribute> {
        let (family, address) = match hop.address {
            IpAddr::V4(address) => (AddressFamily::Inet, NeighbourAddress::Inet(address)),
            IpAddr::V6(address) => (AddressFamily::Inet6, NeighbourAddress::Inet6(address)),
        };
        let destination = NeighbourAttribute::Destination(address);
        let mut entries = self.neighbors(family).await.into_iter();
        let entry = entries.find(|entry| {
            entry.header.ifindex == hop.link && entry.attributes.contains(&destination)
        })?;
        entry
            .attributes
            .into_iter()
            .find(|attribute| matches!(attribute, NeighbourAttribute::LinkLayerAddress(_)))
    }

    /// The link-local addresses that the kernel has seen on a link.
    pub async fn link_local_neighbors(&self, link: u32) -> Vec<Ipv6Addr> {
        let mut addresses = Vec::new();
        for entry in self.neighbors(AddressFamily::Inet6).await {
            let has_answered = !matches!(
                entry.header.state,
                NeighbourState::Incomplete | NeighbourState::Failed | NeighbourState::None
            );
            if entry.header.ifindex != link || !has_answered {
                continue;
            }
            for attribute in &entry.attributes {
                if let NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) = attribute
                    && address.is_unicast_link_local()
                {
                    addresses.push(*address);
                }
            }
        }
        addresses
    }

    async fn neighbors(&self, family: AddressFamily) -> Vec<NeighbourMessage> {
        let request = self.handle.neighbours().get().set_address_family(family);
        request.execute().try_collect().await.unwrap_or_default()
    }
}

/// A global address that nobody has, and so no route but the default.
pub const fn distant_address(family: Family) -> IpAddr {
    match family {
        Family::Ipv4 => IpAddr::V4(Ipv4Addr::new(192, 88, 99, 1)),
        Family::Ipv6 => IpAddr::V6(Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 1)),
    }
}

/// The address that the kernel gives a connection to a distant host. `None` if there is no route.
pub fn default_source(family: Family) -> Option<IpAddr> {
    // Connecting a UDP socket sends nothing.
    let socket = UdpSocket::bind((family.unspecified(), 0)).ok()?;
    socket.connect((distant_address(family), 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

pub(super) fn next_hops(route: &RouteMessage, target: IpAddr) -> Vec<NextHop> {
    let mut hops = Vec::new();
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Oif(link) => hops.push(NextHop {
                link: *link,
                address: gateway(&route.attributes).unwrap_or(target),
            }),
            RouteAttribute::MultiPath(paths) => hops.extend(paths.iter().map(|path| NextHop {
                link: path.interface_index,
                address: gateway(&path.attributes).unwrap_or(target),
            })),
            _ => {}
        }
    }
    hops
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip_of(address),
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
        _ => None,
    })
}

pub(super) fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}
