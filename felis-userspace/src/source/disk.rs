//! The real files and environment, with a record of what was looked at.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io::{self, Read},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use crate::config::{Inputs, limits};

#[derive(Default)]
pub struct Disk {
    /// Variables that win over the process's own environment.
    pub variables: HashMap<String, String>,
    /// The files that were read. The signature is `None` for one that was not there.
    files: Vec<(PathBuf, Option<Signature>)>,
    listings: Vec<Listing>,
}

/// What changes when a file is edited, replaced, or reached through a symlink that is pointed
/// elsewhere.
#[derive(PartialEq)]
struct Signature {
    device: u64,
    inode: u64,
    size: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

impl Signature {
    fn of(about: &Metadata) -> Self {
        Self {
            device: about.dev(),
            inode: about.ino(),
            size: about.size(),
            changed_seconds: about.ctime(),
            changed_nanoseconds: about.ctime_nsec(),
        }
    }
}

/// A glob, and what it gave.
struct Listing {
    glob: Glob,
    /// What the glob matched. `None` if it failed.
    matches: Option<Vec<PathBuf>>,
}

impl Disk {
    pub fn forget(&mut self) {
        self.files.clear();
        self.listings.clear();
    }

    pub fn has_changed(&self) -> bool {
        let signature = |path| fs::metadata(path).ok().as_ref().map(Signature::of);
        self.files
            .iter()
            .any(|(path, seen)| signature(path) != *seen)
            || self
                .listings
                .iter()
                .any(|listing| listing.glob.expand().ok() != listing.matches)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let folders = self.listings.iter().map(|listing| &*listing.glob.folder);
        self.files.iter().map(|(path, _)| &**path).chain(folders)
    }
}

impl Inputs for Disk {
    fn variable(&self, name: &str) -> Option<String> {
        self.variables
            .get(name)
            .cloned()
            .or_else(|| std::env::var(name).ok())
    }

    fn read(&mut self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        /// How coarse timestamps are. A second edit so soon after the first may leave them as they
        /// are.
        const GRAIN: Duration = Duration::from_millis(20);
        let about = fs::metadata(path).ok();
        self.files
            .push((path.to_owned(), about.as_ref().map(Signature::of)));
        if let Some(age) = about.and_then(|about| about.modified().ok()?.elapsed().ok()) {
            std::thread::sleep(GRAIN.saturating_sub(age));
        }
        read_regular_file(path, limit)
    }

    fn expand(&mut self, folder: &Path, glob: &str) -> io::Result<Vec<PathBuf>> {
        let glob = Glob::new(folder, glob);
        let result = glob.expand();
        self.listings.push(Listing {
            glob,
            matches: result.as_ref().ok().cloned(),
        });
        result
    }

    fn is_same_file(&self, a: &Path, b: &Path) -> bool {
        let identity = |path| {
            fs::metadata(path)
                .map(|about| (about.dev(), about.ino()))
                .ok()
        };
        identity(a).is_some_and(|a| Some(a) == identity(b))
    }
}

/// Reads a file, and neither hangs on a FIFO nor reads a device for ever.
fn read_regular_file(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let about = file.metadata()?;
    if !about.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let length = usize::try_from(about.len()).unwrap_or(usize::MAX);
    if length > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let mut bytes = Vec::with_capacity(length + 1);
    if file.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}

struct Glob {
    /// The part before the first wildcard or the last name. It must exist.
    folder: PathBuf,
    rest: PathBuf,
}

impl Glob {
    fn new(base: &Path, glob: &str) -> Self {
        let mut folder = base.to_owned();
        let mut parts = Path::new(glob).components();
        while let Some(part) = parts.clone().next()
            && parts.clone().count() > 1
            && !part.as_os_str().to_string_lossy().contains(['*', '?', '['])
        {
            folder.push(part);
            parts.next();
        }
        Self {
            folder,
            rest: parts.collect(),
        }
    }

    /// The files that match. As a shell would, it passes over hidden files, such as an editor's
    /// lock or a copy that is being written.
    fn expand(&self) -> io::Result<Vec<PathBuf>> {
        let in_folder = |error: io::Error, folder: &Path| {
            io::Error::other(format!("{}: {error}", folder.display()))
        };
        fs::read_dir(self.folder.join(".")).map_err(|error| in_folder(error, &self.folder))?;
        let whole = self.folder.join(&self.rest);
        if whole.is_dir() {
            return Err(io::Error::other(
                "it is a folder; add a glob such as /*.toml",
            ));
        }

        let pattern =
            Path::new(&glob::Pattern::escape(&self.folder.to_string_lossy())).join(&self.rest);
        let options = glob::MatchOptions {
            require_literal_leading_dot: true,
            ..glob::MatchOptions::new()
        };
        let matches = glob::glob_with(&pattern.to_string_lossy(), options)
            .map_err(|error| io::Error::other(error.msg))?;
        let files = matches.filter(|found| !found.as_ref().is_ok_and(|path| path.is_dir()));
        files
            .take(limits::INCLUDED_FILES + 2)
            .collect::<Result<_, _>>()
            .map_err(io::Error::other)
    }
}
