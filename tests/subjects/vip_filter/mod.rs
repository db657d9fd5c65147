//! A VIP's `filter`, blocks, `felis capture` and `felis top --sources`.

mod blocks;
mod config;
mod flood;
mod model;
mod packet;
mod rate;
mod watching;

use felis::dataplane::xdp::{Filter, FilterPrefix, HostAddresses, Options};

use crate::HEAD;

const DROP: u32 = 1;
const PASS: u32 = 2;

fn load() -> Filter {
    let options = Options {
        max_prefixes: 16,
        exempt: ["198.51.100.99/32".parse().unwrap()].into(),
        debug: false,
        multi_buffer: true,
        is_successor: false,
        relay: None,
    };
    Filter::load(options).unwrap()
}

/// Gives the filter the VIPs of a file, with new prefixes open.
fn install(filter: &mut Filter, vips: &str) {
    let loaded = felis::config::parse("felis.toml", format!("schema = 'v1'\n{HEAD}{vips}"));
    let mut prefixes = Vec::new();
    for vip in loaded.unwrap().config.vips.values() {
        prefixes.extend(vip.prefixes.iter().map(|prefix| FilterPrefix {
            starts_closed: false,
            is_own_address: !vip.policy.node_drain,
            filter: vip.filter.clone(),
            ..FilterPrefix::plain(*prefix)
        }));
    }
    filter
        .install(&prefixes, &HostAddresses::default())
        .unwrap();
}
