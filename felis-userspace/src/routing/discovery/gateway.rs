//! The host's default gateway.

use crate::{
    config::{Family, Interface, ScopedAddress, is_link_local},
    host::{DefaultRoute, Network},
    text,
};

/// Finds the gateway in `routes`, which has the best first. felis's own counts only if there is no
/// other, since it came from the gateway.
pub fn find(
    family: Family,
    routes: &[DefaultRoute],
    network: &Network,
) -> Result<ScopedAddress, String> {
    let of_family = routes.iter().filter(|route| route.family == family);
    let name = family.name();
    let route = of_family
        .min_by_key(|route| route.is_ours)
        .ok_or(format!("this host has no {name} default route"))?;

    // IPv6 lists routes of one metric apart when they come from advertisements.
    let alike = routes
        .iter()
        .filter(|other| other.family == family && other.metric == route.metric);
    let hops: Vec<_> = alike.flat_map(|route| &route.next_hops).collect();
    match hops[..] {
        [hop] if !hop.address.is_unspecified() && Family::of_address(hop.address) == family => {
            let link = if is_link_local(hop.address) {
                network.link_at(hop.link)
            } else {
                None
            };
            Ok(ScopedAddress {
                ip: hop.address,
                interface: link.map(|link| Interface(link.name.clone())),
            })
        }
        [] | [_] => Err(format!("the {name} default route has no {name} gateway")),
        _ => {
            let gateways = text::some_of(hops.iter().map(|hop| hop.address.to_string()));
            Err(format!(
                "the {name} default route has more than one gateway ({gateways}); \
                 make each a neighbor"
            ))
        }
    }
}
