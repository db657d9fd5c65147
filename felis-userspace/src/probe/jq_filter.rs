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

use crate::{config::Unbuildable, text::one_line};

type Filter = jaq_core::Filter<JustLut<Val>>;

const MOST_FILTER_BYTES: usize = 4096;
const MOST_WORKER_BYTES: u64 = 256 << 20;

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
    pub fn verify(&mut self, filter: &str) -> Result<(), Unbuildable> {
        if self.0.contains(filter) {
            return Ok(());
        }
        let code = filter.to_owned();
        let result = if code.len() > MOST_FILTER_BYTES {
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

        result.map_err(|reason| Unbuildable {
            key: "response_jq",
            reason,
        })?;
        self.0.insert(filter.to_owned());
        Ok(())
    }
}

/// The helper's side. A request is a line with the microseconds of processor time that it may take
/// and two lengths, then the filter, and the body. A reply is a line with what is wrong, or an
/// empty one.
pub(super) fn serve(daemon: &UnixStream) -> io::Result<()> {
    for (resource, most) in [(Resource::Data, MOST_WORKER_BYTES), (Resource::Core, 0)] {
        setrlimit(
            resource,
            Rlimit {
                current: Some(most),
                maximum: Some(most),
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
    let mut fuse = Timer::new(ClockId::CLOCK_THREAD_CPUTIME_ID, signal)?;
    let mut set_fuse =
        |time: Duration| fuse.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty());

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
        set_fuse(budget)?;
        let problem = filter
            .as_ref()
            .map_err(String::clone)
            .and_then(|filter| apply(filter, &body))
            .err();
        set_fuse(Duration::ZERO)?;
        let reply = one_line(&problem.unwrap_or_default()) + "\n";
        input.get_mut().write_all(reply.as_bytes())?;
    }
}

/// The daemon hangs up when the time is up, and when it dies.
fn exit_at_hang_up(daemon: &UnixStream) {
    let mut watched = [PollFd::new(daemon, PollFlags::RDHUP)];
    rustix::io::retry_on_intr(|| poll(&mut watched, None)).ok();
    std::process::exit(0);
}

fn apply(filter: &Filter, body: &[u8]) -> Result<(), String> {
    let json = jaq_json::read::parse_single(body)
        .map_err(|error| format!("the body is not JSON: {error}"))?;
    match filter
        .id
        .run((Ctx::<JustLut<Val>>::new(&filter.lut, Vars::new([])), json))
        .next()
    {
        Some(Ok(Val::Bool(true))) => Ok(()),
        Some(Ok(other)) => Err(format!("`response_jq` gave {other}, expected true")),
        Some(Err(exception)) => match exception.get_err() {
            Ok(error) => Err(format!("`response_jq` failed: {error}")),
            Err(_) => Err("`response_jq` halted".into()),
        },
        None => Err("`response_jq` gave nothing, expected true".into()),
    }
}
