//! When to connect again, and with which capabilities.

use std::time::Duration;

use super::{Code, Failure, packet::Capabilities};
use crate::backoff::Backoff;

/// The backoff for attempts that found nobody.
pub(super) const AFTER_MISSES: Backoff =
    Backoff::new(Duration::from_millis(200), Duration::from_secs(2));

/// The backoff for attempts that were turned away.
pub(super) const AFTER_REFUSALS: Backoff =
    Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// What has come of leaving out capabilities, since the last session.
#[derive(Default)]
pub(super) struct CapabilityRefusals {
    /// Whether a refusal has named no capability, so that felis had to guess.
    pub has_guessed: bool,
    /// Whether the router has refused even the fewest.
    pub has_offered_least: bool,
    /// Whether a connection has been given up for one with all of them.
    pub has_reconnected_for_more: bool,
}

/// What to offer after an attempt that offered these has failed (RFC 5492, section 3). `None` if the
/// failure has nothing to do with capabilities.
pub(super) fn not_refused(offered: Capabilities, failure: &Failure) -> Option<Capabilities> {
    let Failure::Received(refusal) = failure else {
        return None;
    };
    match refusal.code {
        Code::UNSUPPORTED_PARAMETER => Some(Capabilities::default()),
        Code::UNSUPPORTED_CAPABILITY => Some(offered.without(&refusal.data)),
        _ => None,
    }
}

pub(super) fn names_capabilities(failure: &Failure) -> bool {
    matches!(failure, Failure::Received(refusal) if refusal.code == Code::UNSUPPORTED_CAPABILITY && !refusal.data.is_empty())
}

/// The names of the capabilities that are wanted and no longer offered.
pub(super) fn refused(wanted: Capabilities, offered: Capabilities) -> Vec<&'static str> {
    let mut names = Vec::new();
    for ((name, is_wanted), (_, is_offered)) in wanted.list().into_iter().zip(offered.list()) {
        if is_wanted && !is_offered {
            names.push(name);
        }
    }
    names
}
