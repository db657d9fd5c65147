//! The command or key that would stop a sender.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;

use super::store::StatusStore;
use crate::config::{Name, ProtocolPorts, host_address};

/// What some packets have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SourceGroup {
    Prefix(IpNet),
    Port(ProtocolPorts),
    /// The fragments after the first, which have no port.
    Fragments,
    /// A protocol that has no ports, or a port that the service's own clients send from.
    Other(ProtocolPorts),
}

impl fmt::Display for SourceGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Prefix(prefix) => match host_address(prefix) {
                Some(host) => host.fmt(f),
                None => prefix.fmt(f),
            },
            Self::Port(service) | Self::Other(service) => service.fmt(f),
            Self::Fragments => f.write_str("fragments"),
        }
    }
}

/// `vip` is the only one that the sender sends to, if there is one.
pub fn against(sender: SourceGroup, vip: Option<&Name>, store: &StatusStore) -> Option<String> {
    let place = vip.map_or("the flooded VIPs".into(), |vip| format!("VIP {vip}"));
    match sender {
        SourceGroup::Prefix(prefix) if is_spared(prefix, vip, store) => None,
        SourceGroup::Prefix(_) => {
            let mut words = vec!["felis".into(), "block".into(), sender.to_string()];
            if let Some(vip) = vip {
                words.extend(["--vip".into(), shlex::try_quote(vip).ok()?.into_owned()]);
            }
            words.extend(store.inputs.site.as_ref().map(|_| "--site".into()));
            Some(words.join(" "))
        }
        SourceGroup::Port(port) => Some(format!(
            "filter.deny_source_ports = [\"{port}\"] in {place}"
        )),
        SourceGroup::Fragments => Some(format!("filter.fragments = \"drop\" in {place}")),
        SourceGroup::Other(_) => None,
    }
}

/// Whether a block might change nothing: the prefix is trusted, or holds a router or a node.
fn is_spared(prefix: IpNet, vip: Option<&Name>, store: &StatusStore) -> bool {
    let status = vip.and_then(|name| store.inputs.vips.get(name));
    let filter = status.and_then(|status| status.latest().filter.clone());
    if filter.is_some_and(|filter| filter.sources.trusts(prefix)) {
        return true;
    }

    let mut hosts: Vec<IpAddr> = store.inputs.network.read(|network| {
        let routers = store
            .neighbors()
            .filter_map(|feed| network.locate(&feed.neighbor.address));
        routers.map(|router| router.ip).collect()
    });
    if let Some(site) = &store.inputs.site {
        hosts.extend(site.status.borrow().nodes.iter().map(|node| node.address));
    }
    hosts.iter().any(|host| prefix.contains(host))
}
