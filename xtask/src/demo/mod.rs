//! `cargo xtask run`: a real failover, and a real drain. Every figure is read from the running
//! system.

mod drain;
mod failover;
mod narration;

use std::{os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};

use self::failover::Failover;
use crate::{install, shell};

#[derive(clap::Args)]
pub struct Options {
    /// Leave the lab up until Ctrl-C, and print commands to try
    #[arg(long, conflicts_with = "arguments")]
    keep: bool,
    /// Use an optimised build
    #[arg(long)]
    release: bool,
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    if let Some(first) = options.arguments.first() {
        let binary = shell::build(options.release)?;
        let mut felis = if first == "run" {
            shell::as_root(binary)
        } else {
            Command::new(binary)
        };
        return Err(felis.args(&options.arguments).exec()).context("cannot start felis");
    }
    let files = shell::prepare_then_be_root(|| {
        let build = || {
            if options.release {
                shell::build(true)
            } else {
                shell::build_plain()
            }
        };
        let ((), binary) = install::beside(|| install::packages(install::LAB), build)?;
        Ok(vec![binary])
    })?;
    let failover = Failover::new(&files[0]);
    failover.play();
    drain::play(&files[0]);
    if options.keep {
        failover.offer();
    }
    Ok(())
}
