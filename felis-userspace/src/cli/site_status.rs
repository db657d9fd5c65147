//! `felis status --site`.

use std::io::{BufWriter, Write};

use anyhow::{Result, bail};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    arguments::Format,
    client::{Client, choosing},
    table::{self, printable},
};
use crate::{
    engine::Drain,
    status::site_view::{Node, SiteView, State, Vip, VipOnNode},
    text::{age_at, count, quantity},
};

/// Up to how many rows every VIP is shown on every node.
const MAX_FULL_ROWS: usize = 200;

pub fn run(
    client: &Client,
    vips: &[String],
    after: Option<&str>,
    format: Format,
    out: &mut impl Write,
) -> Result<()> {
    let after = utf8_percent_encode(after.unwrap_or_default(), NON_ALPHANUMERIC);
    let view: SiteView = client.get(&format!("/api/v1/site?after={after}{}", choosing(vips)))?;
    if let Some(missing) = vips
        .iter()
        .find(|name| view.vips.iter().all(|vip| *vip.name != ***name))
    {
        bail!(
            "no node that has reported has a VIP named `{}`",
            printable(missing)
        );
    }
    let out = &mut BufWriter::new(out);
    if format == Format::Json {
        writeln!(out, "{}", serde_json::to_string_pretty(&view)?)?;
    } else {
        print(&view, !vips.is_empty(), out)?;
    }
    Ok(out.flush()?)
}

fn print(view: &SiteView, is_narrowed: bool, out: &mut impl Write) -> Result<()> {
    let ready = view.nodes.iter().filter(|node| node.state() == "ready");
    writeln!(
        out,
        "a site of {}: {} ready and undrained, and a drain must leave {} serving",
        count(view.nodes.len(), "node"),
        ready.count(),
        view.min_serving
    )?;
    for warning in warnings(view) {
        writeln!(out, "! {}", printable(&warning))?;
    }

    writeln!(out)?;
    let headings = [
        "NODE",
        "ADDRESS",
        "STATE",
        "VERSION",
        "FILES",
        "ANNOUNCED",
        "PASSED/s",
        "SHARE",
        "WHY",
    ];
    table::print(
        out,
        headings,
        view.nodes.iter().map(|node| node_row(node, view.now)),
    )?;

    let is_full = is_narrowed || view.vips.len() * view.nodes.len() <= MAX_FULL_ROWS;
    let mut rows = Vec::new();
    for vip in &view.vips {
        rows.push(vip_row(vip));
        for (on, node) in vip.nodes.iter().zip(&view.nodes) {
            let is_notable = match on.state_name {
                State::Absent | State::Unknown => false,
                State::Announced => on.priority.is_none(),
                _ => node.drain.is_none(),
            };
            if is_full || is_notable {
                rows.push(vip_on_node_row(on, node, view.now));
            }
        }
    }
    writeln!(out)?;
    table::print(
        out,
        ["VIP", "NODE", "STATE", "WEIGHT", "PASSED/s", "SHARE", "WHY"],
        rows,
    )?;
    if !is_full {
        writeln!(
            out,
            "Only the nodes on which a VIP has trouble of its own are listed. Name a VIP to see all."
        )?;
    }
    if let Some(next) = &view.next {
        writeln!(
            out,
            "There are more: felis status --site --after {}",
            printable(next)
        )?;
    }
    Ok(())
}

/// The site's warnings and the first few of its VIPs'.
pub fn warnings(view: &SiteView) -> Vec<String> {
    const SHOWN: usize = 10;
    let mut of_vips = view.vips.iter().flat_map(|vip| {
        vip.warnings
            .iter()
            .map(|warning| format!("{}: {warning}", vip.name))
    });
    let mut warnings = view.warnings.clone();
    warnings.extend(of_vips.by_ref().take(SHOWN));
    if let more @ 1.. = of_vips.count() {
        warnings.push(format!("and {more} more about VIPs"));
    }
    warnings
}

pub fn rate(rate: Option<u64>) -> String {
    rate.map_or("-".into(), |rate| quantity(rate as f64))
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share))
}

/// For how long a drain has held, and who has asked for it.
fn origin(drain: &Drain, now: Timestamp) -> String {
    let by = drain.by.as_ref().map(|by| format!(", by {by}"));
    format!("for {}{}", age_at(now, drain.since), by.unwrap_or_default())
}

/// Why a node is as it is.
pub fn why(node: &Node, now: Timestamp) -> String {
    let drain = node
        .drain
        .as_ref()
        .map(|drain| format!("{drain} ({})", origin(drain, now)));
    let weight = node
        .weight_percent
        .map(|percent| format!("weights at {percent}"));
    let parts: Vec<_> = [drain, weight, node.problem.clone()]
        .into_iter()
        .flatten()
        .collect();
    parts.join("; ")
}

fn node_row(node: &Node, now: Timestamp) -> [String; 9] {
    let or_dash = |text: &Option<String>| text.clone().unwrap_or("-".into());
    let announced = node.announced.zip(node.vips);
    [
        or_dash(&node.hostname),
        node.address.to_string(),
        node.state().into(),
        or_dash(&node.version),
        or_dash(&node.config_digest),
        or_dash(&announced.map(|(announced, all)| format!("{announced} of {all}"))),
        rate(node.rates.passed_pps),
        percent(node.share),
        why(node, now),
    ]
}

/// The sum of what the nodes pass. `None` if none of them counts.
pub fn passed_pps(vip: &Vip) -> Option<u64> {
    vip.nodes
        .iter()
        .filter_map(|on| on.passed_pps)
        .reduce(u64::saturating_add)
}

fn vip_row(vip: &Vip) -> [String; 7] {
    [
        vip.name.to_string(),
        format!("{} of {}", vip.serving, vip.nodes.len()),
        "serving".into(),
        String::new(),
        rate(passed_pps(vip)),
        String::new(),
        vip.warnings.join("; "),
    ]
}

fn vip_on_node_row(on: &VipOnNode, node: &Node, now: Timestamp) -> [String; 7] {
    let origin = on
        .drain
        .as_ref()
        .map(|drain| format!(" ({})", origin(drain, now)));
    [
        String::new(),
        node.label(),
        on.state_name.as_str().into(),
        on.weight.map_or("-".into(), |weight| weight.to_string()),
        rate(on.passed_pps),
        percent(on.share),
        format!("{}{}", on.reason, origin.unwrap_or_default()),
    ]
}
