//! Which nodes make up the site.

use std::net::IpAddr;

/// The file's `site.nodes`, or the Nodes that `site.node_selector` picks just now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteMembers {
    /// The nodes' addresses: sorted, of one family, and at most 64.
    pub nodes: Vec<IpAddr>,
    /// Why this node is none of them.
    pub problem: Option<String>,
    /// Which other Nodes are left out, and why.
    pub warnings: Vec<String>,
}

impl SiteMembers {
    pub fn of(nodes: Vec<IpAddr>) -> Self {
        Self {
            nodes,
            ..Self::default()
        }
    }

    pub fn outside(reason: &str) -> Self {
        Self {
            problem: Some(format!("this node is in no site, since {reason}")),
            ..Self::default()
        }
    }
}
