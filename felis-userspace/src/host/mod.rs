//! This machine: its interfaces and addresses, socket options, privileges, threads and files.
//!
//! A [`NetworkMonitor`] keeps the one [`SharedNetwork`] up to date, so that any thread can look at
//! the host's links and addresses without a system call. [`Netlink`] asks about routes, and the
//! [`AddressManager`] changes addresses.

mod addresses;
mod files;
pub mod memory;
mod netlink;
mod network;
pub mod privileges;
mod socket;
pub mod systemd;
pub mod threads;

pub use self::{
    addresses::{AddressManager, ManagedAddress},
    files::{lock_directory, lock_file, write_atomically},
    netlink::{Netlink, NetworkMonitor},
    network::{Endpoints, Link, Network, SharedNetwork, unspecified_like},
    socket::{mark_as_network_control, set_md5_key, set_min_ttl, set_ttl},
};
