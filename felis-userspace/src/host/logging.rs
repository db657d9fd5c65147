//! Logging that never makes anything wait, and what a panic does.

use std::{
    io::{self, Write},
    sync::{
        Condvar, Mutex, PoisonError,
        atomic::{AtomicU8, Ordering},
    },
    time::Duration,
};

use rustix::thread::CapabilitySet;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer, Registry,
    filter::Targets,
    fmt::{self, writer::MakeWriterExt},
    layer::SubscriberExt,
    reload,
    util::SubscriberInitExt,
};

use super::{log_copies, privileges};
use crate::{
    config::{LogFormat, LogLevel},
    sync::lock,
};

/// How much waits for a slow reader before lines are dropped.
const BACKLOG_BYTES: usize = 8 << 20;

struct Backlog {
    bytes: Vec<u8>,
    dropped: u64,
    writing: bool,
}

static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog {
    bytes: Vec::new(),
    dropped: 0,
    writing: false,
});
static CHANGED: Condvar = Condvar::new();

/// The least severe `LogLevel` that is printed. The filter may let less severe lines through, to be
/// exported.
static PRINTED: AtomicU8 = AtomicU8::new(0);

#[derive(Clone, Copy)]
pub struct Levels {
    pub printed: LogLevel,
    /// The least severe level that is exported. `None` exports nothing.
    pub exported: Option<LogLevel>,
}

/// Changes the levels of a running daemon.
pub struct LevelControl(reload::Handle<Targets, Registry>);

impl LevelControl {
    pub fn set(&self, levels: Levels) {
        self.0.reload(levels.take_effect()).ok();
    }
}

impl Levels {
    /// Sets the levels, and returns the filter for them. Libraries get to say only what is serious:
    /// at debug level they would print headers, and so secrets.
    fn take_effect(self) -> Targets {
        PRINTED.store(self.printed as u8, Ordering::Relaxed);
        log_copies::keep_from(self.exported);
        let level = match self
            .exported
            .map_or(self.printed, |exported| exported.min(self.printed))
        {
            LogLevel::Debug => LevelFilter::DEBUG,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Error => LevelFilter::ERROR,
        };
        Targets::new()
            .with_default(LevelFilter::ERROR)
            .with_target("felis", level)
    }
}

pub fn start(levels: Levels, format: LogFormat) -> io::Result<LevelControl> {
    let (filter, handle) = reload::Layer::new(levels.take_effect());
    let writer = (|| Queue)
        .with_filter(|line| log_copies::level_of(line) as u8 >= PRINTED.load(Ordering::Relaxed));
    let lines = fmt::layer().with_target(false).with_writer(writer);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(filter)
        .with(lines)
        .with(log_copies::LogCopier)
        .try_init()
        .map_err(io::Error::other)?;
    std::thread::Builder::new()
        .name("felis-log".into())
        .spawn(write_out)?;
    Ok(LevelControl(handle))
}

struct Queue;

/// Each write is one whole line.
impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut backlog = lock(&BACKLOG);
        if backlog.bytes.len() + line.len() > BACKLOG_BYTES {
            backlog.dropped += 1;
        } else {
            backlog.bytes.extend_from_slice(line);
        }
        if !backlog.writing {
            CHANGED.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_out() {
    // This thread starts before the others give up their privileges, and needs none.
    privileges::keep_only(CapabilitySet::empty()).ok();
    loop {
        let mut backlog = lock(&BACKLOG);
        backlog.writing = false;
        CHANGED.notify_all();
        let mut backlog = CHANGED
            .wait_while(backlog, |backlog| backlog.bytes.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        let bytes = std::mem::take(&mut backlog.bytes);
        let dropped = std::mem::take(&mut backlog.dropped);
        backlog.writing = true;
        drop(backlog);
        // Written directly, because the process would wait for the standard library's lock on
        // standard output as it exits. If the output is closed or full, there is nobody to tell.
        let mut rest = &bytes[..];
        while let Ok(count @ 1..) =
            rustix::io::retry_on_intr(|| rustix::io::write(io::stdout(), rest))
        {
            rest = &rest[count..];
        }
        if dropped > 0 {
            tracing::warn!(
                lines = dropped,
                "dropped log lines, because standard output was not being read"
            );
        }
    }
}

/// Gives the last lines a moment to get out.
pub fn flush() {
    let is_busy = |backlog: &mut Backlog| backlog.writing || !backlog.bytes.is_empty();
    CHANGED
        .wait_timeout_while(lock(&BACKLOG), Duration::from_millis(500), is_busy)
        .ok();
}

/// Makes a panic on any thread end the process, so that it never runs half broken with its routes
/// up.
pub fn abort_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        // Set first: the log may be the very thing that is broken.
        let watchdog = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(Duration::from_secs(1));
            std::process::abort()
        });
        if watchdog.is_ok() {
            tracing::error!(
                "a bug in felis; it ends, and its routes with it: {}",
                panic.to_string().replace('\n', " ")
            );
            flush();
        }
        std::process::abort()
    }));
}

#[test]
fn panic_in_task_aborts() {
    use std::os::unix::process::ExitStatusExt;
    const NAME: &str = "host::logging::panic_in_task_aborts";
    if std::env::var_os("FELIS_TEST_PANIC").is_some() {
        let none = rustix::process::Rlimit {
            current: Some(0),
            maximum: Some(0),
        };
        rustix::process::setrlimit(rustix::process::Resource::Core, none).unwrap();
        start(
            Levels {
                printed: LogLevel::Info,
                exported: None,
            },
            LogFormat::Text,
        )
        .unwrap();
        abort_on_panic();
        // Left to itself, tokio would catch this and carry on.
        let task = async { tokio::spawn(async { panic!("planted") }).await.ok() };
        std::thread::spawn(|| super::threads::runtime().unwrap().block_on(task))
            .join()
            .ok();
        return;
    }

    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let output = again
        .args(["--exact", NAME])
        .env("FELIS_TEST_PANIC", "1")
        .output()
        .unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    assert!(String::from_utf8_lossy(&output.stdout).contains("planted"));
}
