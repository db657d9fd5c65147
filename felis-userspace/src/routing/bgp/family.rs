//! The two address families, and a value for each.

use std::ops::{Index, IndexMut};

use ipnet::IpNet;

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
        match self {
            Self::Ipv4 => "ipv4",
            Self::Ipv6 => "ipv6",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerFamily<T>([T; 2]);

impl<T> PerFamily<T> {
    pub fn from_fn(value: impl FnMut(Family) -> T) -> Self {
        Self(Family::BOTH.map(value))
    }
}

impl PerFamily<bool> {
    /// The families for which it is true.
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
