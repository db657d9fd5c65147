//! Addresses, prefixes, hosts and interfaces.

use std::{
    collections::BTreeSet,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::value::Scalar;

impl Scalar for IpAddr {
    fn parse(text: &str) -> Result<Self, String> {
        let bare = text
            .strip_prefix('[')
            .and_then(|text| text.strip_suffix(']'))
            .unwrap_or(text);
        bare.parse()
            .map(|address: Self| address.to_canonical())
            .map_err(|_| "expected an IPv4 or IPv6 address".into())
    }
}

impl Scalar for Ipv4Addr {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| "expected an IPv4 address".into())
    }
}

impl Scalar for Ipv6Addr {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| "expected an IPv6 address".into())
    }
}

impl Scalar for IpNet {
    fn parse(text: &str) -> Result<Self, String> {
        let (address, length) = text
            .split_once('/')
            .map_or((text, None), |(address, length)| (address, Some(length)));
        let address: IpAddr = address
            .trim()
            .parse()
            .map_err(|_| "expected an address or a prefix such as 192.0.2.0/24")?;
        let host = Self::from(address);
        let Some(length) = length else {
            return Ok(host);
        };
        let prefix = length
            .trim()
            .parse()
            .ok()
            .and_then(|length| Self::new(address, length).ok());
        let prefix = prefix
            .ok_or_else(|| format!("expected a prefix length from 0 to {}", host.prefix_len()))?;
        if prefix == prefix.trunc() {
            Ok(prefix)
        } else {
            Err(format!(
                "host bits are set; write {} for the prefix or {host} for the host",
                prefix.trunc()
            ))
        }
    }
}

/// The one address of a host prefix.
pub fn host_address(prefix: &IpNet) -> Option<IpAddr> {
    (prefix.prefix_len() == prefix.max_prefix_len()).then(|| prefix.addr())
}

/// The prefix, and then each that is wider.
pub fn covering_prefixes(prefix: IpNet) -> impl Iterator<Item = IpNet> {
    std::iter::successors(Some(prefix), IpNet::supernet)
}

/// A VIP's prefixes, in the file's order. Only the default target of its checks depends on that
/// order.
#[derive(Clone, Debug)]
pub struct Prefixes(pub Arc<[IpNet]>);

impl PartialEq for Prefixes {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || self.to_set() == other.to_set()
    }
}

impl Prefixes {
    pub fn to_set(&self) -> BTreeSet<IpNet> {
        self.iter().copied().collect()
    }
}

impl std::ops::Deref for Prefixes {
    type Target = [IpNet];

    fn deref(&self) -> &[IpNet] {
        &self.0
    }
}

impl Scalar for SocketAddr {
    fn parse(text: &str) -> Result<Self, String> {
        parse_listen_address(text)
    }
}

/// Reads `ADDRESS:PORT`, where no address means all of them.
pub fn parse_listen_address(text: &str) -> Result<SocketAddr, String> {
    let spelled_out = match text.rsplit_once(':') {
        Some(("", port)) => format!("[::]:{port}"),
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    spelled_out.parse().map_err(|_| {
        "expected an address and a port, such as 127.0.0.1:59179, [::1]:59179 or :59179".into()
    })
}

/// A network interface's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Interface(pub String);

impl Scalar for Interface {
    fn parse(text: &str) -> Result<Self, String> {
        let is_odd = |c: char| c == '/' || c.is_whitespace() || c.is_control();
        if (1..16).contains(&text.len()) && !text.contains(is_odd) {
            Ok(Self(text.to_owned()))
        } else {
            Err("expected an interface name: 1 to 15 bytes, with no space or slash".into())
        }
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An address that, if it is link-local, says on which link.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ScopedAddress {
    pub ip: IpAddr,
    pub interface: Option<Interface>,
}

/// Whether another host could be reached at this address, on any link.
pub fn is_routable(address: IpAddr) -> bool {
    !(address.is_unspecified()
        || address.is_multicast()
        || address.is_loopback()
        || is_link_local(address))
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

impl Scalar for ScopedAddress {
    fn parse(text: &str) -> Result<Self, String> {
        let (address, zone) = text
            .split_once('%')
            .map_or((text, None), |(address, zone)| (address, Some(zone)));
        let ip = IpAddr::parse(address)?;
        match (is_link_local(ip), zone) {
            _ if ip.is_unspecified() || ip.is_multicast() => {
                Err("expected one host's address".into())
            }
            (true, None) => {
                Err("a link-local address needs its interface, as in fe80::1%eth0".into())
            }
            (false, Some(_)) => Err("only an IPv6 link-local address takes an interface".into()),
            _ => Ok(Self {
                ip,
                interface: zone.map(Interface::parse).transpose()?,
            }),
        }
    }
}

impl fmt::Display for ScopedAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip.fmt(f)?;
        self.interface
            .as_ref()
            .map_or(Ok(()), |interface| write!(f, "%{interface}"))
    }
}

/// Where a check connects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Scalar for Host {
    fn parse(text: &str) -> Result<Self, String> {
        if let Ok(address) = IpAddr::parse(text) {
            return Ok(Self::Address(address));
        }
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label
                    .bytes()
                    .all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
        };
        let labels = text.strip_suffix('.').unwrap_or(text);
        // All digits is a mistyped address, not a name.
        if text.len() < 255 && labels.split('.').all(is_label) && text.contains(char::is_alphabetic)
        {
            Ok(Self::Name(text.to_ascii_lowercase()))
        } else {
            Err("expected an IP address or a host name, with no port or scheme".into())
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(f),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
        }
    }
}
