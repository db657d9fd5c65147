//! Bringing definitions into the engine, the same way at start-up and on reload.

use std::{collections::BTreeSet, iter, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};

use super::core::{Core, Errand};
use crate::{
    config::Vip,
    engine::{Edit, Plan},
    probe::{Probe, ProbeBuilder},
};

/// How many VIPs to edit before the engine's thread gets to look at check results again.
const STEP: usize = 32;

/// A plan's new and changed VIPs, with all that they need built.
pub struct PreparedVips {
    edits: Vec<(Edit, Vec<Probe>)>,
    files: BTreeSet<PathBuf>,
    new_checks: usize,
}

impl PreparedVips {
    pub fn build(plan: &Plan, builder: &mut ProbeBuilder) -> Result<Self> {
        let build = |vip: &Arc<Vip>| {
            let probes = vip
                .checks
                .iter()
                .map(|check| builder.build(check))
                .collect::<Result<_, _>>();
            Ok((
                Edit::Put(vip.clone()),
                probes.with_context(|| format!("VIP {}", vip.name))?,
            ))
        };
        Ok(Self {
            edits: plan.definitions().map(build).collect::<Result<_>>()?,
            files: plan
                .definitions()
                .filter_map(|vip| vip.policy.lower_priority_file.clone())
                .collect(),
            new_checks: plan.new_checks(),
        })
    }

    /// The errands, in order. The files come first, so that no VIP has full priority for a moment.
    pub fn errands(self) -> impl Iterator<Item = Errand> {
        let files: Vec<_> = self
            .files
            .into_iter()
            .map(|path| (path.clone(), path.exists()))
            .collect();
        let first: Errand = Box::new(move |core| {
            core.note_files(&files);
            core.scheduler.expect(self.new_checks);
        });
        iter::once(first).chain(in_steps(self.edits, Core::edit))
    }
}

/// Errands that hand all the items to `each`, a few at a time.
pub fn in_steps<T: Send + 'static>(
    items: Vec<T>,
    each: fn(&mut Core, Vec<T>),
) -> impl Iterator<Item = Errand> {
    let mut items = items.into_iter();
    let steps = iter::from_fn(move || {
        (items.len() > 0).then(|| items.by_ref().take(STEP).collect::<Vec<_>>())
    });
    steps.map(move |step| -> Errand { Box::new(move |core| each(core, step)) })
}
