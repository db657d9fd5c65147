//! From the arguments to a command, and from its end to an exit status.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, Parser};

use super::{
    answer::{self, Answer},
    arguments::{Arguments, Command},
    blocks, capture, check,
    client::Client,
    config_file, drain, events, healthcheck, import, jq_test, reload, restart, restart_job, routes,
    site_status, site_top, sources, status, top, vip_details,
};
use crate::{
    config, daemon,
    host::{fd_keeper, helper},
    probe,
};

pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    if let [_, marker, rest @ ..] = &words[..]
        && marker == helper::MARKER
    {
        return helper::main(
            rest,
            &[probe::EXEC_HELPER, probe::JQ_HELPER, fd_keeper::HELPER],
        );
    }
    match dispatch(Arguments::parse_from(words).command) {
        Ok(Answer::Yes) => ExitCode::SUCCESS,
        Ok(Answer::No) => ExitCode::FAILURE,
        Ok(Answer::BadFile) => ExitCode::from(2),
        Err(error) => report(&error),
    }
}

fn report(error: &anyhow::Error) -> ExitCode {
    // Whoever was reading, such as `head`, has had enough.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::FAILURE;
    }
    let (message, exit_status) = answer::explain(error);
    writeln!(io::stderr(), "{message}").ok();
    exit_status.into()
}

fn dispatch(command: Command) -> Result<Answer> {
    let out = &mut io::stdout();
    match command {
        Command::Run {
            file,
            debug,
            take_over,
            pod_dir,
            force,
            under_init,
            last_good,
            awaited,
            metrics_bind_address,
            health_probe_bind_address,
        } => daemon::run(&daemon::Options {
            path: std::path::absolute(file.config)?,
            format: file.config_format,
            debug,
            take_over,
            last_good,
            is_awaited: awaited,
            pod_dir,
            is_under_init: under_init,
            force,
            metrics_address: metrics_bind_address,
            health_address: health_probe_bind_address,
        })?,
        #[cfg(feature = "kubernetes")]
        Command::Operator(options) => super::cluster::operate(options)?,
        Command::Validate(options) => config_file::validate(&options, out)?,
        Command::Check(options) => return check::run(&options, out),
        Command::Reload(options) => {
            let client = Client::urgent(&options.daemon)?;
            return match restart_job::requested(&client) {
                Some(job) => job.run(&client),
                None => reload::run(&client, &options, out),
            };
        }
        Command::Restart(options) => return restart::run(&options, out),
        Command::Status {
            daemon,
            vips,
            site: true,
            after,
            format,
        } => {
            site_status::run(&Client::new(&daemon)?, &vips, after.as_deref(), format, out)?;
        }
        Command::Status {
            daemon,
            vips,
            format,
            ..
        } if vips.is_empty() => status::run(&Client::new(&daemon)?, format, out)?,
        Command::Status {
            daemon,
            vips,
            format,
            ..
        } => vip_details::run(&Client::new(&daemon)?, &vips, format, out)?,
        Command::Routes {
            daemon,
            neighbor,
            format,
        } => routes::run(&Client::new(&daemon)?, neighbor.as_deref(), format, out)?,
        Command::Top {
            daemon, site: true, ..
        } => site_top::run(&Client::new(&daemon)?)?,
        Command::Top {
            daemon,
            sources: None,
            ..
        } => top::run(&Client::new(&daemon)?)?,
        Command::Top {
            daemon,
            sources: Some(vips),
            by,
            ..
        } => sources::run(Client::new(&daemon)?, &vips, by, out)?,
        Command::Capture(options) => capture::run(&options, out)?,
        Command::Events(options) => events::run(&options, out)?,
        Command::Drain(options) => drain::drain(&options, out)?,
        Command::Undrain(options) => drain::undrain(&options, out)?,
        Command::Weight(options) => drain::weight(&options, out)?,
        Command::Block(options) => return blocks::block(options, out),
        Command::Unblock(options) => return blocks::unblock(&options, out),
        Command::Blocks { daemon, format } => blocks::list(&Client::new(&daemon)?, format, out)?,
        Command::Healthcheck(options) => return healthcheck::run(&options, out),
        Command::Import(source) => return import::run(&source, out),
        Command::JqTest { filter, file } => jq_test::run(&filter, file.as_deref(), out)?,
        Command::Schema => writeln!(out, "{:#}", config::schema())?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "felis", &mut script);
            out.write_all(&script)?;
        }
        Command::Manpages { directory } => {
            clap_mangen::generate_to(Arguments::command(), directory)?;
        }
    }
    Ok(Answer::Yes)
}
