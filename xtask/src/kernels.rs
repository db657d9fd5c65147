//! `cargo xtask kernels`: the program's tests on the kernels that Debian ships. An older verifier
//! refuses much that a newer one takes.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    architecture::Architecture,
    debian::Release,
    install::{self, Package},
    shell::{Run, cargo, target},
};

struct Kernel {
    suite: &'static str,
    version: &'static str,
}

const KERNELS: [Kernel; 3] = [
    Kernel {
        suite: "bullseye",
        version: "5.10",
    },
    Kernel {
        suite: "bookworm",
        version: "6.1",
    },
    Kernel {
        suite: "trixie",
        version: "6.12",
    },
];

/// The start of each test's name. Emulation is slow, so they are few: between them they load every
/// build, and use the table, the counters, the VIPs' filters and the relay.
const TESTS: [&str; 6] = [
    "program::every_build",
    "program::truncated",
    "vip_filter::model::exemptions_apply_at_any_tag_depth",
    "vip_filter::model::blocks_touch_only_vips",
    "vip_filter::rate::allowance_per_source",
    "site::packets::segment_round_trip",
];

/// The guest's init. It ends by resetting the machine, at which QEMU exits.
const INIT: &str = r#"#!/bin/sh
export PATH=/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
ulimit -l unlimited
subjects --color never "$@"
# This waits until the console has sent all.
stty sane
echo b > /proc/sysrq-trigger
"#;

pub fn run() -> Result<()> {
    install::packages(&[
        Package::new("qemu-system-x86", "qemu-system-x86_64"),
        Package::new("cpio", "cpio"),
        Package::new("iproute2", "ip"),
    ])?;
    let initramfs = &make_initramfs(&build_tests()?)?;
    let results = thread::scope(|scope| {
        let guests = KERNELS.map(|kernel| scope.spawn(move || kernel.test(initramfs)));
        guests.map(|guest| guest.join().expect("testing does not panic"))
    });
    let failures: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    for failure in &failures {
        eprintln!("{failure:#}\n");
    }
    ensure!(failures.is_empty(), "not every kernel has passed");
    Ok(())
}

/// Returns the black-box tests' program.
fn build_tests() -> Result<PathBuf> {
    let messages = cargo()
        .args(["test", "--locked", "--workspace", "--no-run", "--quiet"])
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == "subjects")
        .find_map(|message| Some(message["executable"].as_str()?.into()))
        .context("cargo has not built the tests")
}

fn make_initramfs(tests: &Path) -> Result<PathBuf> {
    let tree = target().join("kernels/tree");
    fs::remove_dir_all(&tree).ok();
    for folder in ["bin", "dev", "proc", "run", "sys"] {
        fs::create_dir_all(tree.join(folder))?;
    }
    fs::write(tree.join("init"), INIT)?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;

    add_program(&tree, tests, "subjects")?;
    for name in ["ip", "mount", "sh", "stty"] {
        let program = felis_lab::which(name).with_context(|| format!("no {name}"))?;
        add_program(&tree, &program, name)?;
    }
    Command::new("sh")
        .args(["-c", "find . | cpio --quiet -o -H newc > ../initramfs"])
        .current_dir(&tree)
        .run()?;
    Ok(tree.with_file_name("initramfs"))
}

/// Adds a program to the tree, with its libraries.
fn add_program(tree: &Path, program: &Path, name: &str) -> Result<()> {
    fs::copy(program, tree.join("bin").join(name))?;
    let libraries = Command::new("ldd").arg(program).read()?;
    Command::new("cp")
        .args(["--parents", "--dereference", "--target-directory"])
        .arg(tree)
        .args(
            libraries
                .split_whitespace()
                .filter(|word| word.starts_with('/')),
        )
        .run()
}

impl Kernel {
    /// Runs the tests in a guest with no network card. It is emulated, as in `cargo xtask vm`.
    fn test(&self, initramfs: &Path) -> Result<()> {
        let release = Release {
            suite: self.suite,
            architecture: Architecture::Amd64,
        };
        let image = release.kernel("linux-image-cloud-amd64")?.image();
        let arguments = format!("console=ttyS0 quiet panic=-1 -- {}", TESTS.join(" "));
        let console = Command::new("timeout")
            .args(["10m", "qemu-system-x86_64", "-accel", "tcg", "-m", "1024"])
            .args(["-nodefaults", "-no-reboot", "-display", "none"])
            .args(["-serial", "file:/dev/stdout", "-append", &arguments])
            .arg("-kernel")
            .arg(image)
            .arg("-initrd")
            .arg(initramfs)
            .read()?;

        let version = self.version;
        let success = format!("test result: ok. {} passed", TESTS.len());
        let result = console
            .lines()
            .find(|line| line.starts_with(&success))
            .with_context(|| format!("on Linux {version}:\n{console}"))?;
        eprintln!("Linux {version}: {result}");
        Ok(())
    }
}
