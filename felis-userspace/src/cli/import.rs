//! `felis import`.

use std::{
    cell::Cell,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};

use super::{
    answer::{Answer, UsageError},
    arguments::Import,
    table::printable,
};
use crate::{
    config::{self, Context, Format, Inputs, document::decode, limits},
    import::{Draft, healthchecker, pathosd},
    source::Disk,
};

/// The name by which errors refer to the imported file.
const RESULT: &str = "imported.toml";
/// A main file to try an included one with.
const MAIN: &str = "felis.toml";
const MAIN_KEYS: &str = "schema = 'v1'\nrouter = { asn = 65001, router_id = '192.0.2.2' }\n\
                         bgp.neighbors = [{ name = 'tor', address = '192.0.2.1', peer_asn = 65000 }]\n\
                         include = 'imported.toml'";

pub fn run(import: &Import, out: &mut impl Write) -> Result<Answer> {
    let draft = match import {
        Import::Pathosd {
            file,
            config_format,
        } => pathosd::import(config::transcribe(
            file,
            *config_format,
            &mut Disk::default(),
        )?),
        Import::AnycastHealthchecker { paths } => from_healthchecker(paths)
            .map_err(|error| UsageError(printable(&format!("{error:#}"))))?,
    };
    let text = draft.to_string();
    out.write_all(text.as_bytes())?;
    for note in &draft.notes {
        writeln!(io::stderr(), "note: {}", printable(note))?;
    }
    let main = if matches!(import, Import::Pathosd { .. }) {
        RESULT
    } else {
        MAIN
    };
    try_out(text, main.as_ref())
}

fn from_healthchecker(paths: &[PathBuf]) -> Result<Draft> {
    let mut disk = Disk::default();
    let mut sections = healthchecker::Sections::default();
    for path in paths {
        let files = if path.is_dir() {
            disk.expand(path, "*.conf")?
        } else {
            vec![path.clone()]
        };
        for file in files {
            let mut add = || {
                let bytes = disk.read(&file, limits::NAMED_FILE_BYTES)?;
                sections.add_file(&decode(&bytes).map_err(anyhow::Error::msg)?)
            };
            add().with_context(|| format!("cannot read {}", file.display()))?;
        }
    }
    healthchecker::import(sections)
}

/// Says whether felis would take the result, as far as this host can tell.
fn try_out(text: String, main: &Path) -> Result<Answer> {
    let mut inputs = Trial {
        text,
        disk: Disk::default(),
        lacks_something: Cell::new(false),
    };
    let context = Context {
        inputs: &mut inputs,
        format: Some(Format::Toml),
        running: None,
        verify: &mut |_| Ok(()),
    };
    let Err(invalid) = config::load(main, context) else {
        return Ok(Answer::Yes);
    };
    if inputs.lacks_something.get() {
        writeln!(
            io::stderr(),
            "note: it needs variables or files that are not here; run `felis validate` on the node"
        )?;
        return Ok(Answer::Yes);
    }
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
        match path.to_str() {
            Some(RESULT) => Ok(self.text.clone().into()),
            Some(MAIN) => Ok(MAIN_KEYS.into()),
            _ => self
                .disk
                .read(path, limit)
                .inspect_err(|_| self.lacks_something.set(true)),
        }
    }

    fn expand(&mut self, folder: &Path, glob: &str) -> io::Result<Vec<PathBuf>> {
        if glob == RESULT {
            Ok(vec![RESULT.into()])
        } else {
            self.disk.expand(folder, glob)
        }
    }
}
