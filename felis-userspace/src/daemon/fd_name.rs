//! The name of each thing that the kernel keeps for the daemon. Descriptors go by these names in a
//! take-over, so they are part of its format.

use std::{collections::BTreeMap, fmt, net::SocketAddr, os::fd::OwnedFd, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    config::Name,
    dataplane::{FilterFds, xdp::Group},
    routing::{bfd::Direction, bgp::Side},
};

/// A descriptor's name. In their order, each lock comes before what it guards.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FdName {
    StateLock(PathBuf),
    ApiSocketLock(PathBuf),
    ApiSocket(PathBuf),
    /// The socket at which a successor connects, by its abstract name.
    #[serde(rename = "door")]
    HandoverSocket(String),
    /// The lock on the directory of the pinned maps.
    Pins(PathBuf),
    HttpListener(SocketAddr),
    BgpListener(SocketAddr),
    BfdListener(SocketAddr),
    /// The per-CPU array of `Group::Traffic`.
    Counters,
    /// A BPF link, by interface index.
    Link(u32),
    BgpConnection(Name, Side),
    BfdSocket(Name, Direction),
    /// The per-CPU array of `Group::Relayed`.
    RelayedCounters,
    /// The flow table, if `SavedRelay` has its salt.
    #[serde(rename = "holders")]
    Flows,
    /// A per-CPU array of `Group::Filtered`, by its number.
    FilteredPage(u32),
}

pub type NamedFds = BTreeMap<FdName, OwnedFd>;

/// Gives each of the filter's descriptors its name.
pub fn name_filter_fds(fds: FilterFds) -> impl Iterator<Item = (FdName, OwnedFd)> {
    let links = fds
        .links
        .into_iter()
        .map(|(index, fd)| (FdName::Link(index), fd));
    let counters = fds.counters.into_iter().map(|(page, fd)| match page {
        (Group::Traffic, _) => (FdName::Counters, fd),
        (Group::Relayed, _) => (FdName::RelayedCounters, fd),
        (Group::Filtered, number) => (FdName::FilteredPage(number), fd),
    });
    links
        .chain(counters)
        .chain(fds.flows.map(|fd| (FdName::Flows, fd)))
}

/// The reverse of `name_filter_fds`. It closes any other descriptor.
pub fn into_filter_fds(named: NamedFds) -> FilterFds {
    let mut fds = FilterFds::default();
    for (name, fd) in named {
        match name {
            FdName::Link(index) => fds.links.insert(index, fd),
            FdName::Counters => fds.counters.insert((Group::Traffic, 0), fd),
            FdName::RelayedCounters => fds.counters.insert((Group::Relayed, 0), fd),
            FdName::FilteredPage(number) => fds.counters.insert((Group::Filtered, number), fd),
            FdName::Flows => fds.flows.replace(fd),
            _ => None,
        };
    }
    fds
}

impl fmt::Display for FdName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HttpListener(address)
            | Self::BgpListener(address)
            | Self::BfdListener(address) => address.fmt(f),
            Self::ApiSocket(path) => path.display().fmt(f),
            Self::HandoverSocket(name) => write!(f, "@{name}"),
            other => write!(f, "{other:?}"),
        }
    }
}

impl FdName {
    /// The address of a listening TCP socket.
    pub fn tcp_address(&self) -> Option<SocketAddr> {
        match self {
            Self::HttpListener(address) | Self::BgpListener(address) => Some(*address),
            _ => None,
        }
    }
}
