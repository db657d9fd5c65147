//! `felis status`.

use std::io::Write;

use anyhow::Result;
use jiff::Timestamp;

use super::{
    arguments::Format,
    client::Client,
    routes, site,
    table::{self, printable},
    vip_filters,
};
use crate::{
    dataplane::{InterfaceStatus, xdp::Group},
    engine::VipState,
    routing::bfd,
    status::view::{Peer, Status, Vip},
    text::{self, age_at},
};

pub fn run(client: &Client, format: Format, out: &mut impl Write) -> Result<()> {
    if format == Format::Json {
        let pretty = format!("{:#}\n", client.get::<serde_json::Value>("/status")?);
        return Ok(out.write_all(pretty.as_bytes())?);
    }
    let status: Status = client.get("/status")?;
    let ready = if status.not_ready.is_empty() {
        "ready"
    } else {
        "not ready"
    };
    let Status {
        version,
        hostname,
        asn,
        router_id,
        ..
    } = &status;
    let heading = format!(
        "felis {version} on {hostname}: {ready}, AS {asn}, router ID {router_id}, up {}",
        age_at(now(&status), status.started_at)
    );
    writeln!(out, "{}", printable(&heading))?;
    for notice in notices(&status) {
        writeln!(out, "! {}", printable(&notice))?;
    }

    writeln!(out)?;
    table::print(
        out,
        [
            "VIP", "PREFIX", "STATE", "HEALTH", "FOR", "PASSED", "DROPPED", "FILTERED", "WHY",
        ],
        status.vips.iter().map(|one| vip(one, now(&status))),
    )?;
    writeln!(out)?;
    table::print(
        out,
        [
            "NEIGHBOR", "ADDRESS", "ASN", "SESSION", "FOR", "ROUTES", "BFD", "WHY",
        ],
        status.peers.iter().map(|one| peer(one, now(&status))),
    )?;
    writeln!(out)?;
    if status.interfaces.is_empty() {
        writeln!(out, "The filter is on no interface.")?;
    } else {
        table::print(
            out,
            ["INTERFACE", "FILTER", "MODE", "LINK", "WHY"],
            status.interfaces.iter().map(interface),
        )?;
    }
    vip_filters::print(&status.vips, out)?;
    site::print(&status, out)?;
    Ok(routes::print_defaults(&status.default_routes, out)?)
}

/// The daemon's time, or ours if it is too old to tell its own.
fn now(status: &Status) -> Timestamp {
    status.now.unwrap_or_else(Timestamp::now)
}

fn notices(status: &Status) -> Vec<String> {
    let config = &status.config;
    let mut notices = [&status.not_ready[..], &status.warnings].concat();
    if let Some(drain) = &status.drains.node {
        let by = drain.by.as_ref().map(|by| format!(" (by {by})"));
        notices.push(format!(
            "for {} the node has been {drain}{}",
            age_at(now(status), drain.since),
            by.unwrap_or_default()
        ));
    }
    if let Some(percent) = status.drains.weights.node {
        notices.push(format!(
            "the node's weights are at {percent} until `felis weight 100%`"
        ));
    }

    if status.blocks > 0 {
        let blocks = text::count(status.blocks, "block");
        notices.push(format!("{blocks} in force; see `felis blocks`"));
    }

    if let Some(cluster) = &status.kubernetes {
        const SHOWN: usize = 10;
        if cluster.cordoned {
            notices.push(format!(
                "the node {} is cordoned, and so drained",
                cluster.node_name
            ));
        }
        notices.extend(cluster.refused.iter().take(SHOWN).map(ToString::to_string));
        if let Some(more @ 1..) = cluster.refused.len().checked_sub(SHOWN) {
            notices.push(format!("and {more} more, which `--format json` lists"));
        }
    }

    if let Some(reload) = &config.last_reload
        && let Some(error) = &reload.error
    {
        notices.push(format!("last reload {}: {error}", reload.outcome.as_str()));
    }
    if config.file_changed {
        let plain = || format!("{} differs from what runs", config.path.display());
        notices.push(config.file_notice.clone().unwrap_or_else(plain));
    }

    if status.watchers.capture > 0 {
        notices.push(format!(
            "{} under way",
            text::count(status.watchers.capture, "capture")
        ));
    }
    if !config.pending_vips.is_empty() {
        let names = text::some_of(&config.pending_vips);
        notices.push(format!("pending, with new checks in shadow: {names}"));
    }
    notices
}

fn vip(vip: &Vip, now: Timestamp) -> [String; 9] {
    let prefixes = match &vip.prefixes[..] {
        [] => String::new(),
        [only] => only.to_string(),
        [first, rest @ ..] => format!("{first} +{}", rest.len()),
    };
    let packets =
        |count: Option<u64>| count.map_or("-".into(), |count| text::quantity(count as f64));
    [
        vip.name.to_string(),
        prefixes,
        vip.state_name.as_str().into(),
        vip.health_name.as_str().into(),
        age_at(now, vip.last_transition_at),
        packets(vip.traffic.map(|traffic| traffic.passed_packets)),
        packets(vip.traffic.map(|traffic| traffic.dropped_packets)),
        packets(
            vip.counters
                .has(Group::Filtered)
                .then(|| vip.counters.sum(Group::Filtered)),
        ),
        concerns(vip).join("; "),
    ]
}

/// What is wrong with a VIP. For an announced one, that includes a check that has begun to fail.
fn concerns(vip: &Vip) -> Vec<String> {
    let mut concerns = Vec::new();
    if vip.state_name == VipState::Announced {
        for check in &vip.checks {
            if check
                .last_result
                .as_ref()
                .is_some_and(|last| last != "pass")
            {
                let detail = check.last_detail.as_deref().unwrap_or_default();
                concerns.push(format!("check {}: {detail}", check.name));
            }
        }
    } else {
        concerns.push(vip.reason.clone());
    }

    concerns.extend_from_slice(&vip.notes);
    if vip.pending {
        concerns.push("pending".into());
    }
    concerns
}

fn peer(peer: &Peer, now: Timestamp) -> [String; 8] {
    let mut why = Vec::new();
    if peer.negotiated.is_none() {
        why.extend(peer.last_error.iter().chain(&peer.hint));
    }
    let bfd = peer.bfd.as_ref().filter(|bfd| bfd.state != bfd::State::Up);
    let about_bfd = bfd.and_then(|bfd| bfd.hint.as_ref().or(bfd.last_error.as_ref()));
    let why = why
        .into_iter()
        .cloned()
        .chain(about_bfd.map(|reason| format!("BFD: {reason}")));
    [
        peer.name.to_string(),
        peer.address.clone(),
        if peer.peer_asn == 0 {
            "external".into()
        } else {
            peer.peer_asn.to_string()
        },
        peer.session_state.as_str().into(),
        age_at(now, peer.since),
        peer.routes_advertised.to_string(),
        peer.bfd
            .as_ref()
            .map_or("-", |bfd| bfd.state.as_str())
            .into(),
        why.collect::<Vec<_>>().join("; "),
    ]
}

fn interface(interface: &InterfaceStatus) -> [String; 5] {
    [
        interface.name.clone(),
        if interface.attached {
            "attached"
        } else {
            "detached"
        }
        .into(),
        interface.mode.clone(),
        if interface.up { "up" } else { "down" }.into(),
        interface.detail.clone().unwrap_or_default(),
    ]
}
