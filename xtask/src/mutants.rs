//! `cargo xtask mutants`: shows which bugs in the engine the simulation and the unit tests would miss.
//! `.cargo/mutants.toml` says which files are mutated.

use anyhow::Result;

use crate::{
    install,
    shell::{Run, cargo},
};

#[derive(clap::Args)]
pub struct Options {
    /// For cargo-mutants, such as `--shard 0/20` or `--in-diff FILE`
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    install::cargo_tool("cargo-mutants", "27.1.0")?;
    cargo()
        .arg("mutants")
        .args(&options.arguments)
        .env("PROPTEST_MAX_SHRINK_ITERS", "0")
        .run()
}
