//! The OCI image: for each architecture, one layer with the binary, the C library and the CA
//! certificates. No container engine is needed to make it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    architecture::Architecture,
    debian::Release,
    install::{self, Package},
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

/// An image in the making, laid out as
/// <https://github.com/opencontainers/image-spec/blob/main/image-layout.md> says.
pub struct Image {
    archive: PathBuf,
    work: PathBuf,
    manifests: Vec<Value>,
}

impl Image {
    pub fn new(out: &Path) -> Self {
        Self {
            archive: out.join(format!("felis-{VERSION}.oci.tar")),
            work: out.join("image"),
            manifests: Vec::new(),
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

        pack(&work.join("root"), &work.join("layer"))?;
        let unpacked = format!("sha256:{}", digest(&work.join("layer"))?);
        Command::new("gzip")
            .arg("-n")
            .arg(work.join("layer"))
            .run()?;
        let config = json!({
            "os": "linux",
            "architecture": architecture.debian(),
            "config": { "Entrypoint": [BINARY], "Env": ["PATH=/usr/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [unpacked] },
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self.store_json(&config, "config.v1+json")?,
            "layers": [self.store(&work.join("layer.gz"), "layer.v1.tar+gzip")?],
        });
        let mut manifest = self.store_json(&manifest, "manifest.v1+json")?;
        manifest["platform"] = json!({ "os": "linux", "architecture": architecture.debian() });
        self.manifests.push(manifest);
        Ok(())
    }

    /// Writes the archive, and tries each architecture of it.
    pub fn finish(self) -> Result<()> {
        let platforms = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.index.v1+json",
            "manifests": self.manifests,
        });
        let mut image = self.store_json(&platforms, "index.v1+json")?;
        image["annotations"] = json!({ "org.opencontainers.image.ref.name": VERSION });

        let layout = self.work.join("layout");
        let index = json!({ "schemaVersion": 2, "manifests": [image] });
        fs::write(layout.join("index.json"), index.to_string())?;
        fs::write(
            layout.join("oci-layout"),
            r#"{"imageLayoutVersion":"1.0.0"}"#,
        )?;
        pack(&layout, &self.archive)?;
        Architecture::ALL
            .into_iter()
            .try_for_each(|architecture| self.try_out(architecture))
    }

    /// Moves a file among the blobs, and returns its descriptor.
    fn store(&self, file: &Path, kind: &str) -> Result<Value> {
        let blobs = self.work.join("layout/blobs/sha256");
        fs::create_dir_all(&blobs)?;
        let digest = digest(file)?;
        let size = file.metadata()?.len();
        fs::rename(file, blobs.join(&digest))?;
        let kind = format!("application/vnd.oci.image.{kind}");
        Ok(json!({ "mediaType": kind, "digest": format!("sha256:{digest}"), "size": size }))
    }

    fn store_json(&self, value: &Value, kind: &str) -> Result<Value> {
        let file = self.work.join("blob");
        fs::write(&file, value.to_string())?;
        self.store(&file, kind)
    }

    /// skopeo checks every digest as it copies. The binary then runs from that copy in an emulator,
    /// as the operator's user, with nothing of this machine's to fall back on.
    fn try_out(&self, architecture: Architecture) -> Result<()> {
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

/// Packs a folder, so that the same files give the same archive.
fn pack(folder: &Path, archive: &Path) -> Result<()> {
    Command::new("tar")
        .args([
            "--sort=name",
            "--mtime=@0",
            "--owner=0",
            "--group=0",
            "--numeric-owner",
        ])
        .args(["--mode=go=rX", "-cf"])
        .arg(archive)
        .arg("-C")
        .arg(folder)
        .arg(".")
        .run()
}

fn digest(file: &Path) -> Result<String> {
    let line = Command::new("sha256sum").arg(file).read()?;
    Ok(line.split(' ').next().unwrap_or_default().to_owned())
}
