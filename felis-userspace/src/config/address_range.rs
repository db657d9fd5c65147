//! A range of addresses, as a pool has them.

use std::{fmt, net::IpAddr, ops::RangeInclusive, sync::Arc};

use ipnet::{
    IpAddrRange, IpNet, IpSubnets, Ipv4AddrRange, Ipv4Subnets, Ipv6AddrRange, Ipv6Subnets,
};

use super::{family::Family, value::Scalar};

#[derive(Clone, Debug, PartialEq)]
pub struct AddressRange {
    /// The range as the file spells it.
    text: Arc<str>,
    range: RangeInclusive<IpAddr>,
}

impl AddressRange {
    pub fn family(&self) -> Family {
        Family::of_address(*self.range.start())
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.range.contains(&address)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.contains(*other.range.start()) || other.contains(*self.range.start())
    }

    /// The addresses, lowest first.
    pub fn addresses(&self) -> IpAddrRange {
        match (*self.range.start(), *self.range.end()) {
            (IpAddr::V4(first), IpAddr::V4(last)) => Ipv4AddrRange::new(first, last).into(),
            (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6AddrRange::new(first, last).into(),
            _ => unreachable!("a range is of one family"),
        }
    }

    /// The fewest prefixes that make up the range.
    pub fn prefixes(&self) -> IpSubnets {
        match (*self.range.start(), *self.range.end()) {
            (IpAddr::V4(first), IpAddr::V4(last)) => Ipv4Subnets::new(first, last, 0).into(),
            (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6Subnets::new(first, last, 0).into(),
            _ => unreachable!("a range is of one family"),
        }
    }

    pub fn size(&self) -> u128 {
        let number = |address: &IpAddr| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        (number(self.range.end()) - number(self.range.start())).saturating_add(1)
    }
}

impl Scalar for AddressRange {
    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = if let Some((first, last)) = text.split_once(['-', '–']) {
            (IpAddr::parse(first.trim())?, IpAddr::parse(last.trim())?)
        } else {
            let prefix = IpNet::parse(text)?;
            (prefix.network(), prefix.broadcast())
        };
        if first.is_ipv4() != last.is_ipv4() || first > last {
            return Err("a range rises, and is of one family".into());
        }

        let is_special = |address: &IpAddr| {
            address.is_unspecified() || address.is_loopback() || address.is_multicast()
        };
        let is_broadcast = matches!(last, IpAddr::V4(last) if last.is_broadcast());
        if is_broadcast || [first, last].iter().any(is_special) {
            return Err("a pool holds unicast addresses that can be routed".into());
        }
        Ok(Self {
            text: text.into(),
            range: first..=last,
        })
    }
}

impl std::str::FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text.trim())
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
