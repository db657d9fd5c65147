//! The command line.

mod arguments;
mod check;
mod client;
mod drain;
mod events;
mod reload;
mod status;
mod table;
mod top;

use std::{
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, Parser};

pub use self::arguments::Arguments;
use self::{arguments::Command, client::Client};
use crate::{
    config::{self, Config, InvalidConfig},
    daemon,
    probe::{ProbeBuilder, helper},
    text::count,
};

/// A command's answer: exit status 0 or 1.
#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Yes,
    No,
}

impl From<bool> for Answer {
    fn from(yes: bool) -> Self {
        if yes { Self::Yes } else { Self::No }
    }
}

/// Flags that parse and make no sense: exit status 2, as for an unusable file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct UsageError(String);

pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    if let [_, marker, rest @ ..] = &words[..]
        && marker == helper::MARKER
    {
        return helper::main(rest);
    }
    let error = match dispatch(Arguments::parse_from(words).command) {
        Ok(Answer::Yes) => return ExitCode::SUCCESS,
        Ok(Answer::No) => return ExitCode::FAILURE,
        Err(error) => error,
    };
    let (message, status) = match error.downcast_ref::<InvalidConfig>() {
        Some(invalid) => (invalid.illustrated(), 2),
        // Whoever was reading, such as `head`, has had enough.
        None if error
            .downcast_ref::<io::Error>()
            .is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            return ExitCode::FAILURE;
        }
        None => (
            format!("error: {error:#}"),
            if error.is::<UsageError>() { 2 } else { 1 },
        ),
    };
    writeln!(io::stderr(), "{message}").ok();
    ExitCode::from(status)
}

fn dispatch(command: Command) -> Result<Answer> {
    let out = &mut io::stdout();
    match command {
        Command::Run {
            file,
            debug,
            metrics_bind_address: metrics_address,
            health_probe_bind_address: health_address,
        } => {
            daemon::run(&daemon::Options {
                path: std::path::absolute(file.config)?,
                debug,
                metrics_address,
                health_address,
            })?;
        }
        Command::Validate { file } => {
            let config = load(&file.config, &mut ProbeBuilder::default())?;
            let vips = count(config.vips.len(), "VIP");
            let prefixes = count(config.prefixes().count(), "prefix");
            let neighbors = count(config.bgp.neighbors.len(), "neighbor");
            writeln!(
                out,
                "{} is valid: {vips}, {prefixes}, {neighbors}",
                file.config.display()
            )?;
        }
        Command::Check(options) => return check::run(&options, out),
        Command::Reload(options) => return reload::run(&options, out),
        Command::Status { daemon, format } => status::run(&Client::new(&daemon)?, format, out)?,
        Command::Top { daemon } => top::run(&Client::new(&daemon)?)?,
        Command::Events {
            daemon,
            follow,
            format,
        } => events::run(&Client::new(&daemon)?, follow, format, out)?,
        Command::Drain(options) => return drain::drain(&options, out),
        Command::Undrain { daemon, vips } => drain::undrain(&Client::new(&daemon)?, &vips, out)?,
        Command::Healthcheck { daemon, live } => {
            let (status, body) = Client::new(&daemon)?.fetch(
                http::Method::GET,
                if live { "/healthz" } else { "/readyz" },
                None,
            )?;
            out.write_all(&body)?;
            return Ok(status.is_success().into());
        }
        Command::Schema => writeln!(out, "{:#}", config::schema())?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "felis", &mut script);
            out.write_all(&script)?;
        }
        Command::Manpages { directory } => {
            clap_mangen::generate_to(Arguments::command(), directory)?
        }
    }
    Ok(Answer::Yes)
}

/// Reads a file and tries its probes, so that what passes here also starts.
fn load(path: &Path, builder: &mut ProbeBuilder) -> Result<Config> {
    let loaded = config::load(path, None, &mut |check| builder.verify(check))?;
    for warning in &loaded.warnings {
        writeln!(io::stderr(), "warning: {}", warning.illustrated())?;
    }
    Ok(loaded.config)
}
