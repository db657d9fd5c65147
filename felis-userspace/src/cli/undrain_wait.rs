//! `felis undrain --wait`. The next node's drain may follow, so this one must be serving.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use http::Method;

use super::{
    arguments,
    client::{Client, NotRunning},
    table::printable,
};
use crate::{
    config::Priority,
    engine::{Health, VipState},
    routing::bgp::SessionState,
    status::view::{Status, Vip},
    text::{self, some_of},
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Waits for a daemon that is still starting, as after a reboot.
pub fn until_started(client: &Client, deadline: Instant, out: &mut impl Write) -> Result<()> {
    let mut has_told = false;
    loop {
        match client.fetch(Method::GET, "/healthz", None) {
            Err(error) if error.is::<NotRunning>() && Instant::now() < deadline => {}
            answer => return answer.map(drop),
        }
        if !std::mem::replace(&mut has_told, true) {
            writeln!(out, "  waiting: felis is not running yet")?;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

pub fn run(
    client: &Client,
    options: &arguments::Undrain,
    deadline: Instant,
    out: &mut impl Write,
) -> Result<()> {
    let mut told = String::new();
    loop {
        let status: Status = client.get("/status")?;
        let vips = select(&status, &options.vips)?;
        let missing = printable(&some_of(missing(&status, &vips)));
        if missing.is_empty() {
            return Ok(writeln!(out, "{}", announcement(&status, &vips))?);
        } else if Instant::now() >= deadline {
            bail!("not announced after {:?}: {missing}", options.timeout);
        } else if missing != told {
            writeln!(out, "  waiting: {missing}")?;
            told = missing;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// A line such as `announced to 2 of 2 neighbors`.
fn announcement(status: &Status, vips: &[&Vip]) -> String {
    let neighbors = text::count(status.peers.len(), "neighbor");
    let counts = || vips.iter().filter_map(|vip| vip.neighbors);
    match (counts().min(), counts().max()) {
        (Some(min), Some(max)) if min < max => {
            format!("announced to at least {min} of {neighbors}")
        }
        (Some(min), _) => format!("announced to {min} of {neighbors}"),
        _ if vips.is_empty() => "there is no VIP to announce".into(),
        _ => "announced".into(),
    }
}

/// The VIPs that were named or, with none, all that no lock holds by name.
fn select<'a>(status: &'a Status, names: &[String]) -> Result<Vec<&'a Vip>> {
    let mut vips = Vec::new();
    if names.is_empty() {
        vips.extend(
            status
                .vips
                .iter()
                .filter(|vip| !status.drains.vips.contains_key(&vip.name)),
        );
    }
    for name in names {
        let Some(vip) = status.vips.iter().find(|vip| *vip.name == **name) else {
            bail!("there is no VIP named `{}` to wait for", printable(name));
        };
        vips.push(vip);
    }

    if let Some(vip) = vips.iter().find(|vip| vip.drain.is_some()) {
        bail!(
            "{} is still drained, so its route will not come",
            printable(&vip.name)
        );
    }
    Ok(vips)
}

fn missing(status: &Status, vips: &[&Vip]) -> Vec<String> {
    let mut missing = Vec::new();
    for vip in vips {
        if vip.health_name != Health::Healthy
            || vip.held_until.is_some()
            || vip.state_name == VipState::Withdrawn
            || vip.priority > Some(Priority::Lower)
        {
            missing.push(format!(
                "{} is {} ({})",
                vip.name,
                vip.state_name.as_str(),
                vip.reason
            ));
        } else if vip.neighbors == Some(0) {
            missing.push(format!("no neighbor is sent {}", vip.name));
        }
    }
    for peer in &status.peers {
        let is_established = peer.session_state == SessionState::Established;
        if peer.required && !is_established {
            missing.push(format!("neighbor {} is not established", peer.name));
        } else if is_established && peer.up_to_date == Some(false) {
            missing.push(format!(
                "neighbor {} has not taken all its routes",
                peer.name
            ));
        }
    }
    missing
}
