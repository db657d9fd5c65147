//! The maintenance lock.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use super::weight::WeightScales;
use crate::config::Name;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    /// Whether the routes go, rather than lose priority.
    pub withdraw: bool,
    pub reason: Option<String>,
    pub since: jiff::Timestamp,
    /// Who asked for it, as far as the client has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
}

impl fmt::Display for Drain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.withdraw {
            "drained with --withdraw"
        } else {
            "drained"
        })?;
        self.reason.as_ref().map_or(Ok(()), |reason| {
            write!(f, ": {}", crate::text::one_line(reason))
        })
    }
}

/// Why a drain is refused that would leave a site without a VIP.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LastRoute(pub String);

/// The node's lock and the VIPs', which are independent. A VIP's outlives its removal from the
/// file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drains {
    pub node: Option<Arc<Drain>>,
    pub vips: BTreeMap<Name, Arc<Drain>>,
    /// The partial drains.
    #[serde(default, skip_serializing_if = "WeightScales::is_empty")]
    pub weights: WeightScales,
}

impl Drains {
    /// The stronger of the two locks that can hold a VIP.
    pub fn on(&self, vip: &str, follows_node: bool) -> Option<&Arc<Drain>> {
        let node = if follows_node {
            self.node.as_ref()
        } else {
            None
        };
        node.into_iter()
            .chain(self.vips.get(vip))
            .max_by_key(|drain| drain.withdraw)
    }

    /// Moves a VIP's lock to its new name. If that has one left from an earlier VIP, the stronger
    /// stays.
    pub fn rename(&mut self, from: &str, to: &Name) {
        self.weights.rename(from, to);
        let Some(drain) = self.vips.remove(from) else {
            return;
        };
        if self
            .vips
            .get(to)
            .is_none_or(|left| drain.withdraw || !left.withdraw)
        {
            self.vips.insert(to.clone(), drain);
        }
    }

    /// Sets or lifts a VIP's lock or, without one, the node's.
    pub fn set(&mut self, vip: Option<&Name>, drain: Option<Arc<Drain>>) {
        match (vip, drain) {
            (None, drain) => self.node = drain,
            (Some(vip), Some(drain)) => {
                self.vips.insert(vip.clone(), drain);
            }
            (Some(vip), None) => {
                self.vips.remove(vip);
            }
        }
    }
}
