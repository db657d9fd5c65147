//! Compiling jq filters, and the helper process that applies them.

use std::{
    collections::{HashMap, HashSet},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use jaq_core::{
    Ctx, Vars,
    data::JustLut,
    load::{Arena, File, Loader},
};
use jaq_json::Val;
use nix::{
    sys::{
        signal::{SigEvent, SigevNotify, Signal},
        timer::{Expiration, Timer, TimerSetTimeFlags},
    },
    time::ClockId,
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Resource, Rlimit, setrlimit},
};
use serde::{Deserialize, Serialize};

use crate::config::Unbuildable;
use crate::host::helper::Role;

pub const HELPER: Role = Role { name: "jq", serve };

type Filter = jaq_core::Filter<JustLut<Val>>;

const MAX_FILTER_BYTES: usize = 4096;
const MAX_WORKER_BYTES: u64 = 256 << 20;

fn compile(code: &str) -> Result<Filter, String> {
    let arena = Arena::default();
    let loader = Loader::new(
        jaq_core::defs()
            .chain(jaq_std::defs())
            .chain(jaq_json::defs()),
    );
    let modules = loader
        .load(&arena, File { code, path: () })
        .map_err(|_| "not a valid jq filter")?;
    let functions = jaq_core::funs()
        .chain(jaq_std::funs())
        .chain(jaq_json::funs());
    jaq_core::Compiler::default()
        .with_funs(functions)
        .compile(modules)
        .map_err(|errors| {
            let names = errors
                .iter()
                .flat_map(|(_, errors)| errors)
                .map(|(name, _)| *name);
            format!("jq has no `{}`", names.collect::<Vec<_>>().join("`, `"))
        })
}

/// Tries each filter once, when the file is read.
#[derive(Default)]
pub struct Compiler(HashSet<String>);

impl Compiler {
    pub fn verify(&mut self, key: &'static str, filter: &str) -> Result<(), Unbuildable> {
        if self.0.contains(filter) {
            return Ok(());
        }
        let code = filter.to_owned();
        let result = if code.len() > MAX_FILTER_BYTES {
            Err("past the limit of 4,096 bytes for a jq filter".into())
        } else {
            // The parser recurses as deep as the filter is long.
            let thread = std::thread::Builder::new()
                .stack_size(256 << 20)
                .spawn(move || compile(&code).and(Ok(())));
            thread.map_or_else(
                |error| Err(error.to_string()),
                |thread| thread.join().unwrap_or(Ok(())),
            )
        };

        result.map_err(|reason| Unbuildable { key, reason })?;
        self.0.insert(filter.to_owned());
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    True,
    NotJson(String),
    /// What the filter gave instead of `true`.
    Otherwise(String),
}

/// The helper's side. A request is a line with the microseconds of processor time that it may take
/// and two lengths, then the filter, and the body. A `Reply` is a line of JSON.
fn serve(daemon: &UnixStream) -> io::Result<()> {
    for (resource, max) in [(Resource::Data, MAX_WORKER_BYTES), (Resource::Core, 0)] {
        setrlimit(
            resource,
            Rlimit {
                current: Some(max),
                maximum: Some(max),
            },
        )?;
    }

    let watched = daemon.try_clone()?;
    std::thread::Builder::new().spawn(move || exit_at_hang_up(&watched))?;
    // A filter that spins must not take the daemon's processor.
    rustix::process::nice(5)?;
    let signal = SigEvent::new(SigevNotify::SigevSignal {
        signal: Signal::SIGPROF,
        si_value: 0,
    });
    let mut cpu_timer = Timer::new(ClockId::CLOCK_THREAD_CPUTIME_ID, signal)?;
    let mut set_cpu_timer = |time: Duration| {
        cpu_timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())
    };

    let mut input = BufReader::new(daemon);
    let mut filters = HashMap::new();
    loop {
        let mut lengths = String::new();
        if input.read_line(&mut lengths)? == 0 {
            return Ok(());
        }
        let mut lengths = lengths
            .split_whitespace()
            .map(|length| length.parse().unwrap_or(0));
        let budget = Duration::from_micros(lengths.next().unwrap_or(0).max(1));
        let mut code = String::new();
        let mut body = Vec::new();
        input
            .by_ref()
            .take(lengths.next().unwrap_or(0))
            .read_to_string(&mut code)?;
        input
            .by_ref()
            .take(lengths.next().unwrap_or(0))
            .read_to_end(&mut body)?;
        if filters.len() > 256 {
            filters.clear();
        }
        let filter = filters.entry(code).or_insert_with_key(|code| compile(code));
        set_cpu_timer(budget)?;
        let reply = match filter {
            Ok(filter) => apply(filter, &body),
            Err(error) => Reply::Otherwise(error.clone()),
        };
        set_cpu_timer(Duration::ZERO)?;
        let reply = serde_json::to_string(&reply)? + "\n";
        input.get_mut().write_all(reply.as_bytes())?;
    }
}

/// Ends the helper when the daemon hangs up, which it does when the time is up and when it dies.
fn exit_at_hang_up(daemon: &UnixStream) {
    let mut watched = [PollFd::new(daemon, PollFlags::RDHUP)];
    rustix::io::retry_on_intr(|| poll(&mut watched, None)).ok();
    std::process::exit(0);
}

fn apply(filter: &Filter, body: &[u8]) -> Reply {
    let json = match jaq_json::read::parse_single(body) {
        Ok(json) => json,
        Err(error) => return Reply::NotJson(error.to_string()),
    };
    let mut what = match outputs(filter, json).next() {
        Some(Ok(Val::Bool(true))) => return Reply::True,
        Some(Ok(other)) => format!("gave {other}, expected true"),
        Some(Err(error)) => error,
        None => "gave nothing, expected true".into(),
    };
    what.truncate(what.floor_char_boundary(8 << 10));
    Reply::Otherwise(what)
}

fn outputs(filter: &Filter, json: Val) -> impl Iterator<Item = Result<Val, String>> {
    let context = Ctx::<JustLut<Val>>::new(&filter.lut, Vars::new([]));
    filter.id.run((context, json)).map(|output| {
        output.map_err(|exception| match exception.get_err() {
            Ok(error) => format!("failed: {error}"),
            Err(_) => "halted".into(),
        })
    })
}

/// Runs a filter in this process, and hands over each output as JSON.
pub fn try_out(
    code: &str,
    json: &[u8],
    mut each: impl FnMut(String) -> io::Result<()>,
) -> anyhow::Result<()> {
    let filter = compile(code).map_err(anyhow::Error::msg)?;
    let json = jaq_json::read::parse_single(json)
        .map_err(|error| anyhow::anyhow!("the input is not JSON: {error}"))?;
    for output in outputs(&filter, json) {
        each(
            output
                .map_err(|error| anyhow::anyhow!("the filter {error}"))?
                .to_string(),
        )?;
    }
    Ok(())
}
