//! `cargo xtask package`: one tree of files, wrapped three ways; and the image and the chart.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    image,
    install::{self, Package},
    shell::{self, Run, cargo, root},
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

/// Returns the .deb.
pub fn run() -> Result<PathBuf> {
    install::packages(&[
        Package::new("dpkg-dev", "dpkg-shlibdeps"),
        Package::new("xz-utils", "xz"),
    ])?;
    install::cargo_tool("cargo-deb", "3.8.0")?;
    install::cargo_tool("cargo-generate-rpm", "0.21.1")?;
    let binary = shell::build(true)?;
    let out = root().join("target/package");
    fs::remove_dir_all(&out).ok();
    lay_out(&binary, &out.join("root"))?;

    cargo()
        .args([
            "deb",
            "--quiet",
            "--no-build",
            "--no-strip",
            "--compress-system",
            "--package",
            "felis-userspace",
            "--output",
        ])
        .arg(&out)
        .read()?;
    cargo()
        .args([
            "generate-rpm",
            "--payload-compress",
            "gzip",
            "--package",
            "felis-userspace",
            "--output",
        ])
        .arg(&out)
        .run()?;
    let tarball = out.join(format!(
        "felis-{}-{}.tar.gz",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::ARCH
    ));
    Command::new("tar")
        .args(["--owner=0", "--group=0", "-czf"])
        .arg(tarball)
        .args(["etc", "usr"])
        .current_dir(out.join("root"))
        .run()?;

    image::make(&out.join("root/usr/bin/felis"), &out)?;
    Command::new("tar")
        .args([
            "--owner=0",
            "--group=0",
            "--transform=s/^chart/felis/",
            "-czf",
        ])
        .arg(out.join(concat!("felis-chart-", env!("CARGO_PKG_VERSION"), ".tgz")))
        .arg("chart")
        .current_dir(root().join("felis-userspace/dist"))
        .run()?;

    let packages: Vec<_> = fs::read_dir(&out)?
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.is_file())
        .collect();
    for path in &packages {
        println!("{}", path.display());
    }
    packages
        .into_iter()
        .find(|path| path.extension() == Some("deb".as_ref()))
        .context("cargo-deb made no package")
}

fn lay_out(binary: &Path, tree: &Path) -> Result<()> {
    let place = |path: &str| {
        let path = tree.join(path);
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .map(|()| path)
    };
    Command::new("strip")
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
            Command::new(binary).args(arguments).read()? + "\n",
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
    Command::new(binary).arg("manpages").arg(&manuals).run()?;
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
