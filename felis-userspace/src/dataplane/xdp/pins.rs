//! Pins the maps for bpftool.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use anyhow::{Context, Result, bail};
use aya::maps::Map;
use rustix::{
    fs::{StatVfsMountFlags, statvfs},
    mount::{MountFlags, mount},
    thread::{CapabilitySet, capabilities},
};

const BPFFS: &str = "/sys/fs/bpf";
const STAGED_NAME: &str = "next";
const NAMES: [&str; 2] = ["vips", "counters"];

/// Locks the directory against a second daemon, mounting a BPF file system if it is not on one, and
/// clears what a crash left there.
pub fn claim(directory: &Path) -> Result<File> {
    let mount_point = if directory.starts_with(BPFFS) {
        Path::new(BPFFS)
    } else {
        directory
    };
    let existing = directory
        .ancestors()
        .find(|path| path.exists())
        .unwrap_or(Path::new("."));
    if !is_bpffs(existing) {
        let name = mount_point.display();
        fs::create_dir_all(mount_point)
            .with_context(|| format!("cannot create {name} for xdp.pin_path"))?;
        if fs::read_dir(mount_point)?.next().is_some() {
            bail!(
                "xdp.pin_path: {name} is not on a BPF file system, \
                     and mounting one would hide the files in it"
            );
        }
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        // Where that is read-only, as in the unit's sandbox, a failure to mount would hide why.
        if statvfs(mount_point)?
            .f_flag
            .contains(StatVfsMountFlags::RDONLY)
            && !may_mount()
        {
            return Err(io::Error::from(io::ErrorKind::ReadOnlyFilesystem))
                .context(format!("xdp.pin_path: {name}"));
        }
        mount("bpf", mount_point, "bpf", flags, c"mode=0700").with_context(|| {
            format!(
                "cannot mount a BPF file system for xdp.pin_path; as root, \
                     run `mount -t bpf bpf {name}`"
            )
        })?;
        tracing::info!(path = %name, "mounted a BPF file system");
    }

    let lock = crate::host::lock_directory(directory).context("xdp.pin_path")?;
    remove(directory);
    Ok(lock)
}

/// Pins the maps. Each replaces a predecessor's in one step.
pub(super) fn pin(directory: &Path, map_named: impl Fn(&str) -> Result<Map>) -> Result<()> {
    let staged = directory.join(STAGED_NAME);
    for name in NAMES {
        let path = directory.join(name);
        let failure = || format!("cannot pin a map at {}", path.display());
        map_named(name)?.pin(&staged).with_context(failure)?;
        fs::rename(&staged, &path).with_context(failure)?;
    }
    Ok(())
}

pub fn remove(directory: &Path) {
    for name in NAMES.into_iter().chain([STAGED_NAME]) {
        fs::remove_file(directory.join(name)).ok();
    }
}

fn is_bpffs(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|about| about.f_type == libc::BPF_FS_MAGIC)
}

fn may_mount() -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::SYS_ADMIN))
}
