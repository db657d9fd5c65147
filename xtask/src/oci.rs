//! OCI archives, laid out as
//! <https://github.com/opencontainers/image-spec/blob/main/image-layout.md> says. No container
//! engine is needed to make one.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{architecture::Architecture, shell::Run};

/// An image in the making, with one layer for each architecture.
pub struct Layout {
    work: PathBuf,
    manifests: Vec<Value>,
}

impl Layout {
    pub fn new(work: PathBuf) -> Self {
        Self {
            work,
            manifests: Vec::new(),
        }
    }

    pub fn add(
        &mut self,
        architecture: Architecture,
        tree: &Path,
        entrypoint: &[&str],
    ) -> Result<()> {
        fs::create_dir_all(&self.work)?;
        let layer = self.work.join("layer");
        pack(tree, &layer)?;
        let unpacked = format!("sha256:{}", digest(&layer)?);
        Command::new("gzip").arg("-n").arg(&layer).run()?;
        let config = json!({
            "os": "linux",
            "architecture": architecture.debian(),
            "config": { "Entrypoint": entrypoint, "Env": ["PATH=/usr/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [unpacked] },
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self.store_json(&config, "config.v1+json")?,
            "layers": [self.store(&layer.with_extension("gz"), "layer.v1.tar+gzip")?],
        });
        let mut manifest = self.store_json(&manifest, "manifest.v1+json")?;
        manifest["platform"] = json!({ "os": "linux", "architecture": architecture.debian() });
        self.manifests.push(manifest);
        Ok(())
    }

    pub fn write(&self, archive: &Path, tag: &str) -> Result<()> {
        let platforms = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.index.v1+json",
            "manifests": self.manifests,
        });
        let mut image = self.store_json(&platforms, "index.v1+json")?;
        image["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });

        let layout = self.work.join("layout");
        let index = json!({ "schemaVersion": 2, "manifests": [image] });
        fs::write(layout.join("index.json"), index.to_string())?;
        fs::write(
            layout.join("oci-layout"),
            r#"{"imageLayoutVersion":"1.0.0"}"#,
        )?;
        pack(&layout, archive)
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
