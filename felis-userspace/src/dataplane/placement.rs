//! Choosing where in each stack of devices the filter goes.

use std::collections::BTreeMap;

use super::uplinks::Stack;
use crate::host::{Link, Network};

/// Why each device, by its index, would not take the filter.
pub type Refusals = BTreeMap<u32, String>;

/// An interface that should have the filter.
pub struct FilterPlacement {
    /// The interface. `None` if there is none of that name.
    pub link: Option<Link>,
    /// Whether there is a device above it to try instead.
    pub has_fallback: bool,
    /// What an operator might not expect.
    pub remark: Option<String>,
}

/// The lowest device of each stack that has not refused, by name. There the filter runs in the
/// driver, and sees packets before they are merged.
pub fn choose(
    stacks: &[Stack],
    refusals: &Refusals,
    network: &Network,
) -> BTreeMap<String, FilterPlacement> {
    // A neighbor that has not been heard must not move the filter off the port of one that has.
    let is_redundant = |stack: &Stack| {
        let goes_further = |other: &Stack| {
            !other.lacks_port()
                && stack
                    .links
                    .last()
                    .is_some_and(|bridge| other.links.contains(bridge))
        };
        stack.lacks_port() && stacks.iter().any(goes_further)
    };
    let mut places = BTreeMap::new();
    for stack in stacks.iter().filter(|stack| !is_redundant(stack)) {
        let place = place_in(stack, refusals);
        let name = place.link.as_ref().map_or(&stack.name, |link| &link.name);
        places.insert(name.clone(), place);
    }

    // Beneath another place, packets would be counted twice.
    let chosen: Vec<u32> = places
        .values()
        .filter_map(|place| Some(place.link.as_ref()?.index))
        .collect();
    places.retain(|_, place| {
        let mut above = place.link.iter().flat_map(|link| network.links_above(link));
        !above.any(|link| chosen.contains(&link.index))
    });
    places
}

fn place_in(stack: &Stack, refusals: &Refusals) -> FilterPlacement {
    let mut remark = stack
        .lacks_port()
        .then(|| "no neighbor has been seen behind any of the bridge's ports yet".into());
    let mut links = &stack.links[..];
    while let [above @ .., lowest] = links
        && !above.is_empty()
        && let Some(reason) = refusals.get(&lowest.index)
    {
        remark = Some(format!("the device beneath refused: {reason}"));
        links = above;
    }
    FilterPlacement {
        link: links.last().cloned(),
        has_fallback: links.len() > 1,
        remark,
    }
}
