//! What a session says of itself.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{Failure, PerFamily, received::OfferedDefaults};
use crate::config::Asn;

/// The states of RFC 4271, section 8.2.2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SessionState {
    Idle,
    Active,
    Connect,
    OpenSent,
    OpenConfirm,
    Established,
}

impl SessionState {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Active => "active",
            Self::Connect => "connect",
            Self::OpenSent => "opensent",
            Self::OpenConfirm => "openconfirm",
            Self::Established => "established",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NeighborStatus {
    pub state: SessionState,
    /// When the session last came up or went down.
    pub since: Instant,
    pub flaps: u64,
    pub routes: usize,
    /// The last version of the wanted routes that it has been sent in full.
    pub written_version: Option<u64>,
    pub negotiated: Option<Negotiated>,
    pub last_failure: Option<Failure>,
    pub hint: Option<&'static str>,
    pub defaults: OfferedDefaults,
    /// The capabilities that felis has stopped offering.
    pub refused_capabilities: Vec<&'static str>,
    pub malformed_updates: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Negotiated {
    pub asn: Asn,
    pub router_id: Ipv4Addr,
    /// Why the neighbor is sent no routes at all.
    pub suppression: Option<&'static str>,
    pub local_address: IpAddr,
    pub hold: Duration,
    pub keepalive: Duration,
    pub families: PerFamily<bool>,
    /// Why a family's routes cannot be sent.
    pub obstacles: PerFamily<Option<&'static str>>,
    pub has_route_refresh: bool,
    pub capabilities: [(&'static str, bool); 4],
}
