//! `policy.on_change`: which commands wait, and which may run.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use super::{
    effect::{Effect, Notice},
    job::{Job, JobId},
    state::VipState,
    vip::VipStatus,
};
use crate::config::Name;

/// The `on_change` jobs. A VIP's jobs outlive the VIP, whose removal is a change too.
#[derive(Default)]
pub(super) struct HookQueue {
    pub last_id: JobId,
    pub running: Vec<Job>,
    /// The jobs that wait, oldest first.
    pub waiting: BTreeMap<JobId, Job>,
    waiting_by_vip: HashMap<Name, VecDeque<JobId>>,
}

impl HookQueue {
    const MAX_RUNNING: usize = 8;
    const MAX_WAITING_PER_VIP: usize = 16;

    /// Queues the `on_change` command for the transition that a VIP has just made.
    pub fn follow(&mut self, status: &mut VipStatus, from: VipState, effects: &mut Vec<Effect>) {
        let Some(hook) = status.definition.policy.on_change.clone() else {
            return;
        };
        self.last_id.0 += 1;
        let job = Job {
            id: self.last_id,
            hook,
            vip: status.name.clone(),
            prefixes: status.latest().prefixes.clone(),
            from,
            to: status.state,
            reason: status.transition_reason.clone(),
        };
        self.enqueue(job);

        // The oldest goes, so that the command's last run is always for the present state.
        if self.waiting_by_vip[&status.name].len() > Self::MAX_WAITING_PER_VIP {
            self.take_oldest_of(&status.name);
            status.hook_record.get_or_insert_default().skipped += 1;
            effects.push(Effect::Notice(Notice::HookSkipped {
                vip: status.name.clone(),
            }));
        }
    }

    pub fn enqueue(&mut self, job: Job) {
        let ids = self.waiting_by_vip.entry(job.vip.clone()).or_default();
        ids.insert(ids.partition_point(|id| *id < job.id), job.id);
        self.waiting.insert(job.id, job);
    }

    fn take_oldest_of(&mut self, vip: &str) -> Option<Job> {
        let ids = self.waiting_by_vip.get_mut(vip)?;
        let id = ids.pop_front()?;
        if ids.is_empty() {
            self.waiting_by_vip.remove(vip);
        }
        self.waiting.remove(&id)
    }

    /// Starts the oldest jobs that there is room for, and no two of one VIP.
    pub fn dispatch(&mut self, effects: &mut Vec<Effect>) {
        while self.running.len() < Self::MAX_RUNNING {
            let is_free = |job: &&Job| self.running.iter().all(|running| running.vip != job.vip);
            let next = self
                .waiting
                .values()
                .find(is_free)
                .map(|job| job.vip.clone());
            match next.and_then(|vip| self.take_oldest_of(&vip)) {
                Some(job) => self.start(job, effects),
                None => return,
            }
        }
    }

    pub fn start(&mut self, job: Job, effects: &mut Vec<Effect>) {
        effects.push(Effect::RunHook(Arc::new(job.clone())));
        self.running.push(job);
    }

    pub fn end(&mut self, id: JobId) -> Option<Job> {
        let position = self.running.iter().position(|job| job.id == id)?;
        Some(self.running.remove(position))
    }

    pub fn rename(&mut self, from: &Name, to: &Name) {
        for job in self.running.iter_mut().filter(|job| job.vip == *from) {
            job.vip = to.clone();
        }
        while let Some(mut job) = self.take_oldest_of(from) {
            job.vip = to.clone();
            self.enqueue(job);
        }
    }
}
