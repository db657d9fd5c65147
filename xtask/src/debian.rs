//! Packages of any Debian release and architecture, unpacked into a folder. Nothing is installed,
//! and this machine's package lists are left alone.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    architecture::Architecture,
    shell::{Run, tools},
};

/// A release moves from the first to the second when its support ends.
const MIRRORS: [&str; 2] = ["deb.debian.org", "archive.debian.org"];

/// Unpacks the packages in this folder into `$1`, where `/usr` is merged whatever their age.
const UNPACK: &str = r#"
set -e
for folder in bin lib lib64 sbin; do
    mkdir -p "$1/usr/$folder"
    ln -s "usr/$folder" "$1/$folder"
done
for package in *.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$1"
done
# Debian's links to absolute paths would lead to this machine's files.
find "$1" -lname '/*' -exec sh -c 'ln -sfnr "$0$(readlink "$1")" "$1"' "$1" {} ';'
"#;

#[derive(Clone, Copy)]
pub struct Release {
    pub suite: &'static str,
    pub architecture: Architecture,
}

pub struct Kernel {
    /// Where its package is unpacked.
    pub tree: PathBuf,
    /// As `uname -r` has it.
    pub version: String,
}

impl Kernel {
    pub fn image(&self) -> PathBuf {
        self.tree.join(format!("boot/vmlinuz-{}", self.version))
    }
}

impl Release {
    /// Unpacks the current versions of these packages, and of all that they depend on, into `tree`.
    pub fn unpack(self, packages: &[&str], tree: &Path) -> Result<()> {
        self.fetch_into(tree, |apt| {
            apt.command("apt-get")
                .args(["install", "--download-only", "--no-install-recommends"])
                .args(packages)
                .read()
        })
    }

    /// Like `unpack`, into a folder that is kept for the next time.
    pub fn cached(self, packages: &[&str]) -> Result<PathBuf> {
        let tree = self.cache(&packages.join("+"));
        if !tree.exists() {
            self.unpack(packages, &tree)?;
        }
        Ok(tree)
    }

    /// The kernel that a metapackage such as `linux-image-amd64` stands for.
    pub fn kernel(self, metapackage: &str) -> Result<Kernel> {
        let tree = self.cache(metapackage);
        if !tree.exists() {
            self.fetch_into(&tree, |apt| {
                let depends = apt
                    .command("apt-cache")
                    .args(["depends", metapackage])
                    .read()?;
                let packages = depends
                    .lines()
                    .filter_map(|line| line.trim().strip_prefix("Depends: "));
                apt.command("apt-get").arg("download").args(packages).read()
            })?;
        }
        let version = fs::read_dir(tree.join("boot"))?
            .flatten()
            .find_map(|entry| Some(entry.file_name().to_str()?.strip_prefix("vmlinuz-")?.into()))
            .with_context(|| format!("{metapackage} has no kernel"))?;
        Ok(Kernel { tree, version })
    }

    fn cache(self, name: &str) -> PathBuf {
        tools().join(format!(
            "debian/{}-{}/{name}",
            self.suite,
            self.architecture.debian()
        ))
    }

    /// The tree appears only when it is whole.
    fn fetch_into(self, tree: &Path, download: impl Fn(&Apt) -> Result<String>) -> Result<()> {
        eprintln!("Fetching {}", tree.display());
        let apt = Apt::new(self, tree.with_added_extension("partial"))?;
        download(&apt)?;
        Command::new("sh")
            .args(["-c", UNPACK, "unpack", "tree"])
            .current_dir(&apt.folder)
            .run()?;
        fs::rename(apt.folder.join("tree"), tree)?;
        Ok(fs::remove_dir_all(apt.folder)?)
    }
}

/// apt, with all its state and its downloads in one folder.
struct Apt {
    folder: PathBuf,
    architecture: Architecture,
}

impl Apt {
    fn new(
        Release {
            suite,
            architecture,
        }: Release,
        folder: PathBuf,
    ) -> Result<Self> {
        fs::remove_dir_all(&folder).ok();
        fs::create_dir_all(folder.join("lists"))?;
        let apt = Self {
            folder,
            architecture,
        };
        let update = |mirror: &str| {
            fs::write(
                apt.folder.join("sources.list"),
                format!("deb http://{mirror}/debian {suite} main"),
            )?;
            apt.command("apt-get")
                .args(["update", "--error-on=any"])
                .run()
        };
        let [current, archive] = MIRRORS;
        update(current)
            .or_else(|_| update(archive))
            .with_context(|| format!("no mirror has Debian {suite}"))?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let (folder, architecture) = (self.folder.display(), self.architecture.debian());
        let options = [
            format!("Dir::Etc::SourceList={folder}/sources.list"),
            format!("Dir::State::Lists={folder}/lists"),
            format!("Dir::Cache={folder}/lists"),
            format!("Dir::Cache::Archives={folder}"),
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
            "Dir::Etc::SourceParts=/dev/null".into(),
            "Dir::State::Status=/dev/null".into(),
            "Acquire::Languages=none".into(),
            "APT::Sandbox::User=root".into(),
            "Debug::NoLocking=true".into(),
        ];
        let mut command = Command::new(program);
        command
            .current_dir(&self.folder)
            .arg("-qq")
            .args(options.map(|option| format!("-o{option}")));
        command
    }
}
