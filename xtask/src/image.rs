//! The OCI image: for each architecture, one layer with the binary, the C library and the CA
//! certificates.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    architecture::Architecture,
    debian::Release,
    install::{self, Package},
    oci::Layout,
    shell::{Run, as_root, root},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const BINARY: &str = "/usr/bin/felis";
const CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Files that are taken as they are on the build host.
const HOST_FILES: [&str; 2] = [CERTIFICATES, "/usr/share/doc/ca-certificates/copyright"];
const LIBRARIES: [&str; 3] = ["libc.so.6", "libm.so.6", "libgcc_s.so.1"];
const LICENCES: [&str; 2] = [
    "usr/share/doc/libc6/copyright",
    "usr/share/doc/libgcc-s1/copyright",
];

pub struct Image {
    pub archive: PathBuf,
    work: PathBuf,
    layout: Layout,
}

impl Image {
    pub fn new(out: &Path) -> Self {
        let work = out.join("image");
        Self {
            archive: out.join(format!("felis-{VERSION}.oci.tar")),
            layout: Layout::new(work.clone()),
            work,
        }
    }

    pub fn add(&mut self, architecture: Architecture, binary: &Path) -> Result<()> {
        install::packages(&[Package::new("ca-certificates", CERTIFICATES)])?;
        let work = self.work.join(architecture.debian());
        let debian = work.join("debian");
        Release {
            suite: "bookworm",
            architecture,
        }
        .unpack(&["libgcc-s1"], &debian)?;
        lay_out(architecture, binary, &debian, &work.join("root"))?;
        self.layout.add(architecture, &work.join("root"), &[BINARY])
    }

    pub fn write(&self) -> Result<()> {
        self.layout.write(&self.archive, VERSION)
    }

    /// skopeo checks every digest as it copies. The binary then runs from that copy in an emulator,
    /// as the operator's user, with nothing of this machine's to fall back on.
    pub fn try_out(&self, architecture: Architecture) -> Result<()> {
        install::packages(&[Package::new("skopeo", "skopeo")])?;
        let copy = self.work.join(architecture.debian()).join("copy");
        Command::new("skopeo")
            .args([
                "--insecure-policy",
                "--override-arch",
                architecture.debian(),
                "copy",
                "--quiet",
            ])
            .arg(format!("oci-archive:{}", self.archive.display()))
            .arg(format!("dir:{}", copy.display()))
            .run()?;
        let manifest: Value = serde_json::from_slice(&fs::read(copy.join("manifest.json"))?)?;
        let layer = manifest["layers"][0]["digest"]
            .as_str()
            .context("the image has no layer")?;

        let unpacked = copy.with_file_name("unpacked");
        fs::create_dir(&unpacked)?;
        Command::new("tar")
            .arg("-xf")
            .arg(copy.join(layer.trim_start_matches("sha256:")))
            .arg("-C")
            .arg(&unpacked)
            .run()?;
        // Debian 13's emulators are linked statically.
        let emulators = Release {
            suite: "trixie",
            architecture: Architecture::HOST,
        }
        .cached(&["qemu-user"])?;
        fs::copy(
            emulators.join(format!("bin/qemu-{}", architecture.gnu())),
            unpacked.join("qemu"),
        )?;
        let said = as_root("chroot")
            .arg("--userspec=65532:65532")
            .arg(&unpacked)
            .args(["/qemu", BINARY, "--version"])
            .read()?;
        ensure!(said.contains(VERSION), "the image's felis says `{said}`");
        Ok(())
    }
}

/// `debian` has the C library's packages, unpacked.
fn lay_out(architecture: Architecture, binary: &Path, debian: &Path, tree: &Path) -> Result<()> {
    let copy = |from: &Path, to: &str| -> Result<()> {
        let to = tree.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().unwrap_or(tree))?;
        fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
        Ok(())
    };
    copy(binary, BINARY)?;
    for name in ["LICENSE-MIT", "LICENSE-APACHE"] {
        copy(&root().join(name), &format!("/usr/share/doc/felis/{name}"))?;
    }
    for path in HOST_FILES {
        copy(path.as_ref(), path)?;
    }
    let libraries = LIBRARIES.map(|name| format!("{}/{name}", architecture.libraries()));
    let others = LICENCES.into_iter().chain([architecture.loader()]);
    for path in others.chain(libraries.iter().map(String::as_str)) {
        copy(&debian.join(path), path)?;
    }
    Ok(())
}
