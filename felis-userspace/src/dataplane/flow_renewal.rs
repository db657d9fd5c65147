//! Keeps the flow table in line with the kernel's sockets and conntrack entries.
//!
//! The filter enters a connection as its packets pass. Listing them adds those that are older than
//! the table, and keeps idle ones from making room for others.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    time::Duration,
};

use anyhow::Result;
use ipnet::IpNet;

use super::xdp::{Flows, RelayMaps};
use crate::{
    host::{connections, threads},
    lifecycle::{Fault, Faults},
};

const INTERVAL: Duration = Duration::from_mins(1);

/// Runs for ever.
pub async fn renew_flows(maps: &RelayMaps, faults: &Faults) {
    let mut changes = maps.kept();
    loop {
        let kept = changes.borrow_and_update().clone();
        let mut result = Ok(());
        if let Some(flows) = maps.flows() {
            let renewal = threads::blocking(move || renew(&flows, &kept));
            result = renewal.await.unwrap_or_else(|error| Err(error.into()));
        }
        faults.note(&Fault::ConnectionList, &result);
        tokio::time::timeout(INTERVAL, changes.changed()).await.ok();
    }
}

fn renew(flows: &Flows, kept: &HashMap<IpNet, u32>) -> Result<()> {
    let lengths: BTreeSet<_> = kept.keys().map(IpNet::prefix_len).collect();
    let is_kept = |address: IpAddr| {
        let mut covering = lengths
            .iter()
            .flat_map(|length| IpNet::new(address, *length));
        covering.any(|prefix| kept.contains_key(&prefix.trunc()))
    };
    let mut result = Ok(());
    if !kept.is_empty() {
        result = connections::for_each(is_kept, |connection| flows.record(&connection));
    }
    // Even after a failure, or no dead connection in the site would ever be reset.
    flows.set_complete(true);
    result
}
