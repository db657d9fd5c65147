//! Reading and trying the file that a successor would run.

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow};

use super::{check::reduce_privileges, client::Client};
use crate::{
    clock::Heartbeat,
    config::{Config, Loaded},
    engine::Health,
    probe::ProbeBuilder,
    reconcile::CheckTrial,
    source::{FileSource, Recording},
    status::view::Status,
};

/// Reads the files that `recording` was made from, as they are now.
pub fn load_again(recording: &Recording) -> Result<Loaded> {
    let mut source = FileSource::new(recording.path.clone(), recording.format);
    if let Err(error) = source.add_unit_environment() {
        writeln!(io::stderr(), "warning: {error:#}")?;
    }
    source.fall_back_on(&recording.variables);
    let mut builder = ProbeBuilder::default();
    Ok(source.load(None, &mut |check| builder.verify(check))?)
}

/// Fails if a VIP that is healthy would not be so under `wanted`. It tries every check of those
/// VIPs, since a new binary may probe differently.
pub fn run(client: &Client, wanted: &Config) -> Result<()> {
    let mut trial = CheckTrial::default();
    for vip in client.get::<Status>("/status")?.vips {
        if vip.health_name == Health::Healthy {
            trial.protect(&vip.name, &vip.prefixes);
        }
    }
    // Capabilities belong to a thread, and this one must keep its own for the successor.
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            reduce_privileges(wanted).context("cannot give up privileges")?;
            trial.run(wanted, &mut ProbeBuilder::default(), &Heartbeat::default())
        });
        thread
            .join()
            .map_err(|_| anyhow!("the trial has crashed"))?
    })
}
