//! The site's part of `felis status`.

use std::io::{self, Write};

use super::table::{self, printable};
use crate::{
    dataplane::xdp::{Counter, Group},
    status::view::{SiteNode, Status, Vip},
    text::quantity,
};

pub fn print(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let Some(site) = &status.site else {
        return Ok(());
    };
    writeln!(out)?;
    table::print(
        out,
        ["NODE", "STATE", "RELAY", "MTU", "WHY"],
        site.nodes.iter().map(node),
    )?;
    if let Some(notice) = &site.mtu_notice {
        writeln!(out, "{}", printable(notice))?;
    }

    let keeping: Vec<_> = status.vips.iter().filter_map(relayed).collect();
    if !keeping.is_empty() {
        writeln!(out)?;
        let headings = [
            "VIP",
            "RELAYED OUT",
            "IN",
            "UNCLAIMED",
            "OVER BUDGET",
            "IN DOUBT",
            "TOO BIG",
            "CORRUPT",
        ];
        table::print(out, headings, keeping)?;
    }
    Ok(())
}

fn node(node: &SiteNode) -> [String; 5] {
    [
        node.address.to_string(),
        if node.up { "up" } else { "down" }.into(),
        if node.relaying { "ready" } else { "skipped" }.into(),
        node.mtu.map_or("-".into(), |mtu| mtu.to_string()),
        node.problem.clone().unwrap_or_default(),
    ]
}

fn relayed(vip: &Vip) -> Option<[String; 8]> {
    if !vip.counters.has(Group::Relayed) {
        return None;
    }
    let packets = |count: u64| quantity(count as f64);
    Some([
        vip.name.to_string(),
        packets(vip.counters[Counter::RelayedOut]),
        packets(vip.counters[Counter::RelayedIn]),
        packets(vip.counters[Counter::Unclaimed]),
        packets(vip.counters[Counter::OverBudget]),
        packets(vip.counters[Counter::InDoubt]),
        packets(vip.counters[Counter::TooBig]),
        packets(vip.counters[Counter::Corrupt]),
    ])
}
