//! Threads as the kernel's scheduler sees them.

use std::{fs, time::Duration};

use anyhow::{Context, Result};
use rustix::{
    process::Pid,
    thread::{CpuSet, sched_setaffinity},
};

/// The first process whose name starts so.
pub fn named(start: &str) -> Option<Pid> {
    let is_it =
        |task: &fs::DirEntry| fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with(start));
    Pid::from_raw(fs::read_dir("/proc").ok()?.flatten().find(is_it)?.file_name().to_str()?.parse().ok()?)
}

/// To the first processor.
pub fn pin(thread: Pid) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(0);
    Ok(sched_setaffinity(Some(thread), &set)?)
}

/// How long, and how often, a thread has had a processor.
#[derive(Clone, Copy)]
pub struct Runs {
    pub time: Duration,
    pub count: u64,
}

impl Runs {
    pub fn of(thread: Pid) -> Result<Self> {
        let text = fs::read_to_string(format!("/proc/{thread}/schedstat"))?;
        let field = |at| text.split_whitespace().nth(at).and_then(|field| field.parse().ok()).context("odd schedstat");
        Ok(Self { time: Duration::from_nanos(field(0)?), count: field(2)? })
    }

    pub fn since(self, earlier: Self) -> Self {
        Self { time: self.time.saturating_sub(earlier.time), count: self.count - earlier.count }
    }
}
