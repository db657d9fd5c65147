//! `felis status`.

use std::io::Write;

use anyhow::Result;
use jiff::Timestamp;

use super::{
    arguments::Format,
    client::Client,
    table::{self, printable},
};
use crate::{
    dataplane::InterfaceStatus,
    engine::VipState,
    status::view::{Peer, Status, Vip},
    text,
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
        age(status.started_at)
    );
    writeln!(out, "{}", printable(&heading))?;
    for notice in notices(&status) {
        writeln!(out, "! {}", printable(&notice))?;
    }
    writeln!(out)?;
    table::print(
        out,
        [
            "VIP", "PREFIX", "STATE", "HEALTH", "FOR", "PASSED", "DROPPED", "WHY",
        ],
        status.vips.iter().map(vip),
    )?;
    writeln!(out)?;
    table::print(
        out,
        [
            "NEIGHBOR", "ADDRESS", "ASN", "SESSION", "FOR", "ROUTES", "BFD", "WHY",
        ],
        status.peers.iter().map(peer),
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
    Ok(())
}

fn age(since: Timestamp) -> String {
    text::age(
        Timestamp::now()
            .duration_since(since)
            .try_into()
            .unwrap_or_default(),
    )
}

fn notices(
    Status {
        not_ready,
        drains,
        config,
        ..
    }: &Status,
) -> Vec<String> {
    let failed = config
        .last_reload
        .as_ref()
        .and_then(|reload| Some((reload.outcome.as_str(), reload.error.as_ref()?)));
    let notices = [
        drains
            .node
            .as_ref()
            .map(|drain| format!("for {} the node has been {drain}", age(drain.since))),
        failed.map(|(outcome, error)| format!("last reload {outcome}: {error}")),
        config.file_changed.then(|| {
            format!(
                "{} differs from what runs; apply it with `felis reload`",
                config.path.display()
            )
        }),
        (!config.pending_vips.is_empty()).then(|| {
            format!(
                "pending, with new checks in shadow: {}",
                text::some_of(&config.pending_vips)
            )
        }),
    ];
    not_ready
        .iter()
        .cloned()
        .chain(notices.into_iter().flatten())
        .collect()
}

fn vip(vip: &Vip) -> [String; 8] {
    let more = if vip.prefixes.len() > 1 {
        format!(" +{}", vip.prefixes.len() - 1)
    } else {
        String::new()
    };
    let packets = |pick: fn(&crate::status::view::Traffic) -> u64| {
        vip.traffic
            .map_or("-".into(), |t| text::quantity(pick(&t) as f64))
    };
    let is_announced = vip.state_name == VipState::Announced;
    let stumbling = vip.checks.iter().filter(|check| {
        is_announced
            && check
                .last_result
                .as_ref()
                .is_some_and(|last| last != "pass")
    });
    let stumbling = stumbling.map(|check| {
        format!(
            "check {}: {}",
            check.name,
            check.last_detail.as_deref().unwrap_or_default()
        )
    });
    let why = (!is_announced)
        .then(|| vip.reason.clone())
        .into_iter()
        .chain(stumbling)
        .chain(vip.notes.iter().cloned());
    [
        vip.name.to_string(),
        vip.prefix
            .map(|prefix| format!("{prefix}{more}"))
            .unwrap_or_default(),
        vip.state_name.as_str().into(),
        vip.health_name.as_str().into(),
        age(vip.last_transition_at),
        packets(|traffic| traffic.passed_packets),
        packets(|traffic| traffic.dropped_packets),
        why.chain(vip.pending.then(|| "pending".into()))
            .collect::<Vec<_>>()
            .join("; "),
    ]
}

fn peer(peer: &Peer) -> [String; 8] {
    let why = peer
        .last_error
        .iter()
        .chain(&peer.hint)
        .filter(|_| peer.negotiated.is_none());
    [
        peer.name.to_string(),
        peer.address.clone(),
        peer.peer_asn.to_string(),
        peer.session_state.as_str().into(),
        age(peer.since),
        peer.routes_advertised.to_string(),
        peer.bfd
            .as_ref()
            .map_or("-", |bfd| bfd.state.as_str())
            .into(),
        why.cloned().collect::<Vec<_>>().join("; "),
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
