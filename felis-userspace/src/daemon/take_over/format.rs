//! What the two daemons say to each other, in order. With the types inside them, these are format
//! 1.
//!
//! Every later release must read it: add fields with a default, and never rename or reinterpret
//! one. `tests/released` holds each release's conversation.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    clock::Moment,
    config::{Name, ScopedAddress},
    daemon::fd_name::FdName,
    dataplane::{SavedFilter, SavedInterfaces},
    engine::SavedEngine,
    reconcile::{Origin, SavedBlocks, SavedServices},
    routing::{LiveSession, bfd, bgp},
    status::SavedStatus,
};

pub const FORMAT: u32 = 1;

/// The old daemon's first message. It is the same in every format.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub format: u32,
    pub version: String,
}

/// A later message of the old daemon, or else why it goes no further.
pub type Refusable<T> = Result<T, String>;

/// What a successor needs to prepare. It comes with a descriptor of the old process, and then the
/// `Recording` of each generation in its `History`.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// The systemd service whose main process the old daemon is.
    pub unit: Option<String>,
    pub started: Moment,
    #[serde(rename = "holdings")]
    pub fds: BTreeSet<FdName>,
    pub governing: BTreeMap<Name, Origin>,
    pub sessions: BTreeMap<Name, LiveSession>,
    /// The routers that discovery has found, by what the file gives in place of an address.
    pub found_routers: BTreeMap<String, ScopedAddress>,
    /// Where the filter is attached. `None` without the filter.
    pub interfaces: Option<SavedInterfaces>,
    pub address_mark: u32,
    #[serde(default)]
    pub services: SavedServices,
    /// When the old daemon's pod first started, with `--pod-dir`.
    pub pod_start: Option<Timestamp>,
    /// The site's nodes, which a successor with `site.node_selector` goes by until it has its lists.
    #[serde(default)]
    pub site_nodes: Vec<IpAddr>,
}

/// What the successor says.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HandoverMessage {
    /// Asks for the `NodeState`.
    Prepared,
    /// Asks for the `RoutingState`, also after missing one.
    Ready,
    Taken,
}

/// The node's state, sent while the engine is paused.
#[derive(Serialize, Deserialize)]
pub struct NodeState {
    pub engine: SavedEngine,
    pub closing: BTreeSet<IpNet>,
    pub routes: bgp::SavedRib,
    pub status: SavedStatus,
    pub filter: Option<SavedFilter>,
    /// `None` from 0.2.0, and the stored ones then stand.
    pub blocks: Option<SavedBlocks>,
}

/// The sessions' state, sent while the routing thread stands still. It comes with an `FdTransfer`.
#[derive(Serialize, Deserialize)]
pub struct RoutingState {
    pub bgp: bgp::SavedSessions,
    pub bfd: bfd::SavedPeers,
    /// The names of the descriptors in the transfer, in order.
    #[serde(rename = "holdings")]
    pub fds: Vec<FdName>,
}
