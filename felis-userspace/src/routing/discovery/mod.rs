//! Finding the routers that the file does not give by address.
//!
//! [`follow`] keeps the answers in the host's `Network`, where the sessions look them up. On an
//! unnumbered link a `RouterSelector` decides who the router is, from the neighbor discovery
//! [`Message`]s that it hears (RFC 4861). A gateway comes from the kernel's routes.

mod gateway;
mod link;
mod message;
mod search;
mod selector;

pub use self::{
    message::Message,
    search::{follow, locate_gateways},
};
