//! `cargo xtask package`: one tree of files, wrapped three ways; and the image and the chart.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};

use crate::{
    architecture::Architecture,
    image::Image,
    install::{self, Package},
    shell::{Run, cargo, root},
};

/// Files of `felis-userspace/dist`, each with where it is installed.
const FILES: [(&str, &str); 7] = [
    ("felis.service", "usr/lib/systemd/system/felis.service"),
    ("felis.sysusers", "usr/lib/sysusers.d/felis.conf"),
    ("felis.tmpfiles", "usr/lib/tmpfiles.d/felis.conf"),
    ("felis.toml", "etc/felis/felis.toml.example"),
    ("felis.yaml", "usr/share/felis/example.yaml"),
    ("alerts.yml", "usr/share/felis/alerts.yml"),
    ("dashboard.json", "usr/share/felis/dashboard.json"),
];

/// What the binary prints, and where that is installed.
const GENERATED: [(&[&str], &str); 4] = [
    (&["schema"], "usr/share/felis/schema.json"),
    (
        &["completions", "bash"],
        "usr/share/bash-completion/completions/felis",
    ),
    (
        &["completions", "zsh"],
        "usr/share/zsh/vendor-completions/_felis",
    ),
    (
        &["completions", "fish"],
        "usr/share/fish/vendor_completions.d/felis.fish",
    ),
];

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn out() -> PathBuf {
    root().join("target/package")
}

/// The tree of files, where the manifest has the packaging tools look for it.
fn tree() -> PathBuf {
    out().join("root")
}

pub fn run() -> Result<()> {
    install::cargo_tool("cargo-generate-rpm", "0.21.1")?;
    fs::remove_dir_all(out()).ok();
    let mut image = Image::new(&out());
    for architecture in Architecture::ALL {
        deb(architecture)?;
        rpm(architecture)?;
        let tarball = format!("felis-{VERSION}-{}.tar.gz", architecture.gnu());
        tar(&tarball)
            .args(["etc", "usr"])
            .current_dir(tree())
            .run()?;
        image.add(architecture, &tree().join("usr/bin/felis"))?;
    }
    image.write()?;
    for architecture in Architecture::ALL {
        image.try_out(architecture)?;
    }
    tar(&format!("felis-chart-{VERSION}.tgz"))
        .args(["--transform=s/^chart/felis/", "chart"])
        .current_dir(root().join("felis-userspace/dist"))
        .run()?;

    for entry in fs::read_dir(out())?
        .flatten()
        .filter(|entry| entry.path().is_file())
    {
        println!("{}", entry.path().display());
    }
    Ok(())
}

/// Builds the daemon, lays out the tree, and returns its .deb.
pub fn deb(architecture: Architecture) -> Result<PathBuf> {
    install::packages(&[Package::new("xz-utils", "xz")])?;
    install::cargo_tool("cargo-deb", "3.8.0")?;
    fs::remove_dir_all(tree()).ok();
    lay_out(architecture, &tree())?;
    let path = cargo()
        .args([
            "deb",
            "--quiet",
            "--no-build",
            "--no-strip",
            "--compress-system",
        ])
        .args([
            "--package",
            "felis-userspace",
            "--target",
            &architecture.rust_target(),
        ])
        .arg("--output")
        .arg(out())
        .read()?;
    Ok(path.into())
}

fn rpm(architecture: Architecture) -> Result<()> {
    cargo()
        .args(["generate-rpm", "--payload-compress", "gzip"])
        .args(["--package", "felis-userspace", "--arch", architecture.gnu()])
        .arg("--output")
        .arg(out())
        .run()
}

fn tar(name: &str) -> Command {
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "-czf"])
        .arg(out().join(name));
    tar
}

/// The manifest has the packages depend on this version, and the binary must need no later one.
fn ensure_runs_with_oldest_glibc(binary: &Path) -> Result<()> {
    const OLDEST: [u32; 2] = [2, 34];
    let versions = Command::new("readelf")
        .arg("--version-info")
        .arg(binary)
        .read()?;
    for version in versions
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("GLIBC_"))
    {
        let numbers: Vec<u32> = version
            .split('.')
            .map(str::parse)
            .collect::<Result<_, _>>()?;
        ensure!(
            numbers[..] <= OLDEST[..],
            "the binary needs glibc {version}: build it on Debian 12"
        );
    }
    Ok(())
}

fn lay_out(architecture: Architecture, tree: &Path) -> Result<()> {
    let binary = &architecture.build()?;
    ensure_runs_with_oldest_glibc(binary)?;
    let runnable = &Architecture::HOST.build()?;
    let place = |path: &str| {
        let path = tree.join(path);
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .map(|()| path)
    };
    Command::new(architecture.tool("strip"))
        .arg(binary)
        .arg("-o")
        .arg(place("usr/bin/felis")?)
        .run()?;
    for (from, to) in FILES {
        fs::copy(root().join("felis-userspace/dist").join(from), place(to)?)?;
    }

    for (arguments, to) in GENERATED {
        fs::write(
            place(to)?,
            Command::new(runnable).args(arguments).read()? + "\n",
        )?;
    }

    let documents = fs::read_dir(root().join("docs"))?
        .flatten()
        .map(|entry| entry.path());
    for document in documents
        .chain(["README.md", "LICENSE-MIT", "LICENSE-APACHE"].map(|name| root().join(name)))
    {
        fs::copy(
            &document,
            place("usr/share/doc/felis/any")?
                .with_file_name(document.file_name().unwrap_or_default()),
        )?;
    }

    let manuals = tree.join("usr/share/man/man1");
    fs::create_dir_all(&manuals)?;
    Command::new(runnable).arg("manpages").arg(&manuals).run()?;
    Command::new("gzip").arg("-9nr").arg(manuals).run()
}

/// `cargo xtask deny`.
pub fn deny() -> Result<()> {
    install::cargo_tool("cargo-deny", "0.22.3")?;
    cargo()
        .args([
            "deny",
            "--workspace",
            "--all-features",
            "check",
            "licenses",
            "sources",
            "bans",
        ])
        .run()
}
