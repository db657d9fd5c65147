//! `cargo xtask kube`: the tests that need Kubernetes' own binaries.

use std::{path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::{
    install::{self, Package},
    shell::{Run, tools},
    test,
};

const PROGRAMS: [&str; 6] = [
    "etcd",
    "helm",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kubectl",
];
const FROM_CONDA_FORGE: [&str; 4] = [
    "etcd",
    "kubernetes-client=1.34",
    "kubernetes-helm",
    "kubernetes-server=1.34",
];

pub fn run() -> Result<()> {
    install::packages(&[install::LAB, &[Package::new("nftables", "nft")]].concat())?;
    test::cargo_test()
        .env(felis_lab::MORE_PROGRAMS, install_kubernetes()?)
        .args(["--test", "subjects", "--", "--ignored"])
        .run()
}

/// Returns the folder that has whatever is not on the path.
pub fn install_kubernetes() -> Result<PathBuf> {
    let prefix = tools().join("kubernetes");
    let folder = prefix.join("bin");
    let is_missing = |name: &&str| felis_lab::which(name).is_none() && !folder.join(name).exists();
    let missing: Vec<_> = PROGRAMS.into_iter().filter(is_missing).collect();
    if missing.is_empty() {
        return Ok(folder);
    }

    ensure!(
        felis_lab::which("micromamba").is_some(),
        "put {} on PATH, or install micromamba, which then fetches them from conda-forge",
        missing.join(", ")
    );
    eprintln!("Installing Kubernetes (700 MB) into {}", prefix.display());
    Command::new("micromamba")
        .args([
            "create",
            "--quiet",
            "--yes",
            "--channel",
            "conda-forge",
            "--prefix",
        ])
        .arg(&prefix)
        .args(FROM_CONDA_FORGE)
        .run()?;
    Ok(folder)
}
