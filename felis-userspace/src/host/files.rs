//! Locks and atomic writes.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

#[derive(Debug, thiserror::Error)]
#[error("another felis is using {}; stop it, or give this one its own", .0.display())]
pub struct InUse(pub PathBuf);

/// Makes the directory, and holds it against a second daemon until the result is dropped or the
/// process ends.
pub fn lock_directory(path: &Path) -> Result<File> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
    lock(File::open(path), path)
}

/// Like `lock_directory`, for a file. It is left behind, so that two daemons never lock two
/// different files.
pub fn lock_file(path: &Path) -> Result<File> {
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
    }
    lock(File::open(path).or_else(|_| File::create(path)), path)
}

fn lock(file: io::Result<File>, path: &Path) -> Result<File> {
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!(InUse(path.into())),
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", path.display()))
        }
    }
}

/// A file's next content, safe on the disk beside it. Until `commit`, nothing has changed.
pub struct StagedFile {
    staged: PathBuf,
    path: PathBuf,
}

impl StagedFile {
    pub fn write(path: &Path, content: &[u8]) -> io::Result<Self> {
        Self::write_with_mode(path, content, 0o666)
    }

    /// Like `write`, for a file that only its owner may ever read.
    pub fn write_private(path: &Path, content: &[u8]) -> io::Result<Self> {
        Self::write_with_mode(path, content, 0o600)
    }

    fn write_with_mode(path: &Path, content: &[u8], mode: u32) -> io::Result<Self> {
        let staged = path.with_extension("new");
        // A process that hangs may still have the last one open.
        fs::remove_file(&staged).ok();
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(&staged)?;
        let this = Self {
            staged,
            path: path.into(),
        };
        file.write_all(content)?;
        file.sync_all()?;
        Ok(this)
    }

    /// Replaces the file so that a crash or a power cut leaves the old content or the new.
    pub fn commit(self) -> io::Result<()> {
        fs::rename(&self.staged, &self.path)?;
        let directory = self.path.parent();
        directory.map_or(Ok(()), |directory| File::open(directory)?.sync_all())
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        fs::remove_file(&self.staged).ok();
    }
}
