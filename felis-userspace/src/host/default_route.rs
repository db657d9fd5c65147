//! The default routes of the main table: reading them all, and changing felis's own.

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream::BoxStream};
use rtnetlink::{
    MulticastGroup,
    packet_core::NetlinkPayload,
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        route::{
            RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteNextHop, RouteProtocol,
            RouteScope, RouteType, RouteVia,
        },
    },
};

use super::{
    netlink::Netlink,
    next_hop::{NextHop, next_hops},
};
use crate::config::Family;

/// The protocol number that marks felis's routes. No routing daemon has registered it.
const PROTOCOL: u8 = 179;

#[derive(Clone, Debug, PartialEq)]
pub struct DefaultRoute {
    pub family: Family,
    pub metric: u32,
    pub is_ours: bool,
    /// The next hops, sorted. One without a gateway has the unspecified address.
    pub next_hops: Vec<NextHop>,
}

impl Netlink {
    /// Every default route, the best first.
    pub async fn default_routes(&self) -> Result<Vec<DefaultRoute>> {
        let mut routes = Vec::new();
        for family in Family::BOTH {
            let mut query = RouteMessage::default();
            query.header.address_family = address_family(family);
            let mut dump = self.handle.route().get(query).execute();
            while let Some(route) = dump.try_next().await.context("cannot list routes")? {
                // A kernel without IPv6 answers with every family that it has.
                if is_default(&route) && route.header.address_family == address_family(family) {
                    routes.push(DefaultRoute::of(&route, family));
                }
            }
        }
        routes.sort_by_key(|route| route.metric);
        Ok(routes)
    }

    /// Installs a route atomically. Unless it `replaces` one of ours, it fails if any route has
    /// that metric.
    pub async fn install_default(&self, route: &DefaultRoute, replaces: bool) -> io::Result<()> {
        let mut message = route.key();
        let paths = route.next_hops.iter().map(|hop| {
            let mut path = RouteNextHop::default();
            path.interface_index = hop.link;
            path.attributes.push(match (hop.address, route.family) {
                (IpAddr::V4(address), _) => RouteAttribute::Gateway(RouteAddress::Inet(address)),
                (IpAddr::V6(address), Family::Ipv6) => {
                    RouteAttribute::Gateway(RouteAddress::Inet6(address))
                }
                (IpAddr::V6(address), Family::Ipv4) => {
                    RouteAttribute::Via(RouteVia::Inet6(address))
                }
            });
            path
        });
        message
            .attributes
            .push(RouteAttribute::MultiPath(paths.collect()));

        let request = self.handle.route().add(message);
        let request = if replaces { request.replace() } else { request };
        request.execute().await.map_err(to_io)
    }

    /// Removes a route. The kernel does so only if it has our protocol number.
    pub async fn remove_default(&self, route: &DefaultRoute) -> io::Result<()> {
        self.handle
            .route()
            .del(route.key())
            .execute()
            .await
            .map_err(to_io)
    }
}

impl DefaultRoute {
    fn of(route: &RouteMessage, family: Family) -> Self {
        let metric = route
            .attributes
            .iter()
            .find_map(|attribute| match attribute {
                RouteAttribute::Priority(metric) => Some(*metric),
                _ => None,
            });
        let mut next_hops = next_hops(route, family.unspecified());
        next_hops.sort();
        Self {
            family,
            metric: metric.unwrap_or(0),
            is_ours: u8::from(route.header.protocol) == PROTOCOL,
            next_hops,
        }
    }

    fn key(&self) -> RouteMessage {
        let mut message = RouteMessage::default();
        message.header.address_family = address_family(self.family);
        message.header.table = RouteHeader::RT_TABLE_MAIN;
        message.header.protocol = RouteProtocol::from(PROTOCOL);
        message.header.scope = RouteScope::Universe;
        message.header.kind = RouteType::Unicast;
        message
            .attributes
            .push(RouteAttribute::Priority(self.metric));
        message
    }
}

fn is_default(route: &RouteMessage) -> bool {
    let header = &route.header;
    header.table == RouteHeader::RT_TABLE_MAIN
        && header.destination_prefix_length == 0
        && header.source_prefix_length == 0
}

fn address_family(family: Family) -> AddressFamily {
    match family {
        Family::Ipv4 => AddressFamily::Inet,
        Family::Ipv6 => AddressFamily::Inet6,
    }
}

fn to_io(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(error) => error.to_io(),
        other => io::Error::other(other),
    }
}

/// Says when the default routes may have changed.
pub struct DefaultRouteEvents(BoxStream<'static, NetlinkPayload<RouteNetlinkMessage>>);

impl DefaultRouteEvents {
    pub fn subscribe() -> Result<Self> {
        // IPv4 routes go with their link or address, and the kernel tells only of that.
        let groups = [
            MulticastGroup::Ipv4Route,
            MulticastGroup::Ipv6Route,
            MulticastGroup::Link,
            MulticastGroup::Ipv4Ifaddr,
        ];
        let (connection, handle, events) =
            rtnetlink::new_multicast_connection(&groups).context("cannot follow the routes")?;
        tokio::spawn(async move {
            connection.await;
            drop(handle);
        });
        Ok(Self(events.map(|(message, _)| message.payload).boxed()))
    }

    pub async fn changed(&mut self) {
        use RouteNetlinkMessage::{DelRoute, NewAddress, NewRoute};
        loop {
            match self.0.next().await {
                Some(NetlinkPayload::InnerMessage(NewRoute(route) | DelRoute(route)))
                    if !is_default(&route) => {}
                Some(NetlinkPayload::InnerMessage(NewAddress(_))) => {}
                Some(_) => break,
                None => std::future::pending().await,
            }
        }
        // One look at the routes serves for all the news so far.
        while let Some(Some(_)) = self.0.next().now_or_never() {}
    }
}
