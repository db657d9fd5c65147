//! `felis drain` and `felis undrain`.

use std::{io::Write, time::Instant};

use anyhow::{Result, bail};
use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{arguments, client::Client, drain_wait, table::printable, undrain_wait};
use crate::{
    engine::Drains,
    status::view::{DrainRequest, TrafficSample},
    text::some_of,
};

/// The API paths of the VIPs' locks or, with no VIP, of the node's.
fn paths(vips: &[String]) -> Vec<String> {
    let each = vips.iter().map(|vip| {
        format!(
            "/api/v1/vips/{}/drain",
            utf8_percent_encode(vip, NON_ALPHANUMERIC)
        )
    });
    if vips.is_empty() {
        vec!["/api/v1/drain".into()]
    } else {
        each.collect()
    }
}

fn subject(vips: &[String]) -> String {
    if vips.is_empty() {
        "the node".into()
    } else {
        printable(&some_of(vips))
    }
}

pub fn drain(options: &arguments::Drain, out: &mut impl Write) -> Result<()> {
    let client = Client::urgent(&options.daemon)?;
    // A mistyped name should not leave the others half done.
    let known: TrafficSample = client.get("/api/v1/traffic")?;
    if let Some(unknown) = options
        .vips
        .iter()
        .find(|name| known.vips.iter().all(|vip| *vip.name != ***name))
    {
        bail!(
            "there is no VIP named `{}`; nothing was drained",
            printable(unknown)
        );
    }

    let request = serde_json::to_vec(&DrainRequest {
        withdraw: options.withdraw,
        reason: options.reason.clone(),
        force: options.force,
    })?;
    for (done, path) in paths(&options.vips).iter().enumerate() {
        let drained = client.json::<Drains>(Method::PUT, path, Some(request.clone()));
        if drained.is_err() && done > 0 {
            writeln!(out, "drained only {}", subject(&options.vips[..done]))?;
        }
        drained?;
    }

    let how = if options.withdraw {
        "withdrawn"
    } else {
        "at lower priority"
    };
    writeln!(
        out,
        "drained {}: its routes are {how} until `felis undrain`",
        subject(&options.vips)
    )?;
    if options.vips.is_empty() {
        let after: TrafficSample = client.get("/api/v1/traffic")?;
        let spared = after.vips.iter().filter(|vip| vip.drained == Some(false));
        let spared = printable(&some_of(spared.map(|vip| &vip.name)));
        if !spared.is_empty() {
            writeln!(out, "left alone, by `policy.node_drain`: {spared}")?;
        }
    }

    if options.wait || options.max_wait.is_some() {
        drain_wait::run(&client, options, out)?;
    }
    Ok(())
}

pub fn undrain(options: &arguments::Undrain, out: &mut impl Write) -> Result<()> {
    let client = Client::urgent(&options.daemon)?;
    let deadline = Instant::now() + options.timeout;
    if options.wait {
        undrain_wait::until_started(&client, deadline, out)?;
    }
    let vips = &options.vips;
    let mut left = Drains::default();
    for path in paths(vips) {
        left = client.json(Method::DELETE, &path, None)?;
    }
    writeln!(out, "undrained {}", subject(vips))?;
    if left.node.is_some() {
        writeln!(
            out,
            "the whole node is still drained; `felis undrain` lifts that"
        )?;
    }

    if !left.vips.is_empty() {
        writeln!(
            out,
            "still drained by name: {}",
            printable(&some_of(left.vips.keys()))
        )?;
    }

    if options.wait {
        undrain_wait::run(&client, options, deadline, out)?;
    }
    Ok(())
}
