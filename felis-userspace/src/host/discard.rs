//! Discard routes for packets that an uplink brings, and that only a default route would carry on.
//!
//! They are in a table of their own. Two rules for each uplink consult it, just before the main
//! table: the first tries the main table without its default route, and the second tries ours. The
//! host's own packets and its guests' never meet them.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::{
    RouteMessageBuilder,
    packet_route::{
        route::{RouteAttribute, RouteHeader, RouteMessage, RouteType},
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
};

use super::{
    default_route::{PROTOCOL, address_family},
    netlink::Netlink,
    next_hop::ip_of,
};
use crate::config::Family;

/// The last priority before the main table's, so that every other rule comes first.
const PRIORITY: u32 = 32_765;

/// One family's discard routes, and the interfaces whose packets meet them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FamilyDiscards {
    pub prefixes: BTreeSet<IpNet>,
    pub uplinks: BTreeSet<String>,
}

#[derive(Clone, Copy)]
pub struct DiscardTable<'a> {
    pub netlink: &'a Netlink,
    pub family: Family,
    pub id: u32,
}

impl DiscardTable<'_> {
    /// The interfaces that have a rule for the table.
    pub async fn uplinks(self) -> Result<BTreeSet<String>> {
        let mut request = self.netlink.handle.rule().get(rtnetlink::IpVersion::V4);
        request.message_mut().header.family = address_family(self.family);
        let rules: Vec<_> = request
            .execute()
            .try_collect()
            .await
            .context("cannot list rules")?;
        let ours = rules.into_iter().filter(|rule| {
            rule.header.family == address_family(self.family)
                && rule.attributes.contains(&RuleAttribute::Table(self.id))
        });
        let names = ours
            .flat_map(|rule| rule.attributes)
            .filter_map(|attribute| match attribute {
                RuleAttribute::Iifname(name) => Some(name),
                _ => None,
            });
        Ok(names.collect())
    }

    /// Makes the kernel's routes and rules those that are wanted.
    pub async fn converge(self, wanted: &FamilyDiscards) -> Result<()> {
        let (routes, rules) = (self.netlink.handle.route(), self.netlink.handle.rule());
        let uplinks = self.uplinks().await?;
        for uplink in uplinks.difference(&wanted.uplinks) {
            let [specific, discard] = self.rules(uplink);
            rules
                .del(discard)
                .execute()
                .await
                .context("cannot remove a rule")?;
            rules.del(specific).execute().await.ok();
        }

        let prefixes = self.prefixes().await?;
        for prefix in prefixes.difference(&wanted.prefixes) {
            routes
                .del(self.route(*prefix)?)
                .execute()
                .await
                .context("cannot remove a route")?;
        }
        for prefix in wanted.prefixes.difference(&prefixes) {
            routes
                .add(self.route(*prefix)?)
                .execute()
                .await
                .context("cannot add a route")?;
        }

        for uplink in wanted.uplinks.difference(&uplinks) {
            // Rules of one priority apply in the order of their adding.
            for rule in self.rules(uplink) {
                rules.del(rule.clone()).execute().await.ok();
                let mut request = rules.add();
                *request.message_mut() = rule;
                request.execute().await.context("cannot add a rule")?;
            }
        }
        Ok(())
    }

    async fn prefixes(self) -> Result<BTreeSet<IpNet>> {
        let mut query = RouteMessage::default();
        query.header.address_family = address_family(self.family);
        let mut dump = self.netlink.handle.route().get(query).execute();
        let mut prefixes = BTreeSet::new();
        while let Some(route) = dump.try_next().await.context("cannot list routes")? {
            if route.attributes.contains(&RouteAttribute::Table(self.id)) {
                let address = route
                    .attributes
                    .iter()
                    .find_map(|attribute| match attribute {
                        RouteAttribute::Destination(address) => ip_of(address),
                        _ => None,
                    });
                let address = address.unwrap_or(self.family.unspecified());
                prefixes.insert(IpNet::new(address, route.header.destination_prefix_length)?);
            }
        }
        Ok(prefixes)
    }

    fn route(self, prefix: IpNet) -> Result<RouteMessage> {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(prefix.addr(), prefix.prefix_len())?;
        Ok(route
            .table_id(self.id)
            .kind(RouteType::BlackHole)
            .protocol(PROTOCOL.into())
            .build())
    }

    fn rules(self, uplink: &str) -> [RuleMessage; 2] {
        let rule = |table| {
            let mut rule = RuleMessage::default();
            rule.header.family = address_family(self.family);
            rule.header.action = RuleAction::ToTable;
            rule.attributes = vec![
                RuleAttribute::Priority(PRIORITY),
                RuleAttribute::Protocol(PROTOCOL.into()),
                RuleAttribute::Iifname(uplink.into()),
                RuleAttribute::Table(table),
            ];
            rule
        };
        let mut specific = rule(RouteHeader::RT_TABLE_MAIN.into());
        specific
            .attributes
            .push(RuleAttribute::SuppressPrefixLen(0));
        [specific, rule(self.id)]
    }
}

/// Whether the host forwards the packets that come in on this interface.
pub fn is_forwarding(family: Family, interface: &str) -> bool {
    let path = match family {
        Family::Ipv4 => format!("/proc/sys/net/ipv4/conf/{interface}/forwarding"),
        Family::Ipv6 => "/proc/sys/net/ipv6/conf/all/forwarding".into(),
    };
    std::fs::read_to_string(path).is_ok_and(|value| value.trim() != "0")
}
