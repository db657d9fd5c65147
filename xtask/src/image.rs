//! The OCI image: one layer with the binary, the C library and the CA certificates. No container
//! engine is needed to make it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    install::{self, Package},
    shell::{Run, as_root, root},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const BINARY: &str = "/usr/bin/felis";
const CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Files that are taken as they are on the build host, beside the libraries.
const OTHER_FILES: [&str; 4] = [
    CERTIFICATES,
    "/usr/share/doc/ca-certificates/copyright",
    "/usr/share/doc/libc6/copyright",
    "/usr/share/doc/libgcc-s1/copyright",
];

/// Makes the image in `out`, and tries it.
pub fn make(binary: &Path, out: &Path) -> Result<()> {
    install::packages(&[
        Package::new("ca-certificates", CERTIFICATES),
        Package::new("skopeo", "skopeo"),
    ])?;
    let work = out.join("image");
    lay_out(binary, &work.join("root"))?;
    let layout = work.join("layout");
    write_layout(&work.join("root"), &layout)?;

    let archive = out.join(format!(
        "felis-{VERSION}-{}.oci.tar",
        std::env::consts::ARCH
    ));
    pack(&layout, &archive)?;
    try_out(&archive, &work)
}

fn lay_out(binary: &Path, tree: &Path) -> Result<()> {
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
    let needed = Command::new("ldd").arg(binary).read()?;
    let libraries = needed
        .split_whitespace()
        .filter(|word| word.starts_with('/'));
    for path in libraries.chain(OTHER_FILES) {
        copy(path.as_ref(), path)?;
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

/// <https://github.com/opencontainers/image-spec/blob/main/image-layout.md>
fn write_layout(tree: &Path, layout: &Path) -> Result<()> {
    let blobs = layout.join("blobs/sha256");
    fs::create_dir_all(&blobs)?;
    let store = |file: PathBuf, kind: &str| -> Result<Value> {
        let digest = digest(&file)?;
        let size = file.metadata()?.len();
        fs::rename(file, blobs.join(&digest))?;
        let kind = format!("application/vnd.oci.image.{kind}");
        Ok(json!({ "mediaType": kind, "digest": format!("sha256:{digest}"), "size": size }))
    };
    let store_json = |value: Value, kind: &str| {
        fs::write(layout.join("blob"), value.to_string())?;
        store(layout.join("blob"), kind)
    };

    pack(tree, &layout.join("layer"))?;
    let unpacked = format!("sha256:{}", digest(&layout.join("layer"))?);
    Command::new("gzip")
        .arg("-n")
        .arg(layout.join("layer"))
        .run()?;
    let layer = store(layout.join("layer.gz"), "layer.v1.tar+gzip")?;

    let config = json!({
        "os": "linux",
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "config": { "Entrypoint": [BINARY], "Env": ["PATH=/usr/bin"] },
        "rootfs": { "type": "layers", "diff_ids": [unpacked] },
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": store_json(config, "config.v1+json")?,
        "layers": [layer],
    });
    let mut manifest = store_json(manifest, "manifest.v1+json")?;
    manifest["annotations"] = json!({ "org.opencontainers.image.ref.name": VERSION });

    let index = json!({ "schemaVersion": 2, "manifests": [manifest] });
    fs::write(layout.join("index.json"), index.to_string())?;
    Ok(fs::write(
        layout.join("oci-layout"),
        r#"{"imageLayoutVersion":"1.0.0"}"#,
    )?)
}

/// skopeo checks every digest as it copies. The binary then runs from that copy, as the operator's
/// user, with nothing of this machine's to fall back on.
fn try_out(archive: &Path, work: &Path) -> Result<()> {
    let copy = work.join("copy");
    Command::new("skopeo")
        .args(["--insecure-policy", "copy", "--quiet"])
        .arg(format!("oci-archive:{}", archive.display()))
        .arg(format!("dir:{}", copy.display()))
        .run()?;
    let manifest: Value = serde_json::from_slice(&fs::read(copy.join("manifest.json"))?)?;
    let layer = manifest["layers"][0]["digest"]
        .as_str()
        .context("the image has no layer")?;

    let unpacked = work.join("unpacked");
    fs::create_dir(&unpacked)?;
    Command::new("tar")
        .arg("-xf")
        .arg(copy.join(layer.trim_start_matches("sha256:")))
        .arg("-C")
        .arg(&unpacked)
        .run()?;
    let said = as_root("chroot")
        .arg("--userspec=65532:65532")
        .arg(&unpacked)
        .args([BINARY, "--version"])
        .read()?;
    ensure!(said.contains(VERSION), "the image's felis says `{said}`");
    Ok(())
}
