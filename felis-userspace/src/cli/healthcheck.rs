//! `felis healthcheck`.

use std::io::Write;

use anyhow::Result;

use super::{answer::Answer, arguments, client::Client};
use crate::daemon::Pod;

pub fn run(options: &arguments::Healthcheck, out: &mut impl Write) -> Result<Answer> {
    if let Some(folder) = &options.pod_dir
        && !Pod::is_serving(folder)?
    {
        if !options.quiet {
            writeln!(out, "this pod's felis is starting, or stands by")?;
        }
        // Killing the container would cure neither case.
        return Ok(options.live.into());
    }

    let path = if options.live { "/healthz" } else { "/readyz" };
    let reply =
        Client::new(&options.daemon)?.fetch_within(options.timeout, http::Method::GET, path, None);
    if options.quiet {
        return Ok(reply.is_ok_and(|(status, _)| status.is_success()).into());
    }
    let (status, body) = reply?;
    out.write_all(&body)?;
    Ok(status.is_success().into())
}
