//! Where a neighbor is.

use std::fmt;

use super::{
    address::{Interface, ScopedAddress},
    family::Family,
    value::{Scalar, same_word},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Locator {
    Address(ScopedAddress),
    /// The router at the other end of this link.
    Link(Interface),
    /// The host's default gateway.
    Gateway(Family),
}

impl Locator {
    /// The family of the session's own packets.
    pub fn family(&self) -> Family {
        match self {
            Self::Address(address) => Family::of_address(address.ip),
            Self::Link(_) => Family::Ipv6,
            Self::Gateway(family) => *family,
        }
    }

    /// The interface, if the file names one.
    pub fn interface(&self) -> Option<&Interface> {
        match self {
            Self::Address(address) => address.interface.as_ref(),
            Self::Link(interface) => Some(interface),
            Self::Gateway(_) => None,
        }
    }
}

/// The key `address`.
impl Scalar for Locator {
    fn parse(text: &str) -> Result<Self, String> {
        if same_word(text, "gateway") {
            Ok(Self::Gateway(Family::Ipv4))
        } else if same_word(text, "gateway6") {
            Ok(Self::Gateway(Family::Ipv6))
        } else if text.contains(['.', ':']) {
            ScopedAddress::parse(text).map(Self::Address)
        } else {
            Err(
                "expected an IPv4 or IPv6 address, \"gateway\" or \"gateway6\"; \
                 for the router on a link, give `interface` instead"
                    .into(),
            )
        }
    }
}

impl fmt::Display for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Link(interface) => interface.fmt(f),
            Self::Gateway(Family::Ipv4) => f.write_str("gateway"),
            Self::Gateway(Family::Ipv6) => f.write_str("gateway6"),
        }
    }
}
