//! This machine: its interfaces and addresses, socket options, privileges, threads and files.
//!
//! A [`NetworkMonitor`] keeps the one [`SharedNetwork`] up to date, so that any thread can look at
//! the host's links and addresses without a system call. [`Netlink`] asks about routes, and the
//! [`AddressManager`] changes addresses.

mod addresses;
mod channel;
pub mod connections;
mod conntrack;
mod default_route;
pub mod descriptors;
mod discard;
pub mod ethtool;
pub mod fd_keeper;
mod files;
pub mod helper;
mod link;
pub mod log_copies;
pub mod logging;
pub mod memory;
mod memory_file;
pub mod netdev;
mod netlink;
mod netlink_dump;
mod network;
mod next_hop;
pub mod privileges;
mod site_members;
pub mod socket;
mod socket_filter;
pub mod socket_table;
pub mod state_file;
pub mod systemd;
pub mod threads;
pub mod tls_error;
mod xdp_refusal;

pub use self::{
    addresses::{AddressManager, ManagedAddress},
    channel::{Channel, Received},
    default_route::{DefaultRoute, DefaultRouteEvents, RouteAction},
    discard::{DiscardTable, FamilyDiscards, is_forwarding},
    files::{InUse, StagedFile, lock_directory, lock_file},
    link::{Link, LinkKind},
    memory_file::MemoryFile,
    netlink::{Netlink, NetworkMonitor},
    network::{Endpoints, FoundRouter, Network, SharedNetwork},
    next_hop::{NextHop, default_source, distant_address},
    site_members::SiteMembers,
    socket_filter::SocketFilter,
    xdp_refusal::why_native_xdp_is_refused,
};
