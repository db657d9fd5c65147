//! The VIPs' `filter` tables in `felis status`.

use std::io::{self, Write};

use super::table;
use crate::{
    dataplane::xdp::{Counter, Group},
    status::view::Vip,
    text::{quantity, some_of},
};

pub fn print(vips: &[Vip], out: &mut impl Write) -> io::Result<()> {
    let rows: Vec<_> = vips.iter().filter_map(row).collect();
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    table::print(
        out,
        [
            "VIP",
            "FILTERED BY PORT",
            "BY RATE",
            "EACH SOURCE",
            "ALLOWS",
        ],
        rows,
    )
}

fn row(vip: &Vip) -> Option<[String; 5]> {
    let filter = vip.filter.as_ref()?;
    let count = |counter| {
        vip.counters
            .has(Group::Filtered)
            .then(|| vip.counters[counter])
    };
    let packets = |count: Option<u64>| count.map_or("-".into(), |count| quantity(count as f64));
    Some([
        vip.name.to_string(),
        packets(count(Counter::FilteredByPort)),
        packets(count(Counter::FilteredByRate)),
        filter
            .per_source_pps
            .map_or("-".into(), |limit| format!("{limit}/s")),
        filter.allow.as_ref().map_or("everything".into(), some_of),
    ])
}
