//! How much of its timeout a command has used. That is the time for which it ran or slept, and not
//! the time for which it waited for a processor.

use std::{
    fs,
    time::{Duration, Instant},
};

use rustix::process::{Pid, getpid};

const FIRST_LOOK: Duration = Duration::from_millis(10);

pub struct CommandClock {
    limit: Duration,
    charged: Duration,
    looked_at: Instant,
    /// The time until the next look.
    span: Duration,
    processor_time: Duration,
}

impl CommandClock {
    pub fn start(limit: Duration) -> Self {
        Self {
            limit,
            charged: Duration::ZERO,
            looked_at: Instant::now(),
            span: FIRST_LOOK.min(limit),
            processor_time: Duration::ZERO,
        }
    }

    pub fn charged(&self) -> Duration {
        self.charged
    }

    pub fn until_next_look(&self) -> Duration {
        self.span.saturating_sub(self.looked_at.elapsed())
    }

    /// Looks at the helper's descendants, if it is time to.
    pub fn advance(&mut self) {
        if !self.until_next_look().is_zero() {
            return;
        }

        let mut usage = Usage::default();
        for child in children_of(getpid()) {
            usage.add_family(child);
        }
        let used = usage.processor_time.saturating_sub(self.processor_time);
        self.processor_time = self.processor_time.max(usage.processor_time);
        self.charged += if usage.is_runnable {
            used.min(self.looked_at.elapsed())
        } else {
            self.span
        };

        self.looked_at = Instant::now();
        let longest = (self.limit / 8).max(FIRST_LOOK);
        let left = self
            .limit
            .saturating_sub(self.charged)
            .max(Duration::from_millis(1));
        self.span = (self.span * 2).min(longest).min(left);
    }
}

#[derive(Default)]
struct Usage {
    /// The processor time used, with that of the children that have been waited for.
    processor_time: Duration,
    is_runnable: bool,
}

impl Usage {
    fn add_family(&mut self, process: Pid) {
        let id = process.as_raw_nonzero();
        // The four times are the 14th field and those after it; the state is the 3rd.
        let times = stat_fields(&format!("/proc/{id}/stat"))
            .into_iter()
            .skip(11)
            .take(4);
        let ticks: u32 = times.filter_map(|ticks| ticks.parse::<u32>().ok()).sum();
        self.processor_time += Duration::from_millis(10) * ticks;

        for thread in threads_of(process) {
            self.is_runnable |= stat_fields(&format!("{thread}/stat"))
                .first()
                .is_some_and(|state| state == "R");
        }
        for child in children_of(process) {
            self.add_family(child);
        }
    }
}

/// The fields of a `stat` file that follow the name, which may hold anything.
fn stat_fields(path: &str) -> Vec<String> {
    let stat = fs::read(path).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    let fields = stat.rsplit(')').next().unwrap_or_default();
    fields.split_whitespace().map(str::to_owned).collect()
}

/// The `/proc` directories of a process's threads.
fn threads_of(process: Pid) -> impl Iterator<Item = String> {
    let threads = fs::read_dir(format!("/proc/{}/task", process.as_raw_nonzero()));
    threads
        .into_iter()
        .flatten()
        .flatten()
        .map(|thread| thread.path().display().to_string())
}

pub fn children_of(process: Pid) -> Vec<Pid> {
    let lists =
        threads_of(process).filter_map(|thread| fs::read_to_string(thread + "/children").ok());
    let list: String = lists.collect();
    list.split_whitespace()
        .filter_map(|child| Pid::from_raw(child.parse().ok()?))
        .collect()
}
