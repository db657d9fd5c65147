//! `exec`: the command exits 0.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustix::fs::{Access, access};

use super::{
    cache::BuildCache,
    error::{Detail, ProbeError, failed},
    exec_helper::{Ending, Reply, Request},
    prober::{Attempt, Built, Prober, Probing, Weight},
};
use crate::config::{self, Unbuildable};

struct Exec {
    spec: Arc<config::Exec>,
    program: PathBuf,
}

pub(super) fn build(spec: Arc<config::Exec>, _: &mut BuildCache) -> Built {
    let program = find_program(&spec.program).map_err(|reason| Unbuildable {
        key: "command",
        reason,
    })?;
    Ok(Box::new(Exec { spec, program }))
}

fn find_program(name: &str) -> Result<PathBuf, String> {
    let is_program = |path: &Path| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    let found = if name.contains('/') {
        Some(PathBuf::from(name)).filter(|path| is_program(path))
    } else {
        std::env::split_paths(&search_path())
            .map(|directory| directory.join(name))
            .find(|path| is_program(path))
    };
    found.ok_or_else(|| match name.split_once(' ') {
        // What follows the space may be a password.
        Some((first, _)) => format!("no shell splits `{first} …` into words; give them as a list"),
        None => format!("there is no program `{name}` that felis may run"),
    })
}

fn search_path() -> std::ffi::OsString {
    std::env::var_os("PATH")
        .unwrap_or_else(|| "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin".into())
}

impl Prober for Exec {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        attempt.doing = "running the command";
        Box::pin(attempt.stopwatch.excluding(self.run(attempt)))
    }

    fn weight(&self) -> Weight {
        Weight::Helper
    }

    fn descriptors(&self) -> u32 {
        2
    }
}

impl Exec {
    async fn run(&self, attempt: &Attempt) -> Result<Detail, ProbeError> {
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
                Some(Reply::TimedOut) => return Err(ProbeError::TimedOut),
                Some(Reply::Ended { ending, last_line }) => {
                    pool.keep(worker);
                    return judge(&ending, last_line);
                }
                None => return Err(ProbeError::Unmade("felis's helper has died".into())),
            }
        }
    }

    fn request(&self, timeout: Duration) -> Request {
        let prefixes: Vec<_> = self.spec.prefixes.iter().map(ToString::to_string).collect();
        Request {
            timeout,
            program: self.program.clone().into(),
            arguments: self
                .spec
                .arguments
                .iter()
                .map(|word| word.expose().to_owned())
                .collect(),
            environment: vec![
                ("PATH".into(), search_path()),
                ("FELIS_VIP".into(), (*self.spec.vip).into()),
                ("FELIS_PREFIXES".into(), prefixes.join(" ").into()),
            ],
        }
    }
}

fn judge(ending: &Ending, last_line: Option<String>) -> Result<Detail, ProbeError> {
    let ending = match *ending {
        Ending::Exited(0) => return Ok(last_line.map_or("exit status 0".into(), Into::into)),
        Ending::Exited(code) => format!("exit status {code}"),
        Ending::Killed(signal) => format!("killed by signal {signal}"),
        Ending::TooMuchOutput => return failed("the output is past the limit of 1 MiB"),
        Ending::Error(errno) => {
            return Err(ProbeError::io(
                "start the command",
                &io::Error::from_raw_os_error(errno),
            ));
        }
    };
    match last_line {
        Some(line) => failed(format!("{ending}: {line}")),
        None => failed(ending),
    }
}
