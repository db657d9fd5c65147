//! The two address families, and a value for each.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::{Index, IndexMut},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::declare::keywords;

keywords!(
    /// IPv4 unicast or IPv6 unicast.
    Family {
        Ipv4 = "ipv4",
        Ipv6 = "ipv6",
    }
);

impl Family {
    pub const BOTH: [Self; 2] = [Self::Ipv4, Self::Ipv6];

    pub fn of(prefix: &IpNet) -> Self {
        if matches!(prefix, IpNet::V4(_)) {
            Self::Ipv4
        } else {
            Self::Ipv6
        }
    }

    pub fn of_address(address: IpAddr) -> Self {
        Self::of(&address.into())
    }

    /// The wildcard address.
    pub const fn unspecified(self) -> IpAddr {
        match self {
            Self::Ipv4 => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
            Self::Ipv6 => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        }
    }

    /// The family's name, as a sentence spells it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ipv4 => "IPv4",
            Self::Ipv6 => "IPv6",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerFamily<T>([T; 2]);

impl<T> PerFamily<T> {
    pub fn from_fn(value: impl FnMut(Family) -> T) -> Self {
        Self(Family::BOTH.map(value))
    }
}

impl PerFamily<bool> {
    pub fn any(self) -> bool {
        self.0.contains(&true)
    }

    /// The families whose value is true.
    pub fn selected(self) -> impl Iterator<Item = Family> {
        Family::BOTH.into_iter().filter(move |family| self[*family])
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
