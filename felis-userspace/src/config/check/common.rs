//! What every check has, whatever its type.

use std::{net::IpAddr, sync::Arc, time::Duration};

use super::{always::Always, redactions::Redactions, scope::AddressGuard, types::CheckSpec};
use crate::config::Name;

/// A check's whole definition. Two that are equal measure the same thing in the same way.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub name: Name,
    pub interval: Duration,
    pub timeout: Duration,
    pub rise: u32,
    pub fall: u32,
    pub detailed_metrics: bool,
    /// Whether this is a top-level check, with one probe for all the VIPs that use it.
    pub is_shared: bool,
    /// Whether this is a Service's check with no `host`. `spec` is then a template for `Check::at`.
    pub follows_endpoints: bool,
    pub guard: Option<Arc<AddressGuard>>,
    pub spec: CheckSpec,
    /// The check for each address, if it goes to several. `spec` is that of the first.
    pub each_address: Box<[Target]>,
    pub redactions: Redactions,
}

/// A check's one float is never NaN. With `Eq`, two `Arc`s of one check compare without reading it.
impl Eq for Check {}

/// One address of a check with `each_address`.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub address: IpAddr,
    pub spec: CheckSpec,
}

impl Check {
    pub(super) const INTERVAL: Duration = Duration::from_secs(1);
    pub(super) const TIMEOUT: Duration = Duration::from_millis(100);

    /// A check with every other key at its default.
    pub fn new(name: Name, spec: CheckSpec) -> Self {
        Self {
            name,
            interval: Self::INTERVAL,
            timeout: Self::TIMEOUT,
            rise: 1,
            fall: 3,
            detailed_metrics: false,
            is_shared: false,
            follows_endpoints: false,
            guard: None,
            spec,
            each_address: Box::default(),
            redactions: Redactions::default(),
        }
    }

    /// A check that only requires the host to have the VIP's addresses.
    pub(in crate::config) fn of_guard(guard: Arc<AddressGuard>) -> Self {
        Self {
            guard: Some(guard),
            ..Self::new("local_address".into(), CheckSpec::Always(Arc::new(Always)))
        }
    }

    /// The VIPs that a `vips` check counts. No other type has any.
    pub fn counted_vips(&self) -> &[Name] {
        match &self.spec {
            CheckSpec::Quorum(quorum) => &quorum.names,
            _ => &[],
        }
    }

    /// Whether the check has a probe that belongs to one VIP. Only such a check can look at that
    /// VIP's addresses.
    pub fn has_own_probe(&self) -> bool {
        !self.is_shared && self.counted_vips().is_empty()
    }
}

/// Tries to build a check's probe, so that one that cannot be built is an error with a line.
pub type Verify<'a> = &'a mut dyn FnMut(&Check) -> Result<(), Unbuildable>;

/// A probe cannot be built because of one of its keys.
#[derive(Debug, thiserror::Error)]
#[error("{key}: {reason}")]
pub struct Unbuildable {
    pub key: &'static str,
    pub reason: String,
}
