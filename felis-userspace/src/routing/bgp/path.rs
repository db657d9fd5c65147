//! What the host's links and addresses say of the way to a neighbor.

use std::net::IpAddr;

use super::Failure;
use crate::{
    config::{Neighbor, ScopedAddress},
    host::Network,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Path {
    pub router: Option<ScopedAddress>,
    pub obstacle: Option<Failure>,
    /// Whether a new connection could start from another address than the one that is gone.
    pub has_other_source: bool,
    /// The link's count of carrier changes, which differs after a flap, however short.
    carrier_changes: u32,
}

impl Path {
    /// The path to a neighbor. `local` is the address of the session, if there is one.
    pub fn to(neighbor: &Neighbor, local: Option<IpAddr>, network: &Network) -> Self {
        let links = network.links_to(&neighbor.address);
        let router = network.locate(&neighbor.address).cloned();
        let is_down = links.iter().all(|link| !link.is_up);
        let missing = local
            .or(neighbor.source)
            .filter(|address| !network.is_local(*address));
        let obstacle = match links.first() {
            Some(link) if is_down => Some(Failure::LinkDown(link.name.clone())),
            _ if router.is_none() => {
                let problem = network.problem_locating(&neighbor.address);
                Some(Failure::NotFound(
                    problem.unwrap_or("looking for the router").into(),
                ))
            }
            _ => missing.map(Failure::NoAddress),
        };
        Self {
            has_other_source: matches!(obstacle, Some(Failure::NoAddress(_)))
                && neighbor.source.is_none()
                && (neighbor.multihop
                    || !links.is_empty()
                        && router
                            .as_ref()
                            .is_some_and(|router| router.interface.is_none())),
            router,
            obstacle,
            carrier_changes: links
                .iter()
                .fold(0, |sum, link| link.carrier_changes.wrapping_add(sum)),
        }
    }
}
