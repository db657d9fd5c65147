//! What reading a configuration needs from outside.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

pub trait Inputs {
    /// The value for `%{NAME}`.
    fn variable(&self, name: &str) -> Option<String>;

    /// Reads a whole file. One that is longer than `limit` gives `ErrorKind::FileTooLarge`.
    fn read(&mut self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;

    /// The files that a glob matches, in order. A relative one starts from `folder`.
    fn expand(&mut self, folder: &Path, glob: &str) -> io::Result<Vec<PathBuf>>;

    /// Whether two paths lead to one file.
    fn is_same_file(&self, a: &Path, b: &Path) -> bool {
        a == b
    }
}

/// Inputs that touch nothing on the machine, for tests and fuzzing.
#[derive(Default)]
pub struct InMemory {
    pub variables: BTreeMap<String, String>,
    pub files: BTreeMap<PathBuf, Vec<u8>>,
}

impl Inputs for InMemory {
    fn variable(&self, name: &str) -> Option<String> {
        self.variables.get(name).cloned()
    }

    fn read(&mut self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        match self.files.get(path) {
            None => Err(io::ErrorKind::NotFound.into()),
            Some(content) if content.len() > limit => Err(io::ErrorKind::FileTooLarge.into()),
            Some(content) => Ok(content.clone()),
        }
    }

    fn expand(&mut self, folder: &Path, glob: &str) -> io::Result<Vec<PathBuf>> {
        let glob =
            glob::Pattern::new(&folder.join(glob).to_string_lossy()).map_err(io::Error::other)?;
        Ok(self
            .files
            .keys()
            .filter(|path| glob.matches_path(path))
            .cloned()
            .collect())
    }
}
