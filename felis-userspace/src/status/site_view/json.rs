//! The JSON of `/api/v1/site`. These names are a promise: add, and never rename.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    config::{Name, Percent, Priority},
    engine::{Drain, VipState},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct SiteView {
    pub now: Timestamp,
    /// The node that has asked the others.
    pub address: IpAddr,
    pub min_serving: usize,
    /// What is amiss with the nodes. Each VIP has its own.
    pub warnings: Vec<String>,
    pub nodes: Vec<Node>,
    /// The VIPs, in order of name.
    pub vips: Vec<Vip>,
    /// The `after` of the next page, if there is one.
    pub next: Option<Name>,
}

/// One node. All that it would have said itself is `None` if it has not reported.
#[derive(Debug, Serialize, Deserialize)]
pub struct Node {
    pub address: IpAddr,
    /// Whether it answers greetings.
    pub up: bool,
    /// Why it has not reported, is not ready, or cannot count.
    pub problem: Option<String>,
    pub hostname: Option<String>,
    pub version: Option<String>,
    pub config_digest: Option<String>,
    pub ready: Option<bool>,
    pub drain: Option<Arc<Drain>>,
    /// What `felis weight` has set for the whole node.
    pub weight_percent: Option<Percent>,
    /// How many of all its VIPs are announced, whatever the query selects.
    pub announced: Option<usize>,
    pub vips: Option<usize>,
    #[serde(flatten)]
    pub rates: Rates,
    /// Its part of all that the routers send to the nodes that have reported.
    pub share: Option<f64>,
}

impl Node {
    /// Its host name or, without one, its address.
    pub fn label(&self) -> String {
        self.hostname
            .clone()
            .unwrap_or_else(|| self.address.to_string())
    }

    /// Its state, in a word or two.
    pub fn state(&self) -> &'static str {
        match self.ready {
            None => "unknown",
            Some(_) if self.drain.is_some() => "drained",
            Some(true) => "ready",
            Some(false) => "not ready",
        }
    }
}

/// Amounts a second. Each is `None` if the node cannot count, or has not reported.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rates {
    pub passed_pps: Option<u64>,
    pub passed_bps: Option<u64>,
    pub dropped_pps: Option<u64>,
    /// The packets that routers send here, wherever they are then served.
    pub routed_pps: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Vip {
    pub name: Name,
    /// How many nodes are known to have a healthy, undrained route.
    pub serving: usize,
    pub warnings: Vec<String>,
    /// The VIP on each of the site's nodes, in their order.
    pub nodes: Vec<VipOnNode>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VipOnNode {
    pub address: IpAddr,
    pub state_name: State,
    pub reason: String,
    /// The priority of its worst route. `None` if no router holds one.
    pub priority: Option<Priority>,
    pub drain: Option<Arc<Drain>>,
    pub weight: Option<f64>,
    pub passed_pps: Option<u64>,
    pub routed_pps: Option<u64>,
    /// The node's part of what the routers send for this VIP.
    pub share: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Announced,
    Pessimized,
    Withdrawn,
    /// The node has no such VIP.
    Absent,
    /// The node has not reported.
    Unknown,
}

impl State {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Announced => "announced",
            Self::Pessimized => "pessimized",
            Self::Withdrawn => "withdrawn",
            Self::Absent => "absent",
            Self::Unknown => "unknown",
        }
    }
}

impl From<VipState> for State {
    fn from(state: VipState) -> Self {
        match state {
            VipState::Announced => Self::Announced,
            VipState::Pessimized => Self::Pessimized,
            VipState::Withdrawn => Self::Withdrawn,
        }
    }
}
