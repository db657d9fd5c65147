//! `exec`: the command exits 0.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{Access, access};

use super::{
    cache::BuildCache,
    error::{Detail, ProbeError, failed},
    exec_helper::{Ending, Reply, Request},
    prober::{Attempt, Built, Prober, Probing},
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
        Box::pin(async {
            attempt.doing = "running the command";
            let request = serde_json::to_string(&self.request()).unwrap_or_default() + "\n";
            let reply = attempt.environment.exec.ask(request.as_bytes()).await?;
            match reply.and_then(|line| serde_json::from_str(&line).ok()) {
                Some(reply) => judge(reply),
                None => Err(ProbeError::Unmade("felis's helper has died".into())),
            }
        })
    }

    fn descriptors(&self) -> u32 {
        2
    }
}

impl Exec {
    fn request(&self) -> Request {
        let prefixes: Vec<_> = self.spec.prefixes.iter().map(ToString::to_string).collect();
        Request {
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

fn judge(Reply { ending, last_line }: Reply) -> Result<Detail, ProbeError> {
    let ending = match ending {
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
