//! The configuration in files.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::{Path, PathBuf},
};

use anyhow::Context as _;

use super::{
    disk::Disk,
    env_file,
    recording::{Recorder, Recording},
};
use crate::config::{
    self, Api, Config, Context, Format, Inputs, InvalidConfig, Loaded, OperatorConfig, Validated,
    ValidationOptions, Verify,
};

/// Where the packaged unit finds its variables.
const UNIT_ENVIRONMENT: &str = "/etc/felis/felis.env";

pub struct FileSource {
    path: PathBuf,
    format: Option<Format>,
    disk: Disk,
}

impl FileSource {
    /// A source for this main file. Without a format, the file's name decides.
    pub fn new(path: PathBuf, format: Option<Format>) -> Self {
        Self {
            path,
            format,
            disk: Disk::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For a file in the packaged config's folder or below it, takes variables from where the unit takes them.
    pub fn add_unit_environment(&mut self) -> anyhow::Result<()> {
        let environment = Path::new(UNIT_ENVIRONMENT);
        let folder = std::path::absolute(&self.path)?
            .parent()
            .and_then(|folder| folder.canonicalize().ok());
        let packaged = environment.with_file_name("").canonicalize().ok();
        if !folder
            .zip(packaged)
            .is_some_and(|(folder, packaged)| folder.starts_with(packaged))
        {
            return Ok(());
        }
        self.disk.variables = match std::fs::read(environment) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => HashMap::new(),
            content => {
                let content = content.with_context(|| format!("cannot read {UNIT_ENVIRONMENT}"))?;
                env_file::parse(&String::from_utf8_lossy(&content))
            }
        };
        Ok(())
    }

    pub fn load(
        &mut self,
        running: Option<&Config>,
        verify: Verify,
    ) -> Result<Loaded, InvalidConfig> {
        self.disk.forget();
        let context = Context {
            inputs: &mut self.disk,
            format: self.format,
            running,
            verify: &mut *verify,
        };
        config::load(&self.path, context)
    }

    /// Like `load`, with a copy of all that it read.
    pub fn load_and_record(
        &mut self,
        running: Option<&Config>,
        verify: Verify,
    ) -> Result<(Loaded, Recording), InvalidConfig> {
        self.disk.forget();
        let mut recorder = Recorder::new(&mut self.disk, &self.path, self.format);
        let context = Context {
            inputs: &mut recorder,
            format: self.format,
            running,
            verify: &mut *verify,
        };
        let loaded = config::load(&self.path, context)?;
        Ok((loaded, recorder.finish()))
    }

    /// Gives values for the variables that have none otherwise.
    pub fn fall_back_on(&mut self, variables: &BTreeMap<String, String>) {
        for (name, value) in variables {
            if self.disk.variable(name).is_none() {
                self.disk.variables.insert(name.clone(), value.clone());
            }
        }
    }

    /// Reads only the `api` section, which is enough to find the daemon.
    pub fn load_api(&mut self) -> Result<Api, InvalidConfig> {
        config::load_api(&self.path, self.format, &mut self.disk)
    }

    /// Where the state directory of a file that is unusable may be, the likeliest first.
    pub fn possible_state_dirs(&self) -> Vec<PathBuf> {
        config::possible_state_dirs(&self.path, self.format, &mut Disk::default())
    }

    /// Reads the files as far as `validation` says.
    pub fn validate(
        &mut self,
        validation: ValidationOptions,
        verify: Verify,
    ) -> Result<Validated, InvalidConfig> {
        config::validate(&self.path, validation, &mut self.disk, self.format, verify)
    }

    pub fn load_for_operator(&mut self) -> Result<OperatorConfig, InvalidConfig> {
        config::load_for_operator(&self.path, self.format, &mut self.disk)
    }

    /// Whether anything that the last `load` looked at is no longer as it was.
    pub fn may_have_changed(&self) -> bool {
        self.disk.has_changed()
    }

    /// The files that the last `load` read, and the folders that it listed.
    pub fn dependencies(&self) -> impl Iterator<Item = &Path> {
        self.disk.paths()
    }
}
