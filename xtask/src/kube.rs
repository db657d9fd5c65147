//! `cargo xtask kube`: the tests that need Kubernetes' own binaries, a container runtime and the
//! image.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use felis_lab::Kubelet;

use crate::{
    architecture::Architecture,
    debian::Release,
    image::Image,
    install::{self, Package},
    oci::Layout,
    shell::{self, Run, tools},
    test,
};

const PROGRAMS: [&str; 8] = [
    "etcd",
    "helm",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubectl",
    "kubelet",
];
const FROM_CONDA_FORGE: [&str; 4] = [
    "etcd",
    "kubernetes-client=1.34",
    "kubernetes-helm",
    "kubernetes-server=1.34",
];

/// These are only unpacked, so that they cannot replace this machine's own runtime.
const FROM_DEBIAN: [&str; 4] = [
    "busybox-static",
    "containerd",
    "containernetworking-plugins",
    "runc",
];

pub fn run(options: &test::Options) -> Result<()> {
    install::packages(&[install::LAB, &[Package::new("nftables", "nft")]].concat())?;
    let debian = Release {
        suite: "bookworm",
        architecture: Architecture::HOST,
    };
    let runtime = debian.cached(&FROM_DEBIAN)?;
    // This builds the binary too.
    test::cargo_test()
        .args(["--test", "subjects", "--no-run"])
        .run()?;
    let images = env::join_paths(make_images(&runtime)?)?;
    test::cargo_test()
        .env(felis_lab::MORE_PROGRAMS, install_kubernetes()?)
        .env(Kubelet::RUNTIME, runtime)
        .env(Kubelet::IMAGES, images)
        .args(["--test", "subjects", "--", "--ignored", "--test-threads=2"])
        .args(&options.filters)
        .run()
}

/// Makes felis's image from the binary that the tests have built, and one that only sleeps.
fn make_images(runtime: &Path) -> Result<[PathBuf; 2]> {
    let out = shell::target().join("kube");
    fs::remove_dir_all(&out).ok();
    let tree = out.join("sleep");
    fs::create_dir_all(&tree)?;
    fs::copy(runtime.join("bin/busybox"), tree.join("sleep"))?;
    let mut sleep = Layout::new(out.join("sleep-image"));
    sleep.add(Architecture::HOST, &tree, &["/sleep", "1h"])?;
    sleep.write(&out.join("sleep.tar"), "sleep")?;

    Command::new("strip")
        .arg(shell::target().join("debug/felis"))
        .arg("-o")
        .arg(out.join("felis"))
        .run()?;
    let mut felis = Image::new(&out);
    felis.add(Architecture::HOST, &out.join("felis"))?;
    felis.write()?;
    Ok([out.join("sleep.tar"), felis.archive])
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
