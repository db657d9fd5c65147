//! Asks the kernel about interfaces and addresses, and follows its notifications.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use rtnetlink::{
    Handle, MulticastGroup,
    packet_core::NetlinkPayload,
    packet_route::{
        RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
        link::LinkMessage,
    },
};
use tokio::task::JoinSet;

use super::{
    link::Link,
    network::{AssignedAddress, Network, SharedNetwork},
};

/// A connection for requests. It lives on the runtime that opened it.
#[derive(Clone)]
pub struct Netlink {
    pub(super) handle: Handle,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        let (connection, handle, _) =
            rtnetlink::new_connection().context("cannot open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self { handle })
    }

    /// Reads all interfaces and addresses into `shared`.
    async fn survey(&self, shared: &SharedNetwork) -> Result<()> {
        let links: Vec<_> = self
            .handle
            .link()
            .get()
            .execute()
            .try_collect()
            .await
            .context("cannot list interfaces")?;
        let mut fresh = Network::default();
        for link in links {
            apply(&mut fresh, Message::NewLink(link));
        }

        let mut addresses = self.handle.address().get().execute();
        while let Some(address) = addresses
            .try_next()
            .await
            .context("cannot list addresses")?
        {
            apply(&mut fresh, Message::NewAddress(address));
        }

        shared.change(|network| {
            std::mem::swap(&mut network.links, &mut fresh.links);
            std::mem::swap(&mut network.addresses, &mut fresh.addresses);
            std::mem::swap(&mut network.subnets, &mut fresh.subnets);
        });
        Ok(())
    }
}

impl SharedNetwork {
    /// The host's interfaces and addresses as they are now. Nothing keeps the result up to date.
    pub async fn snapshot() -> Result<Self> {
        let network = Self::default();
        Netlink::open()?.survey(&network).await?;
        Ok(network)
    }
}

/// Keeps a `SharedNetwork` up to date.
pub struct NetworkMonitor {
    netlink: Netlink,
    shared: SharedNetwork,
    events: BoxStream<'static, NetlinkPayload<Message>>,
    _connection: JoinSet<()>,
}

impl NetworkMonitor {
    /// Returns once `shared` is whole. It subscribes first, so nothing falls between the survey and
    /// the notifications.
    pub async fn start(netlink: Netlink, shared: SharedNetwork) -> Result<Self> {
        let groups = [
            MulticastGroup::Link,
            MulticastGroup::Ipv4Ifaddr,
            MulticastGroup::Ipv6Ifaddr,
        ];
        let (connection, handle, events) =
            rtnetlink::new_multicast_connection(&groups).context("cannot follow netlink")?;
        let mut task = JoinSet::new();
        task.spawn(async move {
            connection.await;
            drop(handle);
        });
        netlink.survey(&shared).await?;
        Ok(Self {
            netlink,
            shared,
            events: events.map(|(message, _)| message.payload).boxed(),
            _connection: task,
        })
    }

    pub async fn run(mut self) {
        loop {
            while let Some(NetlinkPayload::InnerMessage(message)) = self.events.next().await {
                self.shared.change(|network| apply(network, message));
            }
            // The kernel has dropped notifications. What it still holds for this socket is
            // older than the gap, so start afresh.
            self = loop {
                match Self::start(self.netlink.clone(), self.shared.clone()).await {
                    Ok(fresh) => break fresh,
                    Err(error) => tracing::warn!("{error:#}; trying again"),
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            };
        }
    }
}

pub(super) fn apply(network: &mut Network, message: Message) {
    // A bridge tells of its ports with the same messages, under its own family.
    let is_device = |link: &LinkMessage| {
        link.header.interface_family == rtnetlink::packet_route::AddressFamily::Unspec
    };
    match message {
        Message::NewLink(message) if is_device(&message) => {
            if let Some(link) = Link::of(&message) {
                network.links.insert(link.index, link);
            }
        }
        Message::DelLink(message) if is_device(&message) => {
            network.links.remove(&message.header.index);
        }
        Message::NewAddress(message) => {
            if let Some(assigned) = address(&message) {
                network.add_address(assigned);
            }
        }
        Message::DelAddress(message) => {
            if let Some(assigned) = address(&message) {
                network.remove_address(&assigned);
            }
        }
        _ => {}
    }
}

fn address(message: &AddressMessage) -> Option<AssignedAddress> {
    let mut ip = None;
    let mut metric = 0;
    for attribute in &message.attributes {
        match attribute {
            // With a peer, `Address` is the other end's.
            AddressAttribute::Local(local) => ip = Some(*local),
            AddressAttribute::Address(address) => ip = ip.or(Some(*address)),
            AddressAttribute::RoutePriority(priority) => metric = *priority,
            _ => {}
        }
    }

    let unusable = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
    Some(AssignedAddress {
        link: message.header.index,
        ip: ip?,
        prefix_length: message.header.prefix_len,
        is_tentative: message.header.flags.intersects(unusable),
        may_be_source: message.header.scope != AddressScope::Host
            && !message
                .header
                .flags
                .contains(AddressHeaderFlags::Deprecated),
        metric,
    })
}
