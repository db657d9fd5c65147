//! From a check's definition to its probe.

use std::sync::Arc;

use super::{cache::BuildCache, prober::Built, runner::Probe};
use crate::config::{Check, CheckSpec, Unbuildable, with_check_types};

/// The one constructor of probes: for the daemon, and for `validate` and `check`.
#[derive(Default)]
pub struct ProbeBuilder {
    cache: BuildCache,
}

impl ProbeBuilder {
    pub fn build(&mut self, check: &Arc<Check>) -> Result<Probe, Unbuildable> {
        let prober = build_prober(&check.spec, &mut self.cache)?;
        Ok(Probe::new(check.clone(), prober))
    }

    /// Fails if `build` would.
    pub fn verify(&mut self, check: &Check) -> Result<(), Unbuildable> {
        build_prober(&check.spec, &mut self.cache)?;
        Ok(())
    }
}

macro_rules! declare_build_prober {
    ($(#[doc = $doc:literal] $name:ident: $table:ident => $spec:ident,)*) => {
        fn build_prober(spec: &CheckSpec, cache: &mut BuildCache) -> Built {
            match spec {
                $(CheckSpec::$spec(spec) => super::$name::build(spec.clone(), cache),)*
            }
        }
    };
}

with_check_types!(declare_build_prober);
