//! `cargo xtask lint`: what is not Rust.

use std::{path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    install::{self, Package},
    shell::{Run, root, tools},
};

const SHELL_SCRIPTS: [&str; 8] = [
    ".ci/run",
    "felis-userspace/dist/debian/postinst",
    "felis-userspace/dist/debian/postrm",
    "felis-userspace/dist/debian/prerm",
    "tests/src/kubelet.sh",
    "vagrant/client.sh",
    "vagrant/edge.sh",
    "vagrant/router.sh",
];
const PAGE_SCRIPTS: [&str; 7] = [
    "common.js",
    "graphs.js",
    "main.js",
    "node.js",
    "site.js",
    "details.js",
    "vips.js",
];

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

    let page = root().join("felis-userspace/src/api/page");
    Command::new(npm_tool("@biomejs/biome@2.4.10", "biome")?)
        .args([
            "check",
            "--error-on-warnings",
            "--indent-style=space",
            "--line-width=100",
        ])
        .args(PAGE_SCRIPTS)
        .args(options.fix.then_some("--write"))
        .current_dir(&page)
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
        .args(PAGE_SCRIPTS)
        .current_dir(&page)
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
