//! A process of the lab's.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
    time::Duration,
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group};

use crate::{wait_for, wait_until};

/// A process that is killed, with its children, when this is dropped. If that is during a panic,
/// the end of its log is shown.
pub struct Process {
    child: Child,
    log: PathBuf,
}

/// What a process holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub descriptors: usize,
    pub threads: usize,
    /// Proportional set size, and the part of it that is not mapped files.
    pub pss_bytes: u64,
    pub heap_bytes: u64,
    /// The process's own processor time, and that of the children that it has waited for.
    pub cpu: Duration,
}

impl Process {
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = File::create(&log).expect("a log");
        command
            .stdout(file.try_clone().expect("a log"))
            .stderr(file);
        Self::start_as_is(command, log)
    }

    /// Leaves the command's output where it is pointed.
    pub fn start_as_is(mut command: Command, log: PathBuf) -> Self {
        Self {
            child: command.process_group(0).spawn().expect("a program starts"),
            log,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("our own child");
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("our own child")
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("a process to exit", || self.exited())
    }

    pub fn log_path(&self) -> &Path {
        &self.log
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("`{text}` in the log"), || {
            self.log().contains(text)
        });
    }

    /// The ID of its thread of this name.
    pub fn thread(&self, name: &str) -> libc::pid_t {
        wait_for(&format!("a thread named {name}"), || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.id()))
                .ok()?
                .flatten();
            let is_it = |thread: &fs::DirEntry| {
                fs::read_to_string(thread.path().join("comm"))
                    .is_ok_and(|found| found.trim() == name)
            };
            threads.find(is_it)?.file_name().to_str()?.parse().ok()
        })
    }

    /// Stops one thread, as a debugger would, until the result is dropped.
    #[allow(unsafe_code, reason = "ptrace")]
    pub fn freeze_thread(&self, name: &str) -> impl Drop + use<> {
        struct Frozen(libc::pid_t);
        impl Drop for Frozen {
            fn drop(&mut self) {
                // SAFETY: as below.
                unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0, 0) };
            }
        }
        let id = self.thread(name);
        // SAFETY: none of these calls is given a pointer.
        let stopped = unsafe {
            libc::ptrace(libc::PTRACE_SEIZE, id, 0, 0) == 0
                && libc::ptrace(libc::PTRACE_INTERRUPT, id, 0, 0) == 0
                && libc::waitpid(id, std::ptr::null_mut(), libc::__WALL) == id
        };
        assert!(stopped, "ptrace: {}", std::io::Error::last_os_error());
        Frozen(id)
    }

    pub fn usage(&self) -> Usage {
        Usage::of(self.id())
    }

    /// How often its thread of this name has been given a processor.
    pub fn turns(&self, name: &str) -> u64 {
        let path = format!("/proc/{}/task/{}/schedstat", self.id(), self.thread(name));
        let text = fs::read_to_string(path).expect("a thread that runs");
        text.split_whitespace()
            .nth(2)
            .and_then(|turns| turns.parse().ok())
            .expect("three numbers")
    }

    /// Its own ID, and those of all its descendants.
    pub fn family(&self) -> Vec<u32> {
        let mut family = vec![self.id()];
        let mut at = 0;
        while let Some(id) = family.get(at) {
            let tasks = fs::read_dir(format!("/proc/{id}/task"))
                .into_iter()
                .flatten()
                .flatten();
            let children: String = tasks
                .filter_map(|task| fs::read_to_string(task.path().join("children")).ok())
                .collect();
            family.extend(
                children
                    .split_whitespace()
                    .filter_map(|id| id.parse::<u32>().ok()),
            );
            at += 1;
        }
        family
    }
}

impl Usage {
    /// What a process holds. All zero for one that is gone.
    pub fn of(id: u32) -> Self {
        let read =
            |name: &str| fs::read_to_string(format!("/proc/{id}/{name}")).unwrap_or_default();
        let list = |name: &str| {
            fs::read_dir(format!("/proc/{id}/{name}"))
                .into_iter()
                .flatten()
                .flatten()
        };
        let memory = read("smaps_rollup");
        let stat = read("stat");
        let bytes = |field: &str| {
            memory.lines().find_map(|l| {
                l.strip_prefix(field)?
                    .split_whitespace()
                    .next()?
                    .parse::<u64>()
                    .ok()
            })
        };

        // The children's user and system time is in hundredths of a second, and each thread's own
        // in nanoseconds.
        let ticks = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .skip(13)
            .take(2);

        let own = list("task").filter_map(|task| {
            fs::read_to_string(task.path().join("schedstat"))
                .ok()?
                .split(' ')
                .next()?
                .parse::<u64>()
                .ok()
        });
        Self {
            descriptors: list("fd").count(),
            threads: list("task").count(),
            pss_bytes: bytes("Pss:").unwrap_or(0) << 10,
            heap_bytes: bytes("Pss_Anon:").unwrap_or(0) << 10,
            cpu: Duration::from_nanos(own.sum())
                + Duration::from_millis(
                    10 * ticks
                        .filter_map(|ticks| ticks.parse::<u64>().ok())
                        .sum::<u64>(),
                ),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.exited().is_none() {
            let descendants = self
                .family()
                .into_iter()
                .filter_map(|id| Pid::from_raw(id.cast_signed()));
            kill_process_group(Pid::from_child(&self.child), Signal::KILL).ok();
            for id in descendants {
                kill_process(id, Signal::KILL).ok();
            }
            self.child.wait().ok();
        }

        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- {}\n{}",
                self.log.display(),
                lines[lines.len().saturating_sub(15)..].join("\n")
            );
        }
    }
}
