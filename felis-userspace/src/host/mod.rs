//! The host: its interfaces and addresses, socket options, privileges, threads and files.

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
    addresses::AddressManager,
    files::{lock_directory, lock_file, write_atomically},
    netlink::{Netlink, NetworkMonitor},
    network::{Link, Network, SharedNetwork},
    socket::{mark_as_network_control, set_md5_key, set_min_ttl, set_ttl},
};
