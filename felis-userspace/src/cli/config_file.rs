//! Reading the configuration without a daemon: `felis validate`, and the start of `felis check`.

use std::io::{self, Write};

use anyhow::Result;

use super::arguments;
use crate::{config::Config, probe::ProbeBuilder, source::FileSource, text::count};

pub fn validate(file: &arguments::File, out: &mut impl Write) -> Result<()> {
    let config = load(file, &mut ProbeBuilder::default())?;
    let vips = count(config.vips.len(), "VIP");
    let prefixes = count(config.prefixes().count(), "prefix");
    let neighbors = count(config.bgp.neighbors.len(), "neighbor");
    writeln!(
        out,
        "{} is valid: {vips}, {prefixes}, {neighbors}",
        file.config.display()
    )?;
    Ok(())
}

/// Reads the files and tries their probes, so that what passes here also starts.
pub fn load(file: &arguments::File, builder: &mut ProbeBuilder) -> Result<Config> {
    let mut source = FileSource::new(file.config.clone(), file.config_format);
    if let Err(error) = source.add_unit_environment() {
        writeln!(io::stderr(), "warning: {error:#}")?;
    }
    let loaded = source.load(None, &mut |check| builder.verify(check))?;
    for warning in &loaded.warnings {
        writeln!(io::stderr(), "warning: {}", warning.illustrated())?;
    }
    Ok(loaded.config)
}
