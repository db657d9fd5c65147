//! Holds and `on_change` jobs, as a successor is handed them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    effect::Effect,
    hold::{Hold, RouteLevel},
    hooks::HookQueue,
    job::{Job, JobId},
    state::VipState,
};
use crate::{
    clock::Moment,
    config::{CommandLine, Hook, Name, Prefixes, Secret},
};

#[derive(Serialize, Deserialize)]
pub(super) struct SavedHold {
    #[serde(rename = "fitness")]
    level: RouteLevel,
    has_failed: bool,
    recovered_at: Option<Moment>,
    length: Duration,
    until: Option<Moment>,
}

impl SavedHold {
    pub fn of(hold: &Hold) -> Self {
        Self {
            level: hold.level,
            has_failed: hold.has_failed,
            recovered_at: hold.recovered_at.map(Moment::from),
            length: hold.length,
            until: hold.until.map(Moment::from),
        }
    }

    pub fn restore(self) -> Hold {
        Hold {
            level: self.level,
            has_failed: self.has_failed,
            recovered_at: self.recovered_at.map(Instant::from),
            length: self.length,
            until: self.until.map(Instant::from),
            is_released: false,
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedHooks {
    last_id: JobId,
    running: Vec<SavedJob>,
    waiting: Vec<SavedJob>,
}

/// A job with its command, since its VIP may have left the file.
#[derive(Serialize, Deserialize)]
struct SavedJob {
    id: JobId,
    program: String,
    arguments: Vec<String>,
    timeout: Duration,
    vip: Name,
    prefixes: Arc<[IpNet]>,
    from: VipState,
    to: VipState,
    reason: Arc<str>,
}

impl SavedHooks {
    pub fn of(queue: &HookQueue) -> Self {
        Self {
            last_id: queue.last_id,
            running: queue.running.iter().map(SavedJob::of).collect(),
            waiting: queue.waiting.values().map(SavedJob::of).collect(),
        }
    }

    /// Rebuilds the queue. A command that the predecessor had begun ends with it, and so runs
    /// again.
    pub fn restore(self, effects: &mut Vec<Effect>) -> HookQueue {
        let mut queue = HookQueue::default();
        queue.last_id = self.last_id;
        for job in self.running {
            queue.start(job.restore(), effects);
        }
        for job in self.waiting {
            queue.enqueue(job.restore());
        }
        queue
    }
}

impl SavedJob {
    fn of(job: &Job) -> Self {
        let CommandLine { program, arguments } = &job.hook.command;
        Self {
            id: job.id,
            program: program.clone(),
            arguments: arguments.iter().map(|word| word.expose().into()).collect(),
            timeout: job.hook.timeout,
            vip: job.vip.clone(),
            prefixes: job.prefixes.0.clone(),
            from: job.from,
            to: job.to,
            reason: job.reason.clone(),
        }
    }

    fn restore(self) -> Job {
        let command = CommandLine {
            program: self.program,
            arguments: self.arguments.into_iter().map(Secret::new).collect(),
        };
        Job {
            id: self.id,
            hook: Arc::new(Hook {
                command,
                timeout: self.timeout,
            }),
            vip: self.vip,
            prefixes: Prefixes(self.prefixes),
            from: self.from,
            to: self.to,
            reason: self.reason,
        }
    }
}
