//! `exec`: the command exits 0.

use std::{
    io,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use rustix::{
    fs::{Access, access},
    process::{Pid, Signal, WaitOptions, kill_process_group, waitpgid},
};
use tokio::{io::AsyncReadExt, net::unix::pipe, process::Child};

use super::{
    cache::BuildCache,
    error::{Detail, ProbeError, failed},
    helper,
    prober::{Attempt, Built, Prober, Probing},
};
use crate::{
    config::{self, Secret, Unbuildable, limits},
    text::one_line,
};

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

impl Exec {
    fn spawn(&self) -> io::Result<(ProcessGroup, pipe::Receiver)> {
        let (output, input) = io::pipe()?;
        let prefixes: Vec<_> = self.spec.prefixes.iter().map(ToString::to_string).collect();
        let child = helper::command(helper::EXEC)
            .arg(&self.program)
            .args(self.spec.arguments.iter().map(Secret::expose))
            .env("PATH", search_path())
            .env("FELIS_VIP", &*self.spec.vip)
            .env("FELIS_PREFIXES", prefixes.join(" "))
            .stdin(Stdio::null())
            .stdout(input.try_clone()?)
            .stderr(input)
            .spawn()?;

        let id = child
            .id()
            .and_then(|id| Pid::from_raw(id.cast_signed()))
            .ok_or(io::ErrorKind::NotFound)?;
        Ok((
            ProcessGroup {
                leader: Some(child),
                id,
            },
            pipe::Receiver::from_owned_fd(output.into())?,
        ))
    }

    async fn run(&self) -> Result<Detail, ProbeError> {
        let (mut group, mut pipe) = self
            .spawn()
            .map_err(|error| ProbeError::io("start the command", &error))?;
        let Some(leader) = &mut group.leader else {
            return failed("the command is gone");
        };
        let mut output = OutputTail::default();
        let mut chunk = vec![0; 4096];
        let status = loop {
            tokio::select! {
                status = leader.wait() => break status.map_err(|error| ProbeError::io("wait for the command", &error))?,
                Ok(count @ 1..) = pipe.read(&mut chunk) => output.push(&chunk[..count])?,
            }
        };

        // Not to the end of the pipe: something that the command left running may hold it open.
        while let Ok(count @ 1..) = rustix::io::read(&pipe, &mut chunk[..]) {
            output.push(&chunk[..count])?;
        }
        let ending = match (status.code(), status.signal()) {
            (Some(code), _) => format!("exit status {code}"),
            (_, signal) => format!("killed by signal {}", signal.unwrap_or_default()),
        };
        match (status.success(), output.last_line()) {
            (true, line) => Ok(line.unwrap_or(ending).into()),
            (false, Some(line)) => failed(format!("{ending}: {line}")),
            (false, None) => failed(ending),
        }
    }
}

impl Prober for Exec {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        attempt.doing = "running the command";
        Box::pin(self.run())
    }

    fn descriptors(&self) -> u32 {
        2
    }
}

/// The end of what a command has printed.
#[derive(Default)]
struct OutputTail {
    tail: Vec<u8>,
    total: usize,
}

impl OutputTail {
    fn push(&mut self, bytes: &[u8]) -> Result<(), ProbeError> {
        self.total += bytes.len();
        self.tail.drain(..self.tail.len().saturating_sub(4096));
        self.tail.extend(bytes);
        if self.total > limits::REPLY_BYTES {
            failed("the output is past the limit of 1 MiB")
        } else {
            Ok(())
        }
    }

    fn last_line(&self) -> Option<String> {
        String::from_utf8_lossy(&self.tail)
            .lines()
            .map(str::trim)
            .rfind(|line| !line.is_empty())
            .map(one_line)
    }
}

/// A command's process group, all of which dies when this is dropped.
struct ProcessGroup {
    leader: Option<Child>,
    id: Pid,
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let id = self.id;
        let (Ok(()), Some(mut leader)) = (kill_process_group(id, Signal::KILL), self.leader.take())
        else {
            return;
        };
        tokio::spawn(async move {
            leader.wait().await.ok();
            // As a container's first process, felis inherits the orphans too.
            while let Ok(reaped) = waitpgid(id, WaitOptions::NOHANG) {
                if reaped.is_none() {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            }
        });
    }
}
