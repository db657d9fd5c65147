//! `felis healthcheck`.

use std::{io::Write, path::Path};

use anyhow::Result;

use super::{answer::Answer, arguments, client::Client};
use crate::daemon::Pod;

pub fn run(options: &arguments::Healthcheck, out: &mut impl Write) -> Result<Answer> {
    if let Some(folder) = &options.pod_dir
        && let Some((answer, text)) = answer_for_pod(folder, options.live)?
    {
        if !options.quiet {
            writeln!(out, "{text}")?;
        }
        return Ok(answer);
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

/// What the pod's folder says. `None` if the daemon is to be asked.
fn answer_for_pod(folder: &Path, live: bool) -> Result<Option<(Answer, String)>> {
    Ok(if !live {
        Some(Pod::why_not_ready(folder).map_or((Answer::Yes, "ok".into()), |why| (Answer::No, why)))
    } else if Pod::is_serving(folder)? {
        None
    } else {
        // Killing the container would cure neither case.
        Some((
            Answer::Yes,
            "this pod's felis is starting, or stands by".into(),
        ))
    })
}
