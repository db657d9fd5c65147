//! The name of each thing that the kernel keeps for the daemon. Descriptors go by these names in a
//! take-over, so they are part of its format.

use std::{collections::BTreeMap, net::SocketAddr, os::fd::OwnedFd, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    config::Name,
    dataplane::xdp::{Group, PageId},
    routing::{bfd::Direction, bgp::Side},
};

/// Each lock comes before what it guards.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holding {
    StateLock(PathBuf),
    ApiSocketLock(PathBuf),
    ApiSocket(PathBuf),
    /// Where a successor knocks.
    Door(String),
    /// The lock on the directory of the pinned maps.
    Pins(PathBuf),
    HttpListener(SocketAddr),
    BgpListener(SocketAddr),
    BfdListener(SocketAddr),
    /// A per-CPU array of `Counters`.
    Counters,
    /// By interface index.
    Link(u32),
    BgpConnection(Name, Side),
    BfdSocket(Name, Direction),
    /// A per-CPU array of `Relayed`.
    RelayedCounters,
    /// A map from `Flow` to a node's number.
    Holders,
    /// A per-CPU array of `Filtered`, by its number.
    FilteredPage(u32),
}

pub type Holdings = BTreeMap<Holding, OwnedFd>;

impl Holding {
    pub fn of_counters((group, number): PageId) -> Self {
        match group {
            Group::Traffic => Self::Counters,
            Group::Relayed => Self::RelayedCounters,
            Group::Filtered => Self::FilteredPage(number),
        }
    }

    pub fn counter_page(&self) -> Option<PageId> {
        match *self {
            Self::Counters => Some((Group::Traffic, 0)),
            Self::RelayedCounters => Some((Group::Relayed, 0)),
            Self::FilteredPage(number) => Some((Group::Filtered, number)),
            _ => None,
        }
    }

    /// Its address, if it is a listening TCP socket.
    pub fn tcp_address(&self) -> Option<SocketAddr> {
        match self {
            Self::HttpListener(address) | Self::BgpListener(address) => Some(*address),
            _ => None,
        }
    }
}
