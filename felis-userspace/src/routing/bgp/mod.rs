//! A BGP speaker that only originates.
//!
//! `session` and `connection` are state machines without sockets or a clock; `speaker` and `peer` drive them.

mod connection;
mod failure;
mod network;
mod notification;
mod packet;
mod peer;
mod rib;
mod session;
mod speaker;
mod status;
#[cfg(test)]
mod tests;
mod update;

use std::ops::{Index, IndexMut};

use ipnet::IpNet;

pub use self::{
    connection::LocalAddresses,
    failure::Failure,
    network::listen,
    notification::{Code, Notification},
    rib::Rib,
    session::{Action, Session, Side},
    speaker::{RouteChange, Routes, Speaker},
    status::{Negotiated, NeighborStatus, SessionState},
};

/// IPv4 unicast or IPv6 unicast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::Ipv4, Self::Ipv6];

    pub fn of(prefix: &IpNet) -> Self {
        if matches!(prefix, IpNet::V4(_)) {
            Self::Ipv4
        } else {
            Self::Ipv6
        }
    }

    pub const fn as_str(self) -> &'static str {
        ["ipv4", "ipv6"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerFamily<T>([T; 2]);

impl<T> PerFamily<T> {
    pub fn from_fn(value: impl FnMut(Family) -> T) -> Self {
        Self(Family::BOTH.map(value))
    }
}

impl<T> Index<Family> for PerFamily<T> {
    type Output = T;

    fn index(&self, family: Family) -> &T {
        &self.0[family as usize]
    }
}

impl<T> IndexMut<Family> for PerFamily<T> {
    fn index_mut(&mut self, family: Family) -> &mut T {
        &mut self.0[family as usize]
    }
}
