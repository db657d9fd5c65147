//! All that one reading of the configuration took from outside.
//!
//! A successor learns what runs by reading this with its own parser. So the state that is handed
//! over needs no second description of the file's keys, and a released file always loads.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    config::{self, Config, Context, Format, Inputs, InvalidConfig},
    text::Base64,
};

/// A copy of the files and variables, secrets included.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    pub path: PathBuf,
    pub format: Option<Format>,
    pub variables: BTreeMap<String, String>,
    files: BTreeMap<PathBuf, Base64>,
    /// What each glob matched, by the glob with its folder.
    matches: BTreeMap<PathBuf, Vec<PathBuf>>,
    same_files: BTreeSet<[PathBuf; 2]>,
}

impl Recording {
    /// Reads the configuration from the copy. What is the same in `alike` is shared with it.
    pub fn replay(&self, alike: Option<&Config>) -> Result<Config, InvalidConfig> {
        let context = Context {
            inputs: &mut RecordingPlayer(self),
            format: self.format,
            running: alike,
            verify: &mut |_| Ok(()),
        };
        Ok(config::load(&self.path, context)?.config)
    }
}

struct RecordingPlayer<'a>(&'a Recording);

impl Inputs for RecordingPlayer<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        self.0.variables.get(name).cloned()
    }

    fn read(&mut self, path: &Path, _limit: usize) -> io::Result<Vec<u8>> {
        let content = self.0.files.get(path).ok_or(io::ErrorKind::NotFound)?;
        Ok(content.0.clone())
    }

    fn expand(&mut self, folder: &Path, glob: &str) -> io::Result<Vec<PathBuf>> {
        let matches = self
            .0
            .matches
            .get(&folder.join(glob))
            .ok_or(io::ErrorKind::NotFound)?;
        Ok(matches.clone())
    }

    fn is_same_file(&self, a: &Path, b: &Path) -> bool {
        self.0.same_files.contains(&[a.into(), b.into()])
    }
}

/// Passes each question on, and notes the answer.
pub(super) struct Recorder<'a> {
    inputs: &'a mut dyn Inputs,
    recording: RefCell<Recording>,
}

impl<'a> Recorder<'a> {
    pub fn new(inputs: &'a mut dyn Inputs, path: &Path, format: Option<Format>) -> Self {
        let recording = Recording {
            path: path.into(),
            format,
            ..Recording::default()
        };
        Self {
            inputs,
            recording: recording.into(),
        }
    }

    pub fn finish(self) -> Recording {
        self.recording.into_inner()
    }
}

impl Inputs for Recorder<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        let value = self.inputs.variable(name)?;
        self.recording
            .borrow_mut()
            .variables
            .insert(name.into(), value.clone());
        Some(value)
    }

    fn read(&mut self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let content = self.inputs.read(path, limit)?;
        self.recording
            .get_mut()
            .files
            .insert(path.into(), Base64(content.clone()));
        Ok(content)
    }

    fn expand(&mut self, folder: &Path, glob: &str) -> io::Result<Vec<PathBuf>> {
        let matches = self.inputs.expand(folder, glob)?;
        self.recording
            .get_mut()
            .matches
            .insert(folder.join(glob), matches.clone());
        Ok(matches)
    }

    fn is_same_file(&self, a: &Path, b: &Path) -> bool {
        let is_same = self.inputs.is_same_file(a, b);
        if is_same {
            self.recording
                .borrow_mut()
                .same_files
                .insert([a.into(), b.into()]);
        }
        is_same
    }
}
