//! Running other programs.

use std::{
    env,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// Carries the prepared files across sudo.
const PREPARED: &str = "FELIS_XTASK_PREPARED";

/// The workspace's root.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies inside the workspace")
}

/// Where cargo puts what it builds.
pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Where tools that the project installs for itself live, across checkouts.
pub fn tools() -> PathBuf {
    let home = || PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(".cache");
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(home, PathBuf::from)
        .join("felis/tools")
}

/// Cargo, in the workspace's root, with the project's own tools on the path.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    let path = env::var("PATH").unwrap_or_default();
    command
        .current_dir(root())
        .env("PATH", format!("{}/bin:{path}", tools().display()));
    // Build scripts watch these, so what `cargo run` set for xtask would cause needless rebuilds.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            command.env_remove(name);
        }
    }
    command
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// `program` as root, through sudo if need be.
pub fn as_root(program: impl AsRef<Path>) -> Command {
    if is_root() {
        return Command::new(program.as_ref());
    }
    let mut command = Command::new("sudo");
    command.arg(program.as_ref());
    command
}

/// Builds the daemon, and returns its path.
pub fn build(release: bool) -> Result<PathBuf> {
    build_with(release, &[])
}

/// Builds without the optional features, and without what only helps to work on the code. A first
/// build is then much quicker.
pub fn build_plain() -> Result<PathBuf> {
    let flags = [
        "--no-default-features",
        "--config=profile.dev.debug=false",
        "--config=profile.dev.incremental=false",
    ];
    build_with(false, &flags)
}

fn build_with(release: bool, flags: &[&str]) -> Result<PathBuf> {
    cargo()
        .args(["build", "--locked"])
        .args(flags)
        .args(release.then_some("--release"))
        .run()?;
    Ok(target().join(if release {
        "release/felis"
    } else {
        "debug/felis"
    }))
}

/// For a task that makes a lab: does `prepare` as the user, and returns its files as root. Without
/// root, this very command is started again under sudo, and there skips `prepare`.
pub fn prepare_then_be_root(
    prepare: impl FnOnce() -> Result<Vec<PathBuf>>,
) -> Result<Vec<PathBuf>> {
    if let Some(files) = env::var_os(PREPARED) {
        return Ok(env::split_paths(&files).collect());
    }
    // Asked first: building may replace this program's file.
    let this = env::current_exe()?;
    let files = prepare()?;
    if is_root() {
        return Ok(files);
    }
    eprintln!("Making network namespaces needs root: using sudo");
    Err(again_as_root(&this, &files)?
        .args(env::args_os().skip(1))
        .exec())
    .context("cannot start sudo")
}

/// xtask, which is at `this`, as root and with its preparations taken as done.
pub fn again_as_root(this: &Path, files: &[PathBuf]) -> Result<Command> {
    let mut command = as_root("env");
    command
        .arg(format!("{PREPARED}={}", env::join_paths(files)?.display()))
        .arg(this);
    Ok(command)
}

pub trait Run {
    /// Runs to a successful end.
    fn run(&mut self) -> Result<()>;

    /// Runs to a successful end, and returns the standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot start {}", self.get_program().display()))?;
        ensure!(status.success(), "{} failed ({status})", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output =
            output.with_context(|| format!("cannot start {}", self.get_program().display()))?;
        ensure!(
            output.status.success(),
            "{} failed ({})",
            describe(self),
            output.status
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    format!(
        "`{}`",
        words
            .map(|word| word.to_string_lossy())
            .collect::<Vec<_>>()
            .join(" ")
    )
}
