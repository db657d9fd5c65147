//! From a check's definition to its probe.

use std::sync::Arc;

use super::{
    cache::BuildCache,
    prober::{Prober, Weight},
    runner::Probe,
};
use crate::config::{Check, CheckSpec, Unbuildable, with_check_types};

/// The one constructor of probes: for the daemon, and for `validate` and `check`.
#[derive(Default)]
pub struct ProbeBuilder {
    cache: BuildCache,
    /// Whether any check that it has verified needs a thread for heavy checks.
    pub has_seen_heavy: bool,
}

impl ProbeBuilder {
    /// Builds a probe, or none for a `vips` check. After `verify`, this is quick and does no I/O.
    pub fn build(&mut self, check: &Arc<Check>) -> Result<Option<Probe>, Unbuildable> {
        let Some(first) = build_prober(&check.spec, &mut self.cache)? else {
            return Ok(None);
        };
        let mut probers = Vec::with_capacity(check.each_address.len().max(1));
        probers.push(first);
        for target in check.each_address.iter().skip(1) {
            probers.extend(build_prober(&target.spec, &mut self.cache)?);
        }
        Ok(Some(Probe::new(check.clone(), probers)))
    }

    /// Fails if the check cannot work on this host as it is now.
    pub fn verify(&mut self, check: &Check) -> Result<(), Unbuildable> {
        let Some(prober) = build_prober(&check.spec, &mut self.cache)? else {
            return Ok(());
        };
        self.has_seen_heavy |= !matches!(prober.weight(), Weight::Light);
        prober.verify()
    }
}

macro_rules! declare_build_prober {
    ($(#[doc = $doc:literal] $name:ident: $table:ident => $spec:ident,)*) => {
        fn build_prober(spec: &CheckSpec, cache: &mut BuildCache) -> Result<Option<Box<dyn Prober>>, Unbuildable> {
            match spec {
                $(CheckSpec::$spec(spec) => Ok(super::$name::build(spec.clone(), cache)?.into()),)*
            }
        }
    };
}

with_check_types!(declare_build_prober);
