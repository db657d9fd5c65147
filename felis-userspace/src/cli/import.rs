//! `felis import`.

use std::{
    cell::Cell,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{
    answer::{Answer, UsageError},
    arguments::Import,
    table::printable,
};
use crate::{
    config::{self, Format, Inputs, InvalidConfig, ValidationOptions, document::decode, limits},
    import::{Draft, healthchecker, pathosd},
    source::Disk,
};

/// The name by which errors refer to the imported file.
const RESULT: &str = "imported.toml";

pub fn run(import: &Import, out: &mut impl Write) -> Result<Answer> {
    let draft = match import {
        Import::Pathosd {
            file,
            config_format,
            asn_twice,
        } => {
            let root = config::transcribe(file, *config_format, &mut Disk::default())?;
            let version = if *asn_twice {
                pathosd::PathosdVersion::AsnTwice
            } else {
                pathosd::PathosdVersion::Current
            };
            pathosd::import(root, version)
        }
        Import::AnycastHealthchecker { paths } => {
            from_healthchecker(paths).map_err(|error| unusable(&error))?
        }
        #[cfg(feature = "kubernetes")]
        Import::Metallb { paths } => return from_metallb(paths, out),
    };
    let text = draft.to_string();
    out.write_all(text.as_bytes())?;
    print_notes(&draft.notes)?;
    try_out(text, matches!(import, Import::AnycastHealthchecker { .. }))
}

fn unusable(error: &anyhow::Error) -> UsageError {
    UsageError(printable(&format!("{error:#}")))
}

fn print_notes(notes: &[String]) -> io::Result<()> {
    let print = |note: &String| writeln!(io::stderr(), "note: {}", printable(note));
    notes.iter().try_for_each(print)
}

/// Gives `add` the text of each file, and of those in each folder that match a glob.
fn read_all(
    paths: &[PathBuf],
    globs: &[&str],
    mut add: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let mut disk = Disk::default();
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        for glob in globs {
            files.extend(disk.expand(path, glob)?);
        }
    }
    for file in files {
        let mut read = || {
            let mut bytes = Vec::new();
            if file == Path::new("-") {
                let limit = limits::NAMED_FILE_BYTES;
                io::stdin().take(limit as u64 + 1).read_to_end(&mut bytes)?;
                ensure!(bytes.len() <= limit, "past the limit of 4 MiB");
            } else {
                bytes = disk.read(&file, limits::NAMED_FILE_BYTES)?;
            }
            add(&decode(&bytes).map_err(anyhow::Error::msg)?)
        };
        read().with_context(|| format!("cannot read {}", file.display()))?;
    }
    Ok(())
}

fn from_healthchecker(paths: &[PathBuf]) -> Result<Draft> {
    let mut sections = healthchecker::IniSections::default();
    read_all(paths, &["*.conf"], |text| sections.add_file(text))?;
    healthchecker::import(sections)
}

#[cfg(feature = "kubernetes")]
fn from_metallb(paths: &[PathBuf], out: &mut impl Write) -> Result<Answer> {
    use crate::import::metallb;

    let mut resources = metallb::CustomResources::default();
    let imported = read_all(paths, &["*.yaml", "*.yml"], |text| resources.add_file(text))
        .and_then(|()| metallb::import(&resources))
        .map_err(|error| unusable(&error))?;
    out.write_all(serde_saphyr::to_string(&imported.values)?.as_bytes())?;
    print_notes(&imported.notes)?;
    let file = serde_saphyr::to_string(&imported.file_of_a_node())?;
    match config::parse("felis.yaml", file) {
        Ok(_) => Ok(Answer::Yes),
        Err(invalid) => refuse(&invalid),
    }
}

/// Says whether felis would take the result, as far as this host can tell.
fn try_out(text: String, is_fragment: bool) -> Result<Answer> {
    let mut inputs = Trial {
        text,
        disk: Disk::default(),
        lacks_something: Cell::new(false),
    };
    let validate = |inputs: &mut Trial, is_for_another_host| {
        let options = ValidationOptions {
            is_fragment,
            skips_files: is_for_another_host,
            skips_unset_variables: is_for_another_host,
        };
        config::validate(
            RESULT.as_ref(),
            options,
            inputs,
            Some(Format::Toml),
            &mut |_| Ok(()),
        )
    };

    let mut result = validate(&mut inputs, false);
    if inputs.lacks_something.get() {
        print_notes(&[
            "it needs variables or files that are not here; run `felis validate` on the node"
                .into(),
        ])?;
        result = validate(&mut inputs, true);
    }
    result.map_or_else(|invalid| refuse(&invalid), |_| Ok(Answer::Yes))
}

fn refuse(invalid: &InvalidConfig) -> Result<Answer> {
    writeln!(
        io::stderr(),
        "felis would refuse the result:\n{}",
        invalid.illustrated()
    )?;
    Ok(Answer::No)
}

/// This host's variables and files, with the result among them.
struct Trial {
    text: String,
    disk: Disk,
    lacks_something: Cell<bool>,
}

impl Inputs for Trial {
    fn variable(&self, name: &str) -> Option<String> {
        let value = self.disk.variable(name);
        self.lacks_something
            .update(|lacks| lacks || value.is_none());
        value
    }

    fn read(&mut self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        if path == Path::new(RESULT) {
            return Ok(self.text.clone().into());
        }
        let content = self.disk.read(path, limit);
        content.inspect_err(|_| self.lacks_something.set(true))
    }

    fn expand(&mut self, folder: &Path, glob: &str) -> io::Result<Vec<PathBuf>> {
        self.disk.expand(folder, glob)
    }
}
