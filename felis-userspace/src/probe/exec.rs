//! `exec`: the command exits 0.

use std::{
    ffi::{OsStr, OsString},
    io,
    path::Path,
    sync::Arc,
    time::Duration,
};

use rustix::fs::{Access, access};

use super::{
    cache::BuildCache,
    error::{Detail, ProbeError, failed},
    exec_helper::{CommandExit, Reply, Request},
    prober::{Attempt, Built, Prober, Probing, Weight},
};
use crate::config::{self, Unbuildable};

struct Exec {
    spec: Arc<config::Exec>,
}

pub(super) fn build(spec: Arc<config::Exec>, _: &mut BuildCache) -> Built {
    Ok(Box::new(Exec { spec }))
}

fn find_program(name: &str, search_path: &OsStr) -> Result<(), String> {
    let is_program = |path: &Path| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    let is_found = if name.contains('/') {
        is_program(name.as_ref())
    } else {
        std::env::split_paths(search_path).any(|directory| is_program(&directory.join(name)))
    };
    if is_found {
        return Ok(());
    }
    Err(match name.split_once(' ') {
        // What follows the space may be a password.
        Some((first, _)) => {
            format!("no shell splits `{first} …` into words; give them as a list")
        }
        None => format!("there is no program `{name}` that felis may run"),
    })
}

fn search_path(spec: &config::Exec) -> OsString {
    let given = spec.variables.get("PATH").map(|path| path.expose().into());
    given
        .or_else(|| std::env::var_os("PATH"))
        .unwrap_or_else(|| "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin".into())
}

impl Prober for Exec {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        attempt.doing = "running the command";
        Box::pin(async {
            let stopwatch = attempt.stopwatch.clone();
            stopwatch.excluding(self.run(attempt)).await
        })
    }

    fn verify(&self) -> Result<(), Unbuildable> {
        let found = find_program(&self.spec.command.program, &search_path(&self.spec));
        found.map_err(|reason| Unbuildable {
            key: "command",
            reason,
        })
    }

    fn weight(&self) -> Weight {
        Weight::Helper
    }

    fn descriptors(&self) -> u32 {
        2
    }
}

impl Exec {
    async fn run(&self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        let pool = &attempt.environment.exec;
        let request = serde_json::to_string(&self.request(attempt.stopwatch.time_left()));
        let mut worker = pool
            .send((request.unwrap_or_default() + "\n").as_bytes())
            .await?;
        loop {
            match worker
                .reply()
                .await
                .ok()
                .and_then(|line| serde_json::from_str(&line).ok())
            {
                Some(Reply::TakingLong) => attempt.stopwatch.give_up_slot(),
                // The helper may be stuck on a process that cannot be killed.
                Some(Reply::TimedOut { summary }) => {
                    attempt.so_far = summary.map(|line| format!("it had printed: {line}"));
                    return Err(ProbeError::TimedOut);
                }
                Some(Reply::Ended { ending, summary }) => {
                    pool.keep(worker);
                    return judge(&ending, summary);
                }
                None => return Err(ProbeError::Unmade("felis's helper has died".into())),
            }
        }
    }

    fn request(&self, timeout: Duration) -> Request {
        let mut environment = vec![("PATH".into(), search_path(&self.spec))];
        for (name, value) in &self.spec.variables {
            environment.push((name.clone(), value.expose().into()));
        }
        if let Some((vip, prefixes)) = &self.spec.vip {
            let prefixes: Vec<_> = prefixes.iter().map(ToString::to_string).collect();
            environment.push(("FELIS_VIP".into(), vip.as_ref().into()));
            environment.push(("FELIS_PREFIXES".into(), prefixes.join(" ").into()));
        }

        let arguments = self.spec.command.arguments.iter();
        Request {
            timeout,
            program: self.spec.command.program.clone().into(),
            arguments: arguments.map(|word| word.expose().to_owned()).collect(),
            environment,
        }
    }
}

fn judge(ending: &CommandExit, summary: Option<String>) -> Result<Detail, ProbeError> {
    let ending = match *ending {
        CommandExit::Exited(0) => return Ok(summary.map_or("exit status 0".into(), Into::into)),
        CommandExit::Exited(code) => format!("exit status {code}"),
        CommandExit::Killed(signal) => format!("killed by signal {signal}"),
        CommandExit::TooMuchOutput => return failed("the output is past the limit of 1 MiB"),
        CommandExit::Error(errno) => {
            return Err(ProbeError::io(
                "start the command",
                &io::Error::from_raw_os_error(errno),
            ));
        }
    };
    match summary {
        Some(line) => failed(format!("{ending}: {line}")),
        None => failed(ending),
    }
}
