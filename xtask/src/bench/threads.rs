//! Threads as the kernel's scheduler sees them.

use std::{fs, ops::Range, process::Command, time::Duration};

use anyhow::{Context, Result};
use rustix::{
    process::Pid,
    thread::{CpuSet, sched_setaffinity},
};

use crate::shell::Run;

/// Has a thread run before every ordinary one.
pub fn make_real_time(thread: Pid) -> Result<()> {
    Command::new("chrt")
        .args(["--fifo", "--pid", "1", &thread.to_string()])
        .run()
}

/// Confines a thread, and whatever it starts from now on, to these processors.
pub fn pin(thread: Pid, processors: Range<usize>) -> Result<()> {
    let mut set = CpuSet::new();
    for processor in processors {
        set.set(processor);
    }
    Ok(sched_setaffinity(Some(thread), &set)?)
}

/// How long a thread has had a processor, and how often.
pub struct RunTime {
    pub time: Duration,
    #[cfg_attr(
        not(feature = "packets"),
        allow(dead_code, reason = "read by `packets`")
    )]
    pub turns: u64,
}

pub fn run_time(thread: Pid) -> Result<RunTime> {
    let text = fs::read_to_string(format!("/proc/{thread}/schedstat"))?;
    let field = |at| {
        text.split_whitespace()
            .nth(at)
            .and_then(|field| field.parse().ok())
            .context("odd schedstat")
    };
    Ok(RunTime {
        time: Duration::from_nanos(field(0)?),
        turns: field(2)?,
    })
}

/// The time of all processors since boot, in clock ticks.
#[derive(Clone, Copy)]
pub struct Ticks {
    all: u64,
    /// A virtual machine had work to do, and its hypervisor ran something else.
    stolen: u64,
}

impl Ticks {
    pub fn now() -> Result<Self> {
        let text = fs::read_to_string("/proc/stat")?;
        // After the label: user, nice, system, idle, iowait, irq, softirq and steal.
        let fields = text.split_whitespace().skip(1).take(8);
        let ticks = fields.map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        Ok(Self {
            all: ticks.iter().sum(),
            stolen: *ticks.get(7).context("odd /proc/stat")?,
        })
    }

    pub fn percent_stolen_since(self, earlier: Self) -> f64 {
        (self.stolen - earlier.stolen) as f64 / (self.all - earlier.all) as f64 * 100.0
    }
}
