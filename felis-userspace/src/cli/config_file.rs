//! Reading the configuration without a daemon: `felis validate`, and the start of `felis check`.

use std::io::{self, Write};

use anyhow::Result;

use super::arguments;
use crate::{
    config::{Config, Problem, ValidationOptions},
    probe::ProbeBuilder,
    source::FileSource,
    text::count,
};

pub fn validate(options: &arguments::Validate, out: &mut impl Write) -> Result<()> {
    let validation = ValidationOptions {
        is_fragment: options.fragment,
        skips_files: options.skip_files,
        skips_unset_variables: false,
    };
    let mut builder = ProbeBuilder::default();
    let validated =
        source(&options.file)?.validate(validation, &mut |check| builder.verify(check))?;
    print_warnings(&validated.warnings)?;

    let mut counts = Vec::new();
    if let Some(vips) = &validated.vips {
        counts.push(count(vips.len(), "VIP"));
        counts.push(count(
            vips.values().map(|vip| vip.prefixes.len()).sum(),
            "prefix",
        ));
    }
    counts.extend(validated.neighbors.map(|number| count(number, "neighbor")));
    if options.skip_files {
        counts.push("the files that it names are not opened".into());
    }
    let what = if options.fragment {
        "a valid fragment"
    } else {
        "valid"
    };
    let colon = if counts.is_empty() { "" } else { ": " };
    Ok(writeln!(
        out,
        "{} is {what}{colon}{}",
        options.file.config.display(),
        counts.join(", ")
    )?)
}

/// Reads the files and tries their probes, so that what passes here also starts.
pub fn load(file: &arguments::File, builder: &mut ProbeBuilder) -> Result<Config> {
    let loaded = source(file)?.load(None, &mut |check| builder.verify(check))?;
    print_warnings(&loaded.warnings)?;
    Ok(loaded.config)
}

fn source(file: &arguments::File) -> io::Result<FileSource> {
    let mut source = FileSource::new(file.config.clone(), file.config_format);
    if let Err(error) = source.add_unit_environment() {
        writeln!(io::stderr(), "warning: {error:#}")?;
    }
    Ok(source)
}

pub(super) fn print_warnings(warnings: &[Problem]) -> io::Result<()> {
    for warning in warnings {
        writeln!(io::stderr(), "warning: {}", warning.illustrated())?;
    }
    Ok(())
}
