//! What VIPs need from the host for as long as they are defined.

use std::{net::IpAddr, path::PathBuf};

use crate::config::{Interface, Vip};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Claim {
    /// `manage_address`: keep this address there.
    Address(Interface, IpAddr),
    /// `lower_priority_file`: say whether it exists.
    File(PathBuf),
}

impl Claim {
    pub fn of(vip: &Vip) -> Vec<Self> {
        let mut claims = Vec::new();
        if let Some(interface) = &vip.managed_on {
            claims.extend(
                vip.prefixes
                    .iter()
                    .map(|prefix| Self::Address(interface.clone(), prefix.addr())),
            );
        }
        if let Some(path) = &vip.policy.lower_priority_file {
            claims.push(Self::File(path.clone()));
        }
        claims
    }
}
