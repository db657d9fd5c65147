//! Searches one unnumbered link for its router.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddrV6},
    time::Duration,
};

use socket2::{Domain, Protocol, Socket, Type};
use tokio::{net::UdpSocket, time::Instant};

use super::{
    message::{self, ALL_NODES, ALL_ROUTERS, Message},
    selector::RouterSelector,
};
use crate::{
    config::{Interface, Locator, ScopedAddress, is_link_local},
    host::{FoundRouter, Link, Netlink, SharedNetwork, SocketFilter, socket},
    text,
};

/// How long answers may take.
const ANSWER_TIME: Duration = Duration::from_millis(150);
const QUICK_ROUND: Duration = Duration::from_millis(700);
const SLOW_ROUND: Duration = Duration::from_secs(4);

pub async fn follow(
    interface: &Interface,
    netlink: &Netlink,
    network: &SharedNetwork,
    report: impl Fn(FoundRouter),
) {
    let mut selector = RouterSelector::default();
    let known = network.read(|network| Some(network.locate(&Locator::Link(interface.clone()))?.ip));
    if let Some(IpAddr::V6(router)) = known {
        selector.presume(router);
    }
    let mut changes = network.changes();
    let current = || network.read(|network| network.link(&interface.0).cloned());
    loop {
        let link = current();
        let searching = async {
            let problem = match &link {
                None => format!("there is no interface {interface}"),
                Some(link) => match Search::open(link, netlink, network) {
                    Ok(search) => return search.run(&mut selector, &report).await,
                    Err(error) => format!(
                        "cannot look for the router on {interface}, \
                         which takes IPv6 and CAP_NET_RAW: {error}"
                    ),
                },
            };
            report(FoundRouter {
                address: None,
                problem: Some(problem),
            });
            tokio::time::sleep(SLOW_ROUND).await;
        };
        let link_changed = async { while changes.changed().await.is_ok() && current() == link {} };
        tokio::select! {
            () = searching => {}
            () = link_changed => {}
        }
    }
}

struct Search<'a> {
    link: &'a Link,
    socket: UdpSocket,
    netlink: &'a Netlink,
    network: &'a SharedNetwork,
}

impl<'a> Search<'a> {
    fn open(link: &'a Link, netlink: &'a Netlink, network: &'a SharedNetwork) -> io::Result<Self> {
        let any = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
        let socket = Socket::new(
            Domain::IPV6,
            Type::RAW.nonblocking(),
            Some(Protocol::ICMPV6),
        )?;
        // Neighbor discovery that has crossed a router is forged (RFC 4861, section 3.1).
        SocketFilter::new(any).ttl_is_255().attach(&socket)?;
        socket.bind_device(Some(link.name.as_bytes()))?;
        socket.set_multicast_hops_v6(255)?;
        socket.set_multicast_loop_v6(false)?;
        socket::mark_as_network_control(&socket, any)?;
        Ok(Self {
            link,
            socket: UdpSocket::from_std(socket.into())?,
            netlink,
            network,
        })
    }

    async fn run(&self, selector: &mut RouterSelector, report: impl Fn(FoundRouter)) {
        let mut is_settled = false;
        loop {
            let started = Instant::now();
            let hardware_address = self.link.hardware_address;
            if !is_settled {
                self.send(ALL_ROUTERS, &message::router_solicitation(hardware_address))
                    .await;
            }
            self.send(ALL_NODES, &message::echo_request()).await;
            self.send(ALL_NODES, &message::router_advertisement(hardware_address))
                .await;
            self.listen(selector, started + ANSWER_TIME).await;

            for address in self.netlink.link_local_neighbors(self.link.index).await {
                if !self.is_own(address) {
                    selector.suggest(address);
                }
            }
            for address in selector.begin_round() {
                let solicitation = message::neighbor_solicitation(address, hardware_address);
                self.send(message::solicited_node(address), &solicitation)
                    .await;
            }
            self.listen(selector, Instant::now() + ANSWER_TIME).await;
            report(self.describe(selector));

            let has_newcomer = self.listen(selector, started + QUICK_ROUND).await;
            is_settled = selector.is_settled() && !has_newcomer;
            while is_settled && started.elapsed() < SLOW_ROUND {
                is_settled = !self.listen(selector, Instant::now() + QUICK_ROUND).await;
            }
        }
    }

    /// Sends a message. What cannot be sent, as on a link that is down, counts as lost.
    async fn send(&self, to: Ipv6Addr, message: &[u8]) {
        let to = SocketAddrV6::new(to, 0, 0, self.link.index);
        tokio::time::timeout(ANSWER_TIME, self.socket.send_to(message, to))
            .await
            .ok();
    }

    /// Takes messages until that time. Returns whether a new node was heard.
    async fn listen(&self, selector: &mut RouterSelector, until: Instant) -> bool {
        let mut buffer = [0; 1500];
        let mut has_newcomer = false;
        while Instant::now() < until
            && let Ok(received) =
                tokio::time::timeout_at(until, self.socket.recv_from(&mut buffer)).await
        {
            if let Ok((length, from)) = received
                && let IpAddr::V6(from) = from.ip()
                && let Some(message) = Message::decode(&buffer[..length])
                && !self.is_own(from)
            {
                has_newcomer |= selector.receive(from, message);
            }
        }
        has_newcomer
    }

    fn is_own(&self, address: Ipv6Addr) -> bool {
        self.network
            .read(|network| network.has_address(self.link.index, address.into()))
    }

    fn describe(&self, selector: &mut RouterSelector) -> FoundRouter {
        let name = &self.link.name;
        let router = selector.decide();
        let candidates = selector.candidates();
        let problem = if candidates.len() > 1 {
            let addresses = text::some_of(candidates.iter().map(Ipv6Addr::to_string));
            Some(format!(
                "there is more than one router on {name} ({addresses}); name one with `address`, \
                 as in {}%{name}",
                candidates[0]
            ))
        } else if router.is_some() {
            None
        } else if self
            .network
            .read(|network| network.addresses_on(self.link.index).any(is_link_local))
        {
            Some(format!("no router has been heard on {name}"))
        } else {
            Some(format!("{name} has no IPv6 link-local address"))
        };
        FoundRouter {
            address: router.map(|ip| ScopedAddress {
                ip: ip.into(),
                interface: Some(Interface(name.clone())),
            }),
            problem,
        }
    }
}
