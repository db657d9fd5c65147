//! BFD that is switched on and does not come up protects nothing, and must not pass unnoticed.

use std::time::Duration;

use super::{packet::State, session::Status};
use crate::config::Bfd;

/// How long BGP may be up without BFD.
pub const HINT_DELAY: Duration = Duration::from_secs(5);

/// What is known beside the session's own state.
pub struct HintInputs {
    pub is_internal: bool,
    pub router_authenticates: bool,
}

pub fn likely_cause(status: &Status, config: &Bfd, inputs: &HintInputs) -> &'static str {
    match status.remote_state {
        Some(State::AdminDown) => "the router has switched BFD off",
        Some(_) => {
            "the router's packets arrive, and it does not hear ours; check its firewall, \
             `bfd.multihop` and `local_address`"
        }
        None if inputs.router_authenticates => {
            "the router uses BFD authentication, which felis lacks"
        }
        None if config.multihop => {
            "no packet has come from the router; it may have BFD off, \
             or run it single-hop (set `bfd.multihop = false`), or a firewall may drop it"
        }
        None if inputs.is_internal => {
            "no packet has come from the router; BIRD and others run multihop BFD for iBGP, \
             so try `bfd.multihop = true`"
        }
        None => {
            "no packet has come from the router; it may have BFD off, \
             or run it multihop (set `bfd.multihop = true`), or a firewall may drop it"
        }
    }
}
