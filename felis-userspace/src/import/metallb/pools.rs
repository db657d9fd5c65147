//! From `IPAddressPool` and `BGPAdvertisement` to `kubernetes.pools`.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};

use super::resources::{AddressPool, Advertisement, CustomResources, Resource};
use crate::config::{AddressRange, Family, MAX_RANGES};

pub const NO_LAYER_2: &str =
    "layer 2 mode has no counterpart in felis, which announces only over BGP";

pub fn import(resources: &CustomResources, notes: &mut Vec<String>) -> Result<Vec<Value>> {
    // MetalLB tries the pools that are for particular Services first, and 0 is the last priority.
    let mut in_order: Vec<_> = resources.pools.iter().collect();
    in_order.sort_by_key(|pool| {
        let priority = pool.spec.service_allocation.as_ref().map(|to| to.priority);
        (priority.is_none(), priority == Some(0), priority)
    });

    let mut pools = Vec::new();
    for pool in in_order {
        let is_for_it = |ad: &&Resource<Advertisement>| ad.spec.is_for(pool);
        let over_bgp: Vec<_> = resources
            .bgp_advertisements
            .iter()
            .filter(is_for_it)
            .collect();
        let title = &pool.title;
        if resources.l2_advertisements.iter().any(|ad| is_for_it(&ad)) {
            if over_bgp.is_empty() {
                notes.push(format!("{title} is left out: {NO_LAYER_2}"));
                continue;
            }
            notes.push(format!("{title} loses its L2Advertisement: {NO_LAYER_2}"));
        } else if over_bgp.is_empty() {
            notes.push(format!(
                "{title} has no BGPAdvertisement, and is announced to nobody"
            ));
        }
        let mut table = allocation(pool, notes)?;
        add_routes(&mut table, over_bgp, resources, notes);
        pools.push(table);
    }
    Ok(pools)
}

fn allocation(pool: &Resource<AddressPool>, notes: &mut Vec<String>) -> Result<Value> {
    let Resource { title, spec, .. } = pool;
    let mut addresses = Vec::new();
    for text in &spec.addresses {
        // MetalLB takes a prefix with host bits for its network.
        let text = text
            .trim()
            .parse()
            .map_or(text.clone(), |prefix: ipnet::IpNet| {
                prefix.trunc().to_string()
            });
        let range: AddressRange = text
            .parse()
            .map_err(|error| anyhow!("{title}: {text}: {error}"))?;
        if spec.avoid_buggy_ips && range.family() == Family::Ipv4 {
            ensure!(
                range.size() <= 256 * MAX_RANGES as u128,
                "{title}: with avoidBuggyIPs, {text} is past the limit of 1,024 ranges"
            );
            addresses.extend(without_0_and_255(&range));
        } else {
            addresses.push(range.to_string());
        }
    }

    let mut table = json!({ "name": pool.name, "addresses": addresses });
    if spec.auto_assign == Some(false) {
        table["auto_assign"] = false.into();
    }
    if let Some(to) = &spec.service_allocation {
        if !to.namespaces.is_empty() && to.namespace_selectors.is_empty() {
            table["namespaces"] = json!(to.namespaces);
        }
        if !to.namespace_selectors.is_empty() || !to.service_selectors.is_empty() {
            table["auto_assign"] = false.into();
            notes.push(format!(
                "{title}: felis has no selectors, so a Service must ask for this pool, and others \
                 can too; list who may in its `namespaces`"
            ));
        }
    }
    Ok(table)
}

fn without_0_and_255(range: &AddressRange) -> Vec<String> {
    let is_buggy = |address: &IpAddr| matches!(address, IpAddr::V4(address) if matches!(address.octets(), [.., 0 | 255]));
    let addresses: Vec<_> = range.addresses().collect();
    let runs = addresses.split(is_buggy);
    runs.filter_map(|run| Some(format!("{}-{}", run.first()?, run.last()?)))
        .collect()
}

/// Gives a pool the `neighbors` and the `policy` that its advertisements add up to.
fn add_routes(
    table: &mut Value,
    mut advertisements: Vec<&Resource<Advertisement>>,
    resources: &CustomResources,
    notes: &mut Vec<String>,
) {
    for ad in advertisements.iter().filter(|ad| ad.spec.is_aggregate()) {
        let note = format!(
            "{}: felis announces each address, and no aggregate",
            ad.title
        );
        if !notes.contains(&note) {
            notes.push(note);
        }
    }
    // What was said of an aggregate goes on the addresses only if nothing else announces them.
    if advertisements.iter().any(|ad| !ad.spec.is_aggregate()) {
        advertisements.retain(|ad| !ad.spec.is_aggregate());
    }

    let mut neighbors: Vec<(&str, BTreeSet<&str>)> = Vec::new();
    for peer in &resources.peers {
        let ads = advertisements.iter().map(|ad| &ad.spec);
        let ads: Vec<_> = ads
            .filter(|ad| ad.peers.is_empty() || ad.peers.contains(&peer.name))
            .collect();
        let communities = ads.iter().flat_map(|ad| &ad.communities);
        if !ads.is_empty() {
            let communities = communities.map(|text| community(text, resources));
            neighbors.push((&peer.name, communities.collect()));
        }
    }
    if neighbors.len() < resources.peers.len() {
        table["neighbors"] = neighbors.iter().map(|(name, _)| *name).collect();
    }

    let sets = neighbors.iter().map(|(_, communities)| communities.clone());
    let for_all = sets.reduce(|a, b| &a & &b).unwrap_or_default();
    if !for_all.is_empty() {
        table["policy"]["announce"]["communities"] = json!(for_all);
    }
    for (name, communities) in neighbors.iter().filter(|(_, set)| *set != for_all) {
        table["policy"]["by_neighbor"][name]["communities"] = json!(communities - &for_all);
    }

    let preferences = advertisements.iter().map(|ad| ad.spec.local_pref);
    let preferences: BTreeSet<_> = preferences.filter(|value| *value != 0).collect();
    if let Some(&highest) = preferences.last() {
        table["policy"]["announce"]["local_pref"] = highest.into();
        // A drained node's route must stay the worse one.
        table["policy"]["lower_priority"]["local_pref"] = (highest / 2).min(50).into();
    }
    if preferences.len() > 1 {
        let name = table["name"].as_str().unwrap_or_default();
        notes.push(format!(
            "IPAddressPool {name}: all neighbors get the highest localPref"
        ));
    }
}

fn community<'a>(text: &'a str, resources: &'a CustomResources) -> &'a str {
    let mut aliases = (resources.communities.iter()).flat_map(|list| &list.spec.communities);
    let alias = aliases.find(|alias| alias.name == text);
    alias
        .map_or(text, |alias| &alias.value)
        .trim_start_matches("large:")
}
