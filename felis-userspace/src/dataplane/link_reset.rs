//! The cards whose links a take-over resets.

use crate::host::{Link, Network, ethtool};

/// The drivers that close and open the card at every change of a native program, and not only when
/// one comes or goes.
const RESETTING_DRIVERS: [&str; 1] = ["bnxt_en"];

/// The cards at or beneath a native filter that a change of program resets, each as `name
/// (driver)`.
pub fn cards_reset_by_take_over(link: &Link, network: &Network) -> Vec<String> {
    let cards = network.links_beneath(link).into_iter().chain([link]);
    let resetting = cards.filter_map(|Link { name, .. }| {
        let driver = ethtool::driver(name).ok()?;
        RESETTING_DRIVERS
            .contains(&&*driver)
            .then(|| format!("{name} ({driver})"))
    });
    resetting.collect()
}
