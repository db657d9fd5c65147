//! The default routes of the main table: reading them all, and changing felis's own.

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream::BoxStream};
use rtnetlink::{
    MulticastGroup,
    packet_core::{
        NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
    },
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        route::{
            RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteNextHop,
            RouteNextHopFlags, RouteProtocol, RouteScope, RouteType, RouteVia,
        },
    },
};
use rustix::io::Errno;

use super::{
    netlink::Netlink,
    next_hop::{NextHop, next_hops},
};
use crate::config::Family;

/// The protocol number that marks felis's routes. No routing daemon has registered it.
pub(super) const PROTOCOL: u8 = 179;

#[derive(Clone, Debug, PartialEq)]
pub struct DefaultRoute {
    pub family: Family,
    pub metric: u32,
    /// Whether it has our protocol number. IPv6 lists routes of one metric as one, with the first
    /// one's number.
    pub is_ours: bool,
    pub action: RouteAction,
    /// The next hops, sorted. One without a gateway has the unspecified address.
    pub next_hops: Vec<NextHop>,
}

/// What becomes of a packet that has no better route.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouteAction {
    Sent,
    /// The route rejects it, or its links have no carrier.
    Lost,
    /// The kernel goes on to the next route.
    Skipped,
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

    /// Adds a route behind any that has its metric. Nothing is ever replaced, since the kernel would
    /// take the first route of that metric, whoever owns it.
    pub async fn append_default(&self, route: &DefaultRoute) -> io::Result<()> {
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewRoute(route.message()));
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE | NLM_F_APPEND;
        let mut replies = self.handle.clone().request(request).map_err(to_io)?;
        while let Some(reply) = replies.next().await {
            if let NetlinkPayload::Error(error) = reply.payload {
                return Err(error.to_io());
            }
        }
        Ok(())
    }

    /// Removes a route if it has our protocol number, and returns whether it did.
    pub async fn remove_default(&self, route: &DefaultRoute) -> io::Result<bool> {
        let request = self.handle.route().del(route.message());
        match request.execute().await.map_err(to_io) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => Ok(false),
            result => result.map(|()| true),
        }
    }
}

impl DefaultRoute {
    /// The routes as the kernel keeps them: one for IPv4, and one for each next hop for IPv6.
    pub fn entries(&self) -> Vec<Self> {
        let together = match self.family {
            Family::Ipv4 => usize::MAX,
            Family::Ipv6 => 1,
        };
        let entries = self.next_hops.chunks(together).map(|next_hops| Self {
            next_hops: next_hops.to_vec(),
            ..*self
        });
        entries.collect()
    }

    /// Whether the kernel would take one for the other.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.metric == other.metric && self.next_hops == other.next_hops
    }

    fn message(&self) -> RouteMessage {
        let mut message = RouteMessage::default();
        message.header.address_family = address_family(self.family);
        message.header.table = RouteHeader::RT_TABLE_MAIN;
        message.header.protocol = RouteProtocol::from(PROTOCOL);
        message.header.scope = RouteScope::Universe;
        message.header.kind = RouteType::Unicast;
        let paths = self.next_hops.iter().map(|hop| {
            let mut path = RouteNextHop::default();
            path.interface_index = hop.link;
            path.attributes.push(match (hop.address, self.family) {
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
        message.attributes = vec![
            RouteAttribute::Priority(self.metric),
            RouteAttribute::MultiPath(paths.collect()),
        ];
        message
    }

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
            action: RouteAction::of(route),
            next_hops,
        }
    }
}

impl RouteAction {
    fn of(route: &RouteMessage) -> Self {
        let paths = route
            .attributes
            .iter()
            .find_map(|attribute| match attribute {
                RouteAttribute::MultiPath(paths) => Some(paths),
                _ => None,
            });
        let has_everywhere = |of_route, of_path| match paths {
            Some(paths) => paths.iter().all(|path| path.flags.contains(of_path)),
            None => route.header.flags.contains(of_route),
        };
        if has_everywhere(RouteFlags::Dead, RouteNextHopFlags::Dead) {
            Self::Skipped
        } else if route.header.kind != RouteType::Unicast
            || has_everywhere(RouteFlags::Linkdown, RouteNextHopFlags::Linkdown)
        {
            Self::Lost
        } else {
            Self::Sent
        }
    }
}

fn is_default(route: &RouteMessage) -> bool {
    let header = &route.header;
    header.table == RouteHeader::RT_TABLE_MAIN
        && header.destination_prefix_length == 0
        && header.source_prefix_length == 0
}

pub(super) fn address_family(family: Family) -> AddressFamily {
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
        // One look at the routes serves for all the notifications so far.
        while let Some(Some(_)) = self.0.next().now_or_never() {}
    }
}
