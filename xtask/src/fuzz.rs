//! `cargo xtask fuzz`.

use std::fs;

use anyhow::Result;

use crate::{
    install,
    shell::{Run, cargo, root},
};

#[derive(clap::Args)]
pub struct Options {
    /// Default: all
    targets: Vec<String>,
    /// For each target
    #[arg(long, default_value_t = 300)]
    seconds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    install::cargo_tool("cargo-fuzz", "0.13.2")?;
    let all = cargo().args(["fuzz", "list"]).read()?;
    for target in all.lines().filter(|target| {
        options.targets.is_empty() || options.targets.iter().any(|name| name == target)
    }) {
        let corpus = root().join("fuzz/corpus").join(target);
        fs::create_dir_all(&corpus)?;
        if target == "config" || target == "import" {
            for example in ["felis.toml", "felis.yaml"] {
                fs::copy(
                    root().join("felis-userspace/dist").join(example),
                    corpus.join(example),
                )?;
            }
        }
        if target == "annotation" {
            let example = "checks: [{ type: http, http: { body: '%{secret:a/b}' } }]\n\
                           filter: { allow: tcp/80 }\npolicy: { hold_down: {} }";
            fs::write(corpus.join("example"), example)?;
        }
        if target == "scram" {
            fs::write(corpus.join("example"), "\x01\x01,s=c2FsdA==,i=2v=\x0f")?;
        }
        // The parsers are safe Rust, so a sanitizer would find nothing, and without one stable Rust
        // will do.
        let limits = [
            format!("-max_total_time={}", options.seconds),
            "-timeout=10".into(),
            "-verbosity=0".into(),
            "-print_final_stats=1".into(),
        ];
        cargo()
            .args([
                "fuzz",
                "run",
                "--sanitizer",
                "none",
                "--codegen-units",
                "16",
                target,
                "--",
            ])
            .args(limits)
            .run()?;
    }
    Ok(())
}
