//! `felis drain`, `felis undrain` and `felis weight`.

use std::{
    io::Write,
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    arguments,
    client::{Client, Conflict},
    drain_wait,
    table::printable,
    undrain_wait,
};
use crate::{
    config::Percent,
    engine::Drains,
    status::view::{DrainRequest, Status, TrafficSample, WeightRequest},
    text::some_of,
};

/// The milliseconds between two tries for a turn. Nodes that have tried together soon do not.
const TURN_PAUSE: Range<u64> = 500..1500;

/// The API paths of something that each VIP has or, with no VIP, of the node's.
fn paths(vips: &[String], what: &str) -> Vec<String> {
    if vips.is_empty() {
        return vec![format!("/api/v1/{what}")];
    }
    let path = |vip: &String| {
        format!(
            "/api/v1/vips/{}/{what}",
            utf8_percent_encode(vip, NON_ALPHANUMERIC)
        )
    };
    vips.iter().map(path).collect()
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
    // In one order everywhere, or two nodes might each hold the turn that the other waits for.
    let mut vips = options.vips.clone();
    if options.wait_for_turn {
        vips.sort();
    }
    let started = Instant::now();
    for (done, path) in paths(&vips, "drain").iter().enumerate() {
        let attempt = || client.json(Method::PUT, path, Some(request.clone()));
        let drained = if options.wait_for_turn {
            wait_for_turn(attempt, started, options.timeout, out)
        } else {
            attempt()
        };
        if drained.is_err() && done > 0 {
            writeln!(out, "drained only {}", subject(&vips[..done]))?;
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

/// Repeats a drain for as long as the guard refuses it.
fn wait_for_turn(
    attempt: impl Fn() -> Result<Drains>,
    started: Instant,
    timeout: Option<Duration>,
    out: &mut impl Write,
) -> Result<Drains> {
    let mut told = String::new();
    loop {
        let refusal = match attempt() {
            Err(error) if error.is::<Conflict>() => error.to_string(),
            result => return result,
        };
        if let Some(timeout) = timeout
            && started.elapsed() >= timeout
        {
            bail!("no turn after {timeout:?}: {refusal}");
        } else if refusal != told {
            writeln!(out, "  waiting for a turn: {refusal}")?;
            told = refusal;
        }
        std::thread::sleep(Duration::from_millis(fastrand::u64(TURN_PAUSE)));
    }
}

pub fn undrain(options: &arguments::Undrain, out: &mut impl Write) -> Result<()> {
    let client = Client::urgent(&options.daemon)?;
    let deadline = Instant::now() + options.timeout;
    if options.wait {
        undrain_wait::until_started(&client, deadline, out)?;
    }
    let vips = &options.vips;
    let mut left = Drains::default();
    for path in paths(vips, "drain") {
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

pub fn weight(options: &arguments::Weight, out: &mut impl Write) -> Result<()> {
    let client = Client::urgent(&options.daemon)?;
    let (vips, percent) = (&options.vips, options.percent);
    let request = serde_json::to_vec(&WeightRequest {
        percent: Some(percent),
    })?;
    for (done, path) in paths(vips, "weight").iter().enumerate() {
        let scaled = client.json::<Drains>(Method::PUT, path, Some(request.clone()));
        if scaled.is_err() && done > 0 {
            writeln!(out, "scaled only {}", subject(&vips[..done]))?;
        }
        scaled?;
    }
    writeln!(out, "scaled the weights of {} to {percent}", subject(vips))?;

    let status: Status = client.get("/status")?;
    let scales = &status.drains.weights;
    if let Some(node) = scales.node
        && node < percent
    {
        writeln!(
            out,
            "the whole node is still at {node}; `felis weight 100%` lifts that"
        )?;
    }
    if vips.is_empty() {
        let lower = scales.vips.iter().filter(|(_, own)| **own < percent);
        let lower = some_of(lower.map(|(vip, own)| format!("{vip} at {own}")));
        if !lower.is_empty() {
            writeln!(out, "still lower, by name: {}", printable(&lower))?;
        }
        let unweighted = status
            .vips
            .iter()
            .filter(|vip| vip.priority.is_some() && vip.weight.is_none());
        let unweighted = some_of(unweighted.map(|vip| &vip.name));
        if !unweighted.is_empty() && percent < Percent::FULL {
            writeln!(
                out,
                "left alone, for want of a weight: {}",
                printable(&unweighted)
            )?;
        }
    }
    Ok(())
}
