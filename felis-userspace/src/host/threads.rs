//! Threads, their runtimes, and their standing with the kernel's scheduler.
#![allow(unsafe_code, reason = "a system call that no crate wraps")]

use std::{
    io,
    sync::{OnceLock, mpsc},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{
    runtime::{Handle, Runtime},
    sync::oneshot,
    task::JoinHandle,
};

/// A runtime for one thread.
pub fn runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_name("felis-blocking")
        // See `start_blocking_thread`.
        .thread_keep_alive(Duration::MAX)
        .build()
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .context("cannot start a thread")?;
    Ok(())
}

/// Does slow work on a thread that ends with it. One of `blocking`'s would stay, and keep the
/// privileges of start-up.
pub async fn on_new_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (done, result) = oneshot::channel();
    spawn("felis-blocking", move || {
        done.send(work()).ok();
    })?;
    Ok(result.await?)
}

/// The runtime whose blocking threads serve the whole daemon.
static BLOCKING_POOL: OnceLock<Handle> = OnceLock::new();

/// Gives a runtime a blocking thread for good. When no further thread can be started, tokio queues
/// work for the threads that it has, and panics if it has none.
pub async fn start_blocking_thread(runtime: &Handle) -> Result<()> {
    // So that a lack of threads is an error here.
    on_new_thread(|| ()).await?;
    Ok(runtime.spawn_blocking(|| ()).await?)
}

/// Has the current runtime serve `blocking` from now on.
pub async fn start_blocking_pool() -> Result<()> {
    start_blocking_thread(BLOCKING_POOL.get_or_init(Handle::current)).await
}

/// Runs work that may block on another thread, within the caller's runtime.
pub fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let caller = Handle::current();
    let pool = BLOCKING_POOL.get().cloned().unwrap_or_else(Handle::current);
    pool.spawn_blocking(move || {
        let _context = caller.enter();
        work()
    })
}

type Job = Box<dyn FnOnce(&Runtime) + Send>;

/// A thread with a runtime, started ahead of its work so that giving it the work cannot fail. It
/// ends if it is dropped without any.
pub struct ReservedThread {
    job: mpsc::Sender<Job>,
    pub runtime: Handle,
}

impl ReservedThread {
    pub fn new(name: &str) -> Result<Self> {
        let (job, jobs) = mpsc::channel::<Job>();
        let (started, handle) = mpsc::channel();
        spawn(name, move || match runtime() {
            Err(error) => drop(started.send(Err(error))),
            Ok(runtime) => {
                started.send(Ok(runtime.handle().clone())).ok();
                if let Ok(job) = jobs.recv() {
                    job(&runtime);
                }
                // A task may be stuck in a file system.
                runtime.shutdown_background();
            }
        })?;
        let runtime = handle.recv()?.context("cannot start a runtime")?;
        Ok(Self { job, runtime })
    }

    pub fn run(self, work: impl FnOnce() + Send + 'static) {
        self.job.send(Box::new(|_| work())).ok();
    }

    /// Runs a future, which should end soon after its `StopSignal` resolves.
    pub fn run_async<F: Future>(
        self,
        work: impl FnOnce(StopSignal) -> F + Send + 'static,
    ) -> Worker {
        let (stop, signal) = oneshot::channel();
        let (has_ended, ended) = oneshot::channel();
        let job = move |runtime: &Runtime| {
            runtime.block_on(async { work(signal).await });
            has_ended.send(()).ok();
        };
        self.job.send(Box::new(job)).ok();
        Worker { stop, ended }
    }
}

pub type StopSignal = oneshot::Receiver<()>;

/// A thread at work. Dropping this tells it to stop.
pub struct Worker {
    stop: oneshot::Sender<()>,
    ended: oneshot::Receiver<()>,
}

impl Worker {
    /// Tells the thread to stop, and waits until it has.
    pub async fn stop(self) {
        drop(self.stop);
        self.ended.await.ok();
    }
}

/// Asks for short time slices. From Linux 6.12 on, this thread then runs as it wakes, rather than
/// when a busy processor's slice is over, milliseconds later. It gets no more time than before, and
/// needs no privilege.
pub fn request_short_slices() {
    const MIN_SLICE_NS: u64 = 100_000;
    // An operator who has chosen another policy knows better.
    // SAFETY: it takes no pointer.
    if unsafe { libc::sched_getscheduler(0) } != libc::SCHED_OTHER {
        return;
    }

    let Ok(sched_nice) = rustix::process::getpriority_process(None) else {
        return;
    };
    let attributes = libc::sched_attr {
        size: 0,
        sched_policy: libc::SCHED_OTHER.cast_unsigned(),
        // The commands that checks run are not in a hurry.
        sched_flags: libc::SCHED_FLAG_RESET_ON_FORK.cast_unsigned().into(),
        sched_nice,
        sched_priority: 0,
        sched_runtime: MIN_SLICE_NS,
        sched_deadline: 0,
        sched_period: 0,
    };

    // SAFETY: the kernel only reads the structure, and takes a size of 0 for this, its first
    // version.
    if unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) } != 0 {
        tracing::debug!(error = %io::Error::last_os_error(), "cannot ask for short time slices");
    }
}

/// Lets the daemon's other threads go before this one.
pub fn lower_priority() {
    rustix::process::nice(5).ok();
}
