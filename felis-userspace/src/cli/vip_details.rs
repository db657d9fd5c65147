//! `felis status VIP`.

use std::io::Write;

use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    arguments::Format,
    client::Client,
    events, routes,
    table::{self, printable},
    vip_filters,
};
use crate::{
    dataplane::xdp::{Counter, Group},
    status::view::{Check, VipDetails},
    text::{self, quantity},
};

pub fn run(client: &Client, vips: &[String], format: Format, out: &mut impl Write) -> Result<()> {
    for (position, name) in vips.iter().enumerate() {
        let path = format!(
            "/api/v1/vips/{}",
            utf8_percent_encode(name, NON_ALPHANUMERIC)
        );
        if format == Format::Json {
            writeln!(out, "{:#}", client.get::<serde_json::Value>(&path)?)?;
            continue;
        }
        if position > 0 {
            writeln!(out)?;
        }
        print(&client.get(&path)?, out)?;
    }
    Ok(())
}

fn print(details: &VipDetails, out: &mut impl Write) -> Result<()> {
    for line in summary(details) {
        writeln!(out, "{}", printable(&line))?;
    }
    let vip = &details.vip;
    if !vip.checks.is_empty() {
        writeln!(out)?;
        let rows = vip.checks.iter().map(|check| check_row(check, details));
        table::print(
            out,
            ["CHECK", "HEALTH", "LAST", "AGO", "TOOK", "DETAIL"],
            rows,
        )?;
    }

    writeln!(out)?;
    let rows = details
        .settings
        .iter()
        .map(|setting| [setting.key.clone(), setting.value.clone()]);
    table::print(out, ["SETTING", "VALUE"], rows)?;
    writeln!(out)?;
    routes::print(&details.routes, &details.not_sent, out)?;
    if details.routes_omitted > 0 {
        writeln!(out, "`felis routes` has {} more.", details.routes_omitted)?;
    }
    vip_filters::print(std::slice::from_ref(vip), out)?;

    if !details.events.is_empty() {
        writeln!(out)?;
    }
    details
        .events
        .iter()
        .try_for_each(|event| events::print(event, Format::Text, out))
}

fn summary(details: &VipDetails) -> Vec<String> {
    let vip = &details.vip;
    let prefixes: Vec<_> = vip.prefixes.iter().map(ToString::to_string).collect();
    let mut lines = vec![
        format!(
            "{}: {} for {}, {}: {}",
            vip.name,
            vip.state_name.as_str(),
            text::age_at(details.now, vip.last_transition_at),
            vip.health_name.as_str(),
            vip.reason
        ),
        format!("prefixes: {}", prefixes.join(" ")),
    ];

    let amount = |count: u64| quantity(count as f64);
    if let Some(traffic) = vip.traffic {
        lines.push(format!(
            "packets: {} passed, {} dropped",
            amount(traffic.passed_packets),
            amount(traffic.dropped_packets)
        ));
    }
    if vip.counters.has(Group::Relayed) {
        lines.push(format!(
            "relayed: {} out, {} in, {} unclaimed",
            amount(vip.counters[Counter::RelayedOut]),
            amount(vip.counters[Counter::RelayedIn]),
            amount(vip.counters[Counter::Unclaimed])
        ));
    }
    if vip.pending {
        lines.push("! pending: new checks run in shadow".into());
    }
    lines.extend(vip.notes.iter().map(|note| format!("! {note}")));
    lines
}

fn check_row(check: &Check, details: &VipDetails) -> [String; 6] {
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let place = if check.shadow { " (in shadow)" } else { "" };
    [
        format!("{}{place}", check.name),
        check.health_name.as_str().into(),
        or_dash(check.last_result.clone()),
        or_dash(check.last_check_at.map(|at| text::age_at(details.now, at))),
        or_dash(
            check
                .last_duration_seconds
                .map(|took| format!("{:.1}ms", took * 1e3)),
        ),
        or_dash(check.last_detail.clone()),
    ]
}
