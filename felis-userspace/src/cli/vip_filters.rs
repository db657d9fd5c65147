//! The VIPs' `filter` tables in `felis status`.

use std::io::{self, Write};

use ipnet::IpNet;

use super::table;
use crate::{
    dataplane::xdp::{Counter, Group},
    status::view::{Filter, Vip},
    text::{count, quantity, some_of},
};

pub fn print(vips: &[Vip], out: &mut impl Write) -> io::Result<()> {
    let rows: Vec<_> = vips.iter().filter_map(row).collect();
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    let headings = [
        "VIP",
        "FILTERED BY SOURCE",
        "SOURCE PORT",
        "FRAGMENT",
        "PORT",
        "RATE",
        "RULES",
    ];
    table::print(out, headings, rows)
}

fn row(vip: &Vip) -> Option<[String; 7]> {
    let is_counted = vip.counters.has(Group::Filtered);
    // Every Service has such a filter.
    let is_implicit = vip.filter.as_ref().is_some_and(|filter| filter.implicit);
    if vip.filter.is_none() && !is_counted || is_implicit && vip.diverted.is_none() {
        return None;
    }
    let packets = |counter| {
        if is_counted {
            quantity(vip.counters[counter] as f64)
        } else {
            "-".into()
        }
    };
    Some([
        vip.name.to_string(),
        packets(Counter::FilteredBySource),
        packets(Counter::FilteredBySourcePort),
        packets(Counter::FilteredFragments),
        packets(Counter::FilteredByPort),
        packets(Counter::FilteredByRate),
        vip.filter.as_ref().map(rules).unwrap_or_default(),
    ])
}

fn rules(filter: &Filter) -> String {
    let prefixes = |verb, first: &[IpNet], all| match all {
        0 => None,
        1..=2 => Some(format!(
            "{verb} {}",
            some_of(first.iter().map(IpNet::to_string))
        )),
        _ => Some(format!("{verb} {}", count(all, "prefix"))),
    };
    let ports = &filter.deny_source_ports;
    let rules = [
        filter
            .allow
            .as_ref()
            .map(|allow| format!("allows {}", some_of(allow))),
        filter
            .per_source_pps
            .map(|limit| format!("{limit}/s a source")),
        prefixes("denies", &filter.deny, filter.deny_count),
        prefixes("trusts", &filter.trust, filter.trust_count),
        (!ports.is_empty()).then(|| format!("denies source ports {}", some_of(ports))),
        (filter.fragments.as_deref() == Some("drop")).then(|| "drops fragments".into()),
    ];
    rules.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
