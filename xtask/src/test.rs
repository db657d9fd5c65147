//! `cargo xtask test`.

use std::process::Command;

use anyhow::Result;

use crate::{
    install,
    shell::{self, Run, cargo, is_root},
};

#[derive(clap::Args)]
pub struct Options {
    /// Only the tests whose names contain one of these
    pub filters: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let install = || {
        install::packages(&[install::LAB, install::TESTS].concat())?;
        install::lab_python()
    };
    let build = || {
        cargo()
            .args(["test", "--locked", "--workspace", "--no-run"])
            .run()
    };
    let (programs, ()) = install::beside(install, build)?;
    let this = std::env::current_exe()?;
    let mut test = cargo_test();
    test.env(felis_lab::MORE_PROGRAMS, programs);
    // A lab mostly waits, so there is room for more of them than there are processors.
    let threads = std::thread::available_parallelism()?.get() + 1;
    test.arg("--")
        .args(&options.filters)
        .arg(format!("--test-threads={}", threads.min(12)))
        .run()?;
    if !options.filters.is_empty() {
        return Ok(());
    }

    // The demo is a test too, of the binary that the tests have built.
    shell::again_as_root(&this, &[shell::target().join("debug/felis")])?
        .arg("run")
        .run()
}

/// `cargo test`, with the tests themselves run as root.
pub fn cargo_test() -> Command {
    let mut test = cargo();
    test.args(["test", "--locked", "--workspace", "--no-fail-fast"]);
    if !is_root() {
        eprintln!(
            "Making network namespaces needs root: the tests are built as you, and run with sudo"
        );
        test.args([
            "--config",
            "target.'cfg(target_os = \"linux\")'.runner = ['sudo', '--preserve-env']",
        ]);
    }
    test
}
