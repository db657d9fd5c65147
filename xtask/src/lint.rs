//! `cargo xtask lint`: what is not Rust.

use std::{path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    install::{self, Package},
    shell::{Run, root, tools},
};

const SHELL_SCRIPTS: [&str; 7] = [
    ".ci/run",
    "felis-userspace/dist/debian/postinst",
    "felis-userspace/dist/debian/postrm",
    "felis-userspace/dist/debian/prerm",
    "vagrant/client.sh",
    "vagrant/edge.sh",
    "vagrant/router.sh",
];
const PAGE_SCRIPT: &str = "felis-userspace/src/api/page/script.js";

#[derive(clap::Args)]
pub struct Options {
    /// Format the page's script, rather than fail if it is not
    #[arg(long)]
    fix: bool,
}

pub fn run(options: &Options) -> Result<()> {
    install::packages(&[
        Package::new("shellcheck", "shellcheck"),
        Package::new("npm", "npm"),
    ])?;
    Command::new("shellcheck")
        .args(SHELL_SCRIPTS)
        .current_dir(root())
        .run()?;

    Command::new(npm_tool("@biomejs/biome@2.4.10", "biome")?)
        .args([
            "check",
            "--error-on-warnings",
            "--indent-style=space",
            "--line-width=100",
            PAGE_SCRIPT,
        ])
        .args(options.fix.then_some("--write"))
        .current_dir(root())
        .run()?;
    Command::new(npm_tool("typescript@5.9.3", "tsc")?)
        .args([
            "--allowJs",
            "--checkJs",
            "--strict",
            "--noEmit",
            "--target",
            "es2023",
            "--module",
            "es2022",
        ])
        .args(["--moduleDetection", "force", PAGE_SCRIPT])
        .current_dir(root())
        .run()
}

/// Installs a package from the npm registry, unless it is there, and returns its program.
fn npm_tool(package: &str, program: &str) -> Result<PathBuf> {
    let prefix = tools().join("npm").join(package);
    let program = prefix.join("node_modules/.bin").join(program);
    if !program.exists() {
        eprintln!("Installing {package} into {}", prefix.display());
        Command::new("npm")
            .args([
                "install",
                "--silent",
                "--ignore-scripts",
                package,
                "--prefix",
            ])
            .arg(prefix)
            .run()?;
    }
    Ok(program)
}
