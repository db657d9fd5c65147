//! One run of a VIP's `on_change` command, and the record of those that have ended.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::state::VipState;
use crate::config::{Check, Hook, Name, Prefixes, Secret};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobId(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub id: JobId,
    pub hook: Arc<Hook>,
    pub vip: Name,
    pub prefixes: Prefixes,
    pub from: VipState,
    pub to: VipState,
    pub reason: Arc<str>,
}

impl Job {
    /// The `exec` check that runs the command.
    pub fn as_check(&self) -> Check {
        let variables = [
            ("FELIS_FROM", self.from.as_str()),
            ("FELIS_TO", self.to.as_str()),
            ("FELIS_REASON", &self.reason),
        ];
        let variables = variables.map(|(name, value)| (name.into(), Secret::new(value.into())));
        let vip = (self.vip.clone(), self.prefixes.clone());
        self.hook.as_check(Some(vip), BTreeMap::from(variables))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HookRecord {
    pub succeeded: u64,
    pub failed: u64,
    /// How many jobs were pushed out of a full queue.
    pub skipped: u64,
    /// Why the last run failed. `None` if it succeeded.
    pub last_error: Option<Arc<str>>,
}

impl HookRecord {
    pub(super) fn count(&mut self, error: Option<Arc<str>>) {
        match error {
            Some(_) => self.failed += 1,
            None => self.succeeded += 1,
        }
        self.last_error = error;
    }
}
