//! What a take-over does to each neighbor's sessions, given the old file and the new.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use crate::config::{Asn, Bfd, Bgp, Config, Name, Neighbor, Router};

/// What is known of a session that is up.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LiveSession {
    pub asn: Asn,
    pub local_address: IpAddr,
    pub has_route_refresh: bool,
}

#[derive(Clone, Debug)]
pub enum NeighborChange {
    Added(Neighbor),
    Removed(Neighbor),
    Continued {
        before: Box<Neighbor>,
        after: Box<Neighbor>,
        /// The key whose change takes a new BGP session.
        reset_by: Option<&'static str>,
    },
}

impl NeighborChange {
    /// The change for each neighbor. One that goes and one that comes at the same address are one
    /// neighbor, renamed.
    pub fn of_each(old: &Config, new: &Config, live: &BTreeMap<Name, LiveSession>) -> Vec<Self> {
        let stays = |name: &Name| new.bgp.neighbors.iter().any(|after| after.name == *name);
        let mut left: Vec<_> = old.bgp.neighbors.iter().collect();
        let mut changes = Vec::new();
        for after in &new.bgp.neighbors {
            let by_name = left.iter().position(|before| before.name == after.name);
            let by_address = || {
                left.iter()
                    .position(|before| before.address == after.address && !stays(&before.name))
            };
            let Some(position) = by_name.or_else(by_address) else {
                changes.push(Self::Added(after.clone()));
                continue;
            };
            let before = left.remove(position);
            let session = live.get(&before.name);
            changes.push(Self::Continued {
                reset_by: neighbors_reason(before, after, session)
                    .or(nodes_reason(old, new, session)),
                before: before.clone().into(),
                after: after.clone().into(),
            });
        }
        changes.extend(left.into_iter().cloned().map(Self::Removed));
        changes
    }

    /// The neighbor's name in the new file, if it has one there.
    pub fn name(&self) -> &Name {
        match self {
            Self::Added(neighbor) | Self::Removed(neighbor) => &neighbor.name,
            Self::Continued { after, .. } => &after.name,
        }
    }

    pub fn before(&self) -> Option<&Neighbor> {
        match self {
            Self::Added(_) => None,
            Self::Removed(before) => Some(before),
            Self::Continued { before, .. } => Some(before),
        }
    }

    pub fn keeps_bgp(&self) -> bool {
        matches!(self, Self::Continued { reset_by: None, .. })
    }

    /// Whether there is nothing to tell of it.
    pub fn is_uneventful(&self) -> bool {
        let Self::Continued { before, after, .. } = self else {
            return false;
        };
        let has_no_bfd = before.bfd.is_none() && after.bfd.is_none();
        self.keeps_bgp() && before.name == after.name && (has_no_bfd || self.keeps_bfd())
    }

    /// Whether the BFD session carries on. Its timers can change while it is up, and its addresses
    /// and ports cannot.
    pub fn keeps_bfd(&self) -> bool {
        let Self::Continued { before, after, .. } = self else {
            return false;
        };
        let has_same_ends = before.address == after.address && before.source == after.source;
        let Some((old, new)) = before.bfd.zip(after.bfd) else {
            return false;
        };
        let Bfd {
            port,
            multihop,
            strict: _,
            transmit: _,
            receive: _,
            multiplier: _,
        } = old;
        has_same_ends && port == new.port && multihop == new.multihop
    }
}

impl fmt::Display for NeighborChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (before, after) = match self {
            Self::Added(_) => return f.write_str("added"),
            Self::Removed(_) => return f.write_str("CLOSED: it has left the file"),
            Self::Continued {
                reset_by: Some(key),
                ..
            } => return write!(f, "RESET: {key} changed"),
            Self::Continued { before, after, .. } => (before, after),
        };
        f.write_str("kept")?;
        if before.name != after.name {
            write!(f, ", and renamed from {}", before.name)?;
        }
        f.write_str(match (before.bfd, after.bfd) {
            (None, Some(_)) => "; BFD starts",
            (Some(_), None) => "; BFD ends, at which some routers RESET it",
            (Some(_), Some(_)) if !self.keeps_bfd() => {
                "; BFD starts afresh, at which some routers RESET it"
            }
            _ => "",
        })
    }
}

/// The key whose change resets the session, if any. What is in the OPEN, or belongs to the TCP
/// connection, cannot change while it lasts.
fn neighbors_reason(
    before: &Neighbor,
    after: &Neighbor,
    session: Option<&LiveSession>,
) -> Option<&'static str> {
    let Neighbor {
        address,
        port,
        source,
        local_asn,
        asn,
        families,
        password,
        multihop,
        min_ttl,
        ttl,
        // A session outlasts a change of these.
        name: _,
        next_hop: _,
        next_hop_ipv6: _,
        additions: _,
        passive: _,
        required: _,
        bfd: _,
    } = before;
    let fits_asn = *asn == after.asn || session.is_some_and(|session| after.may_have(session.asn));
    let fits_source = *source == after.source
        || session.is_some_and(|session| after.source == Some(session.local_address));
    first_unmet(&[
        ("address", *address == after.address),
        ("port", *port == after.port),
        ("local_address", fits_source),
        ("our ASN", *local_asn == after.local_asn),
        ("peer_asn", fits_asn),
        ("families", *families == after.families),
        ("auth_password", *password == after.password),
        ("enable_multihop", *multihop == after.multihop),
        ("ttl_security", *min_ttl == after.min_ttl),
        ("multihop_ttl", *ttl == after.ttl),
    ])
}

fn nodes_reason(old: &Config, new: &Config, session: Option<&LiveSession>) -> Option<&'static str> {
    let Router {
        id,
        is_id_auto: _,
        // Each neighbor has its own copy of these.
        asn: _,
        local_ipv4: _,
        local_ipv6: _,
    } = old.router;
    let Bgp {
        hold_seconds,
        graceful_restart,
        install_metric,
        // A session outlasts a change of these.
        keepalive: _,
        listen: _,
        shutdown_wait: _,
        neighbors: _,
    } = old.bgp;
    // The default routes that were sent and ignored must be asked for again.
    let can_read_defaults = install_metric.is_some()
        || new.bgp.install_metric.is_none()
        || session.is_some_and(|session| session.has_route_refresh);
    first_unmet(&[
        ("router.router_id", id == new.router.id),
        ("bgp.hold_time", hold_seconds == new.bgp.hold_seconds),
        (
            "bgp.graceful_restart",
            graceful_restart == new.bgp.graceful_restart,
        ),
        ("bgp.install_default", can_read_defaults),
    ])
}

fn first_unmet(conditions: &[(&'static str, bool)]) -> Option<&'static str> {
    conditions
        .iter()
        .find(|(_, is_met)| !is_met)
        .map(|(key, _)| *key)
}
