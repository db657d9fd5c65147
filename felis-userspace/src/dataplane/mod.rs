//! What happens to packets.
//!
//! [`xdp`] is the filter itself. [`Interfaces`] keeps it attached, where the file says or where the
//! [`UplinkFinder`] finds the neighbors, and works out which addresses are the host's own.
//! The [`AttachedFilter`] is what the daemon's threads share of both.
//! [`Blocks`] are the sources that the filter drops on command.
//! [`ManagedAddresses`] keeps VIPs' addresses on the host, [`DiscardRoutes`] keeps the unused ones
//! from looping, and [`site`] keeps in touch with the other nodes.

mod addresses;
mod attached;
mod blocks;
mod discard;
mod flow_renewal;
mod gro;
mod hand_over;
mod interfaces;
mod linger;
mod link_reset;
mod mode_change;
mod neighbor_links;
mod placement;
#[forbid(unsafe_code)]
pub mod site;
mod uplinks;
pub mod xdp;

pub use self::{
    addresses::ManagedAddresses,
    attached::{AttachedFilter, FilterFds, SavedFilter},
    blocks::{BlockGroup, BlockTerms, Blocks, TooManyBlocks},
    discard::DiscardRoutes,
    flow_renewal::renew_flows,
    hand_over::SavedInterfaces,
    interfaces::{Attachments, InterfaceStatus, Interfaces},
    link_reset::cards_reset_by_take_over,
    uplinks::{Sessions, UplinkFinder},
};
