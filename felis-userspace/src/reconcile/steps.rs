//! The order in which a plan is carried out. There is no I/O here, so the simulation takes the very
//! same steps.

use std::{collections::BTreeSet, path::PathBuf};

use super::plan::Plan;
use crate::engine::Edit;

#[derive(Debug)]
pub enum Step {
    /// The engine makes these edits at once. It handles check results between steps.
    Edit(Vec<Edit>),
    /// Every interface goes over to the filter's new table.
    SwitchTable,
    /// The managed addresses of the new definitions are put on the host.
    AddAddresses,
}

impl Plan {
    /// The plan's steps, in order. `priority_files` are the lower-priority files that exist. No
    /// step has more than `batch` edits.
    pub fn steps(&self, priority_files: &BTreeSet<PathBuf>, batch: usize) -> Vec<Step> {
        let in_batches = |edits: Vec<Edit>| -> Vec<Step> {
            edits
                .chunks(batch)
                .map(|edits| Step::Edit(edits.to_vec()))
                .collect()
        };

        // What is being served must be noted before any of it is withdrawn.
        let mut steps = in_batches(self.inheritances());
        // A prefix is withdrawn while the filter still knows it, and before another VIP takes it.
        steps.extend(in_batches(self.releases()));
        // A prefix can earn a route only once the filter knows it.
        steps.push(Step::SwitchTable);
        // A check that needs its address must find it on its first try.
        steps.push(Step::AddAddresses);
        steps.extend(in_batches(self.puts(priority_files)));
        steps
    }

    fn inheritances(&self) -> Vec<Edit> {
        let edits = self.covered.iter().map(|covered| Edit::Inherit {
            prefix: covered.prefix,
            cover: covered.cover,
            owner: covered.owner.clone(),
        });
        edits.collect()
    }

    fn releases(&self) -> Vec<Edit> {
        let mut edits = Vec::new();
        for change in &self.changed {
            if change.is_rename() {
                edits.push(Edit::Rename {
                    from: change.old.name.clone(),
                    to: change.new.name.clone(),
                });
            }
            if change.old.prefixes != change.new.prefixes {
                edits.push(Edit::Trim(change.new.clone()));
            }
        }
        edits.extend(
            self.removed
                .iter()
                .map(|vip| Edit::Remove(vip.name.clone())),
        );
        edits
    }

    fn puts(&self, priority_files: &BTreeSet<PathBuf>) -> Vec<Edit> {
        let puts = self.definitions().map(|vip| {
            let file = vip.policy.lower_priority_file.as_ref();
            Edit::Put {
                vip: vip.clone(),
                priority_file_exists: file.is_some_and(|path| priority_files.contains(path)),
            }
        });
        puts.collect()
    }
}
